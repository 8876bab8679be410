"""Operating system helpers: child processes and environment variables."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil


def kill_processes(processes: Iterable[psutil.Process]) -> None:
    """Kill `processes`, which the caller started. psutil checks that no PID has been reused."""
    from psutil import NoSuchProcess

    for process in processes:
        with suppress(NoSuchProcess):
            process.kill()


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` in `os.environ` within the block, then restore the previous values."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
