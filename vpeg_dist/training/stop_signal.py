"""A signal file through which any node can tell a training job to checkpoint and stop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vpeg_dist.storage.files import read_optional_bytes, write_atomically

SIGNAL_NAME = "signal"
RUNNING_SIGNAL = b"running"
STOP_SIGNAL = b"stop"
POLL_INTERVAL_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 25  # Less than the shortest preemption notice, which is 30 s.


class TrainingStopped(Exception):
    """The job has saved a checkpoint and stopped in response to `request_stop`."""


@contextmanager
def watch_stop_signal(directory: Path) -> Iterator[threading.Event]:
    """Yield an event that is set when any process calls `request_stop(directory)`."""
    signal_path = directory / SIGNAL_NAME
    stop_event = threading.Event()
    exit_event = threading.Event()
    write_atomically(signal_path, RUNNING_SIGNAL, durable=False)
    threading.Thread(
        target=_poll_signal_file, args=(signal_path, stop_event, exit_event), daemon=True
    ).start()
    try:
        yield stop_event
    finally:
        exit_event.set()
        clear_stop_signal(directory)


def _poll_signal_file(path: Path, stop_event: threading.Event, exit_event: threading.Event) -> None:
    """Poll `path` until `exit_event` is set, and set `stop_event` if it holds `STOP_SIGNAL`."""
    while not exit_event.wait(POLL_INTERVAL_SECONDS):
        with suppress(OSError):
            if read_optional_bytes(path) == STOP_SIGNAL:
                stop_event.set()


def clear_stop_signal(directory: Path) -> None:
    """Delete the signal file in `directory`, which marks that no job is running there."""
    (directory / SIGNAL_NAME).unlink(missing_ok=True)


def request_stop(*directories: Path) -> None:
    """Tell the jobs running in `directories` to checkpoint and stop.

    Blocks until all have stopped, or for `STOP_TIMEOUT_SECONDS`.
    """
    candidate_paths = (directory / SIGNAL_NAME for directory in directories)
    signal_paths = list(filter(read_optional_bytes, candidate_paths))
    for path in signal_paths:
        write_atomically(path, STOP_SIGNAL, durable=False)
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while any(map(read_optional_bytes, signal_paths)) and time.monotonic() < deadline:
        time.sleep(0.1)
