"""Connection to an existing Ray cluster, or to a private instance that lives for one block."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from vpeg_dist.distributed import ray_internals
from vpeg_dist.distributed.environment import prepare_ray_environment
from vpeg_dist.distributed.plan import NodeResources, get_local_resources
from vpeg_dist.utils.errors import VpegError
from vpeg_dist.utils.system import kill_processes, override_environment

AUTH_TOKEN = secrets.token_hex(32)  # Constant for the life of the process, because Ray caches it.


def has_cluster() -> bool:
    """Return whether this process is connected to a cluster, or RAY_ADDRESS names one."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return True
    address = os.environ.get("RAY_ADDRESS", "local")
    # An HTTP address is for `ray job submit`. A driver cannot connect to it.
    return address not in ("", "local") and not address.startswith("http")


@contextmanager
def open_ray_session(dashboard: bool = False) -> Iterator[None]:
    """Connect to Ray inside the block, and restore the previous state afterwards.

    If there is no cluster, a private instance is started, with Ray's dashboard if `dashboard`.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as stack:
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        if has_cluster():
            stack.callback(ray.shutdown)
            try:
                ray.init(**options)
            except ConnectionError as error:
                address = os.environ["RAY_ADDRESS"]
                raise VpegError(f"RAY_ADDRESS={address}: cannot connect to Ray. {error}") from None
        else:
            _start_private_instance(stack, options | {"include_dashboard": dashboard})
        if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler prints a crash report.
        yield


def _start_private_instance(stack: ExitStack, options: dict[str, Any]) -> None:
    """Start Ray on loopback with `ray.init` `options`, and register its shutdown on `stack`."""
    # Outside the workspace, because the paths of Ray's Unix sockets must be short.
    temporary_directory = tempfile.TemporaryDirectory(prefix="vpeg-", ignore_cleanup_errors=True)
    directory = Path(stack.enter_context(temporary_directory))
    variables = prepare_ray_environment(directory / "home", AUTH_TOKEN)
    variables["RAY_TMPDIR"] = str(directory)
    private_home = variables.pop("HOME")
    stack.enter_context(override_environment(variables))
    stack.enter_context(ray_internals.bind_to_loopback())
    stack.callback(_stop_private_instance, set(psutil.Process().children(recursive=True)))
    resources = get_local_resources()
    with override_environment({"HOME": private_home}):
        ray_internals.start_local_instance(
            directory,
            num_cpus=resources.cpu_count,
            num_gpus=resources.gpu_count,
            dashboard_port=0,
            **options,
        )


def _stop_private_instance(existing_processes: set[psutil.Process]) -> None:
    """Shut Ray down, and kill its workers and agents, which would otherwise outlive it.

    `existing_processes` are the descendants that predate the instance. They keep running.
    """
    import ray

    ray_processes = {
        process
        for child in psutil.Process().children()
        if child not in existing_processes and _has_auth_token(child)
        for process in (child, *child.children(recursive=True))
    }
    ray.shutdown()
    kill_processes(ray_processes)


def _has_auth_token(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.environ().get("RAY_AUTH_TOKEN") == AUTH_TOKEN
    return False


def get_cluster_resources(*, available_only: bool) -> list[NodeResources]:
    """Return each live node's total resources, or its unreserved ones if `available_only`."""
    import ray

    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    amounts = ray_internals.get_available_resources_by_node() if available_only else totals
    return [_to_node_resources(node_id, amounts.get(node_id, {})) for node_id in totals]


def _to_node_resources(node_id: str, amounts: dict[str, float]) -> NodeResources:
    return NodeResources(
        node_id=node_id,
        cpu_count=int(amounts.get("CPU", 0)),
        gpu_count=int(amounts.get("GPU", 0)),
        memory_bytes=int(amounts.get("memory", 0)),
    )


def fetch_result(references: Any) -> Any:
    """Return `ray.get(references)`, re-raising a remote `VpegError` without Ray's wrapper."""
    import ray

    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, VpegError):
            raise type(error.cause)(*error.cause.args) from None
        raise
