"""Starting, monitoring and stopping the processes and servers that tests need."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from vpeg_dist.utils.system import kill_processes

REPOSITORY_ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
COMMAND_TIMEOUT_SECONDS = 400


def run_command(*command, **options):
    """Run `command` to completion, capturing its output as text."""
    return subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
        **options,
    )


def run_vpeg(*arguments, **options):
    """Run the `vpeg` command with `arguments` in a new process."""
    return run_command(sys.executable, "-m", "vpeg_dist", *arguments, **options)


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def monitor_process(process, until=lambda: False):
    """Poll until `process` exits or `until()` holds. Return its process tree and their IPs."""
    process_tree = set()
    hosts = set()
    deadline = time.monotonic() + COMMAND_TIMEOUT_SECONDS
    while process.poll() is None and not until():
        assert time.monotonic() < deadline
        with suppress(psutil.Error):
            process_tree |= {process, *process.children(recursive=True)}
        process_ids = {member.pid for member in process_tree}
        for connection in psutil.net_connections():
            is_active = connection.raddr or connection.status == "LISTEN"
            if connection.pid in process_ids and is_active:
                hosts |= {address.ip for address in (connection.laddr, connection.raddr) if address}
        time.sleep(0.3)
    return process_tree, hosts


def find_surviving_processes(processes):
    """Return the command lines of the `processes` that are still running after 3 seconds."""
    _, alive = psutil.wait_procs(processes, timeout=3)
    return [process.cmdline() for process in alive if process.status() != "zombie"]


@contextmanager
def start_process(*command, **options):
    """Run `command` during the block, and then kill it and its descendants."""
    process = psutil.Popen([str(part) for part in command], text=True, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_processes({process, *process.children(recursive=True)})
        process.wait()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def send_request(port, path, body=None):
    """GET `path` on loopback, or POST `body` as JSON. Return the response, or None on failure."""
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}",
        body and json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with suppress(OSError):
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()


def wait_until(condition, process=None, timeout_seconds=240):
    """Return the first true value of `condition()`, which must come while `process` runs."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.05)
    return value


def find_processes_by_title(process, title):
    """Return the descendants of `process` whose command line contains `title`."""
    matches = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(child.cmdline()):
                matches.append(child)
    return matches


def get_s3_environment(host, port):
    """Return variables that point AWS clients at `host`, and away from the user's credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "*",
    }


def get_s3_server_command(host, port):
    return (sys.executable, "-m", "moto.server", "--host", host, "--port", port)


def get_mlflow_server_command(host, port, directory):
    """Return a command that keeps its database in `directory`, and artifacts in s3://vpeg."""
    return (
        *("env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", BIN_DIRECTORY / "mlflow", "server"),
        *("--backend-store-uri", f"sqlite:///{directory}/server.db"),
        *("--artifacts-destination", "s3://vpeg/artifacts"),
        *("--host", host, "--port", port, "--workers=1"),
    )
