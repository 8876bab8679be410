"""Logging: INFO and above go to the terminal, and every record to the open log files."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vpeg_dist.utils.console import console
from vpeg_dist.utils.errors import VpegError

LOG_NAME = "run.log"
FILE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

package_logger = logging.getLogger("vpeg_dist")


class ConsoleHandler(logging.Handler):
    """Print messages through `console`, which keeps them clear of an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage())


def configure_logging() -> None:
    """Attach the terminal handler to the package's logger, unless it is attached already."""
    if not any(isinstance(handler, ConsoleHandler) for handler in package_logger.handlers):
        package_logger.addHandler(ConsoleHandler(logging.INFO))
        package_logger.setLevel(logging.DEBUG)
        package_logger.propagate = False


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append the package's records to the local file `path`, and any exception of the block."""
    configure_logging()
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter(FILE_FORMAT))
    package_logger.addHandler(handler)
    try:
        yield
    except BaseException as error:
        # The caller reports the exception to the terminal, so only this file gets the record.
        is_expected = isinstance(error, VpegError | KeyboardInterrupt)
        record = package_logger.makeRecord(
            name=package_logger.name,
            level=logging.ERROR,
            fn=__file__,
            lno=0,
            msg="Stopped by %s: %s",
            args=(type(error).__name__, error),
            exc_info=None if is_expected else (type(error), error, error.__traceback__),
        )
        handler.handle(record)
        raise
    finally:
        package_logger.removeHandler(handler)
        handler.close()
