"""The MLflow UI and TensorBoard servers of the workspace."""

import os
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from vpeg_dist.config.schema import UiSettings
from vpeg_dist.storage.workspace import get_local_directory, get_workspace
from vpeg_dist.utils.console import console
from vpeg_dist.utils.errors import require

HOST = "127.0.0.1"
POLL_INTERVAL_SECONDS = 0.3


@dataclass(kw_only=True)
class _ServerSpec:
    """A server's display name, its port and that port's setting, and its `python -m` arguments."""

    name: str
    port_key: str
    port: int
    module_arguments: list[str]


def serve_dashboards(settings: UiSettings) -> None:
    """Run TensorBoard and the MLflow UI on the loopback ports of `settings` until interrupted."""
    from vpeg_dist.tracking.runs import Tracker

    tracking_uri = Tracker().uri
    directory = get_local_directory(get_workspace())
    studies_directory = directory / "studies"
    studies_directory.mkdir(exist_ok=True)
    tensorboard_arguments = ["--logdir", str(studies_directory), "--load_fast=false"]
    servers = [
        _ServerSpec(
            name="TensorBoard",
            port_key="tensorboard_port",
            port=settings.tensorboard_port,
            module_arguments=["tensorboard.main", *tensorboard_arguments],
        )
    ]
    if tracking_uri.startswith("http"):
        console.print("MLflow: the server that MLFLOW_TRACKING_URI names")
    else:
        mlflow_arguments = ["server", "--backend-store-uri", tracking_uri, "--workers=1"]
        servers.append(
            _ServerSpec(
                name="MLflow",
                port_key="port",
                port=settings.port,
                module_arguments=["mlflow", *mlflow_arguments],
            )
        )
    _run_servers(servers, directory)


def _run_servers(servers: list[_ServerSpec], directory: Path) -> None:
    """Start `servers` in `directory`, print each URL once it is ready, and monitor them."""
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log_path = directory / "ui.log"
    with ExitStack() as stack, log_path.open("wb") as log_file, suppress(KeyboardInterrupt):
        processes = {}
        for server in servers:
            require(
                not _is_port_listening(server.port),
                f"{server.port_key}: {server.port} is already in use. Choose another port.",
            )
            address_arguments = ["--host", HOST, "--port", str(server.port)]
            processes[server.name] = psutil.Popen(
                [sys.executable, "-m", *server.module_arguments, *address_arguments],
                cwd=directory,
                env=environment,
                stdout=log_file,
                stderr=log_file,
            )
            stack.callback(_kill_process_tree, processes[server.name])
        starting_names = set(processes)
        while True:
            for server in servers:
                exit_code = processes[server.name].poll()
                require(
                    exit_code is None,
                    f"{server.name} exited with code {exit_code}. See {log_path}.",
                )
                if server.name in starting_names and _is_port_listening(server.port):
                    console.print(f"{server.name}: http://{HOST}:{server.port}")
                    starting_names.remove(server.name)
            time.sleep(POLL_INTERVAL_SECONDS)


def _is_port_listening(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((HOST, port)) == 0


def _kill_process_tree(root_process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (root_process, *root_process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    root_process.wait()
