"""A background queue of MLflow requests, so that a server outage does not block training."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from mlflow.exceptions import MlflowException

from vpeg_dist.utils.errors import VpegError

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 3600.0
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 15.0


def _is_retryable(error: Exception) -> bool:
    """Return whether `error` is transient: HTTP 5xx or 429, or a connection error."""
    if isinstance(error, MlflowException):
        status_code = error.get_http_status_code()
        return status_code >= 500 or status_code == 429
    return isinstance(error, OSError) and not isinstance(error, FileNotFoundError)


class RequestQueue:
    """Send MLflow requests in order on a background thread.

    With `retries_enabled`, transient errors are retried with exponential backoff. Requests must
    be idempotent, because a lost response also causes a retry.
    """

    def __init__(self, retries_enabled: bool) -> None:
        self.retries_enabled = retries_enabled
        self._pending: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = (
            queue.SimpleQueue()
        )
        self._timeout_event = threading.Event()
        self._first_error: Exception | None = None
        self._thread = threading.Thread(target=self._process_requests, daemon=True)

    def submit_request[T](self, request: Callable[[], T]) -> Future[T]:
        """Queue `request`, and return its future without blocking."""
        future: Future[T] = Future()
        self._pending.put((request, future))
        if self._thread.ident is None:
            self._thread.start()
        return future

    def wait_for_result[T](self, future: Future[T], timeout_seconds: float | None = None) -> T:
        """Return the result of `future`, or raise the first error of any earlier request.

        After `timeout_seconds` (default: one hour), stop retrying and raise `VpegError`.
        """
        timeout_seconds = timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        if not wait([future], timeout_seconds).done:
            self._timeout_event.set()
            raise VpegError(
                f"Timed out after {timeout_seconds:g} s waiting for the MLflow server. The outputs "
                "are saved in the workspace: repeat this command when the server is available to "
                "send the records."
            )
        error = self._first_error
        if error is None:
            return future.result()
        self._first_error = None
        if isinstance(error, MlflowException):
            raise VpegError(f"MLflow: {error.message}") from None
        raise error

    def _process_requests(self) -> None:
        while True:
            request, future = self._pending.get()
            try:
                future.set_result(self._call_with_retries(request))
            except Exception as error:
                self._first_error = self._first_error or error
                future.set_exception(error)

    def _call_with_retries[T](self, request: Callable[[], T]) -> T:
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        while True:
            try:
                return request()
            except Exception as error:
                is_retryable = self.retries_enabled and _is_retryable(error)
                if not is_retryable or self._timeout_event.wait(backoff_seconds):
                    raise
                if backoff_seconds == INITIAL_BACKOFF_SECONDS:
                    logger.warning("MLflow is not responding. Its records will be sent later.")
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
