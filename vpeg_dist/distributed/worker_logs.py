"""Transfer of log records from training workers to the driver, through a shared directory.

Each record is one JSON file, because S3 cannot append. Workers must not log on every step.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vpeg_dist.storage.files import make_directory, read_json, write_json
from vpeg_dist.utils.logs import package_logger

LOG_DIRECTORY_NAME = "worker-logs"


class _RecordFileHandler(logging.Handler):
    """Write each record of worker `rank` to a new file in `log_directory`."""

    def __init__(self, log_directory: Path, rank: int) -> None:
        super().__init__()
        self.log_directory = log_directory
        self.rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {
                "name": record.name,
                "levelno": record.levelno,
                "levelname": record.levelname,
                "msg": f"[rank {self.rank}] {self.format(record)}",
            }
            make_directory(self.log_directory)
            write_json(self.log_directory / f"{time.time_ns()}-{self.rank}.json", fields)
        except Exception:  # A logging failure must not stop training.
            self.handleError(record)


@contextmanager
def export_worker_logs(job_directory: Path, rank: int) -> Iterator[None]:
    """Write the package's log records of worker `rank` under `job_directory`, inside the block."""
    handler = _RecordFileHandler(job_directory / LOG_DIRECTORY_NAME, rank)
    package_logger.setLevel(logging.DEBUG)
    package_logger.addHandler(handler)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)


def relay_worker_logs(job_directory: Path) -> None:
    """Pass the records under `job_directory` to this process's loggers, and delete their files."""
    paths = (job_directory / LOG_DIRECTORY_NAME).glob("*.json")
    for path in sorted(paths, key=lambda path: path.name):
        record = logging.makeLogRecord(read_json(path))
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)
        path.unlink()
