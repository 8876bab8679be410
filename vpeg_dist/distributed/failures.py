"""Classification of training failures as transient (restart) or deterministic (abort)."""

import errno
import re
import socket
import textwrap
import traceback
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import ray.exceptions
import torch.distributed

from vpeg_dist.distributed.ray_internals import unwrap_health_check_error
from vpeg_dist.utils.errors import VpegError

MAX_SUMMARY_LENGTH = 600
DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# s3fs reports server errors and throttling as EIO, EBUSY or EREMOTEIO (which macOS lacks).
TRANSIENT_ERRNO_NAMES = {
    *("EIO", "EBUSY", "EREMOTEIO", "ESTALE"),
    *("ENETDOWN", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH"),
}
TRANSIENT_ERROR_TYPES = (
    ConnectionError,
    TimeoutError,
    socket.gaierror,
    torch.distributed.DistError,
    ray.exceptions.RayError,  # A lost actor, object or node.
)
# Identified by name, because the `s3` extra is optional.
TRANSIENT_S3_ERROR_NAMES = {
    "aiohttp.client_exceptions.ClientError",
    "botocore.exceptions.ConnectionError",
    "botocore.exceptions.HTTPClientError",
    "botocore.exceptions.IncompleteReadError",
}
# Gloo raises a plain RuntimeError when a peer is lost. Under DDP it is raised by `backward`, so
# only the message identifies it.
COLLECTIVE_ERROR_PATTERN = re.compile(
    r"\b(gloo|nccl|connection (closed|reset|refused)|broken pipe)\b", re.IGNORECASE
)


class FailureCategory(Enum):
    """The origin of a failure, which determines whether training restarts."""

    USER_ERROR = auto()  # A `VpegError` or a full disk.
    DETERMINISTIC = auto()  # Any other exception that a restart would repeat.
    TRANSIENT = auto()  # A communication, start-up or temporary storage error.
    PROCESS_LOST = auto()  # A worker process died or stopped responding.


@dataclass(frozen=True)
class Failure:
    """A failure as text, since arbitrary exceptions cannot be pickled and lose their traceback."""

    category: FailureCategory
    summary: str
    traceback_text: str


class WorkerError(Exception):
    """Carries the `Failure` of a worker's exception to the driver."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class TrainingFailedError(RuntimeError):
    """A training job failed deterministically, or exceeded its restart limit."""


def to_failure(error: BaseException, category: FailureCategory) -> Failure:
    """Return the summary and traceback of `error`. A user error's summary is its whole message."""
    summary = str(error)
    if category is not FailureCategory.USER_ERROR:
        summary = textwrap.shorten(f"{type(error).__name__}: {error}", MAX_SUMMARY_LENGTH)
    return Failure(category, summary, "".join(traceback.format_exception(error)))


def classify_exception(error: BaseException) -> FailureCategory:
    """Return the category of `error`, which was raised in this worker."""
    if isinstance(error, ray.exceptions.RayTaskError):  # Raised by code in the index service.
        return classify_exception(error.cause)
    if isinstance(error, VpegError):
        return FailureCategory.USER_ERROR
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return FailureCategory.USER_ERROR
    if isinstance(error, RuntimeError) and "out of memory" in str(error):  # From NCCL too.
        return FailureCategory.DETERMINISTIC
    if (
        isinstance(error, TRANSIENT_ERROR_TYPES)
        or _is_collective_error(error)
        or _is_transient_storage_error(error)
    ):
        return FailureCategory.TRANSIENT
    return FailureCategory.DETERMINISTIC


def _is_collective_error(error: BaseException) -> bool:
    """Return whether `error` is a RuntimeError from `torch.distributed` or one of its backends."""
    if not isinstance(error, RuntimeError):
        return False
    package_directory = Path(torch.distributed.__file__).parent
    return bool(COLLECTIVE_ERROR_PATTERN.search(str(error))) or any(
        Path(frame.filename).is_relative_to(package_directory)
        for frame in traceback.extract_tb(error.__traceback__)[-1:]
    )


def _is_transient_storage_error(error: BaseException) -> bool:
    if (
        isinstance(error, OSError)
        and errno.errorcode.get(error.errno or 0) in TRANSIENT_ERRNO_NAMES
    ):
        return True
    class_names = {f"{base.__module__}.{base.__name__}" for base in type(error).__mro__}
    return not class_names.isdisjoint(TRANSIENT_S3_ERROR_NAMES)


@dataclass(frozen=True)
class AttemptFailure:
    """The failures of one training attempt, keyed by origin: "rank N" or "Ray Train"."""

    failures: dict[str, Failure]

    @classmethod
    def from_ray_error(cls, error: Exception) -> AttemptFailure:
        """Convert a `WorkerGroupError` or `ControllerError` from Ray Train."""
        failures = {}
        for rank, cause in sorted(getattr(error, "worker_failures", {}).items()):
            # Workers wrap all their exceptions, so any other is Ray's report of a lost process.
            failures[f"rank {rank}"] = (
                cause.failure
                if isinstance(cause, WorkerError)
                else to_failure(unwrap_health_check_error(cause), FailureCategory.PROCESS_LOST)
            )
        return cls(failures or {"Ray Train": to_failure(error, FailureCategory.TRANSIENT)})

    @property
    def is_retryable(self) -> bool:
        """Whether new workers could succeed.

        A deterministic exception overrides the communication errors that it causes in other ranks.
        A lost process overrides an unrecognized exception, which may be its consequence; if it is
        not, it recurs in the next attempt.
        """
        categories = {failure.category for failure in self.failures.values()}
        if FailureCategory.USER_ERROR in categories:
            return False
        if FailureCategory.PROCESS_LOST in categories:
            return True
        return FailureCategory.DETERMINISTIC not in categories

    @property
    def summary(self) -> str:
        """The cause of each failure."""
        return "; ".join(f"{origin}: {item.summary}" for origin, item in self.failures.items())

    @property
    def traceback_text(self) -> str:
        """The traceback of each failure."""
        return "\n".join(
            f"[{origin}] {item.traceback_text}" for origin, item in self.failures.items()
        )

    def to_exception(self, description: str) -> Exception:
        """Return a user error as a `VpegError`, or else `description` followed by every cause."""
        for failure in self.failures.values():
            if failure.category is FailureCategory.USER_ERROR:
                return VpegError(failure.summary)
        error = TrainingFailedError(f"{description}: {self.summary}")
        error.add_note(self.traceback_text)
        return error
