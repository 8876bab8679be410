"""Every use of Ray Core's and Ray Train's private APIs. Contract tests cover each function."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def bind_to_loopback() -> Iterator[None]:
    """Make a Ray instance that starts inside the block use the loopback address.

    Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER on import, so setting it later has no effect on
    this process.
    """
    from ray._private import ray_constants

    previous_value = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = previous_value


@contextmanager
def disable_auto_init() -> Iterator[None]:
    """Make Ray's API raise inside the block if it is disconnected, instead of calling `init`."""
    from ray._private import auto_init_hook

    previous_value = auto_init_hook.enable_auto_connect
    auto_init_hook.enable_auto_connect = False
    try:
        yield
    finally:
        auto_init_hook.enable_auto_connect = previous_value


def start_local_instance(temporary_directory: Path, **options: Any) -> None:
    """Call `ray.init(**options)` for a new instance with its files in `temporary_directory`.

    RAY_TMPDIR must name `temporary_directory` while the instance runs.
    """
    import ray

    ray.init(address="local", _temp_dir=str(temporary_directory), **options)
    # Ray Train reads its cluster's address from this file. Without the file, it connects to any
    # cluster that runs on the machine.
    address_path = temporary_directory / "ray" / "ray_current_cluster"
    address_path.parent.mkdir(exist_ok=True)
    address_path.write_text(ray.get_runtime_context().gcs_address)


def get_available_resources_by_node() -> dict[str, dict[str, float]]:
    """Return the unreserved amount of each resource, by node ID."""
    from ray._private.state import available_resources_per_node

    resources: dict[str, dict[str, float]] = available_resources_per_node()
    return resources


def unwrap_health_check_error(error: BaseException) -> BaseException:
    """Return the cause of a failed Ray Train health check, or any other `error` unchanged."""
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    return error.health_check_failure if isinstance(error, WorkerHealthCheckFailedError) else error
