"""MLflow runs. Every request names its store and run ID, so none uses MLflow's global state."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from vpeg_dist.config.fields import iterate_settings
from vpeg_dist.config.schema import UNHASHED_SETTING_KEYS
from vpeg_dist.storage.files import is_remote, list_files, open_local_copy
from vpeg_dist.storage.workspace import (
    DATABASE_NAME,
    create_lock,
    get_database_path,
    get_tracking_uri,
    get_workspace,
)
from vpeg_dist.tracking.relocation import (
    ARTIFACT_DIRECTORY_NAME,
    EXPERIMENT_KIND_TAG,
    relocate_workspace,
)
from vpeg_dist.tracking.request_queue import RequestQueue
from vpeg_dist.utils.errors import VpegError

FLUSH_INTERVAL_SECONDS = 5
# The maximum wait for the server to record the status of a failed or interrupted run.
FINAL_STATUS_TIMEOUT_SECONDS = 10
MAX_PARAM_LENGTH = 6000
MAX_TAG_LENGTH = 5000


class Tracker:
    """A client of the store at `MLFLOW_TRACKING_URI`, or of the workspace's SQLite store.

    Attributes:
        previous_workspaces: The paths that the workspace had before it was moved, by the URI that
            its store had there.
    """

    def __init__(self) -> None:
        logging.getLogger("mlflow").setLevel(logging.ERROR)
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # RequestQueue retries.
        self.uri = get_tracking_uri()
        self.request_queue = RequestQueue(retries_enabled=not self.uri.startswith("sqlite"))
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "vpeg")
        # Without the lock, two processes that open a new database would both migrate it.
        with create_lock(get_database_path()):
            try:
                self.client = MlflowClient(self.uri, self.uri)
                self.experiment_id = self._open_experiment(experiment_name)
            except MlflowException as error:
                raise VpegError(f"MLFLOW_TRACKING_URI: {error.message}") from None
            paths = relocate_workspace(get_workspace()) if self._is_embedded() else []
        self.previous_workspaces = {f"sqlite:///{path / DATABASE_NAME}": path for path in paths}

    def select_key(self, compute_key: Callable[[str], str], is_used: Callable[[str], bool]) -> str:
        """Return the key of a command, which must not change when the workspace moves.

        Args:
            compute_key: Returns the command's key for a tracking URI.
            is_used: Returns whether the workspace has a run or study with the given key.
        """
        keys = [compute_key(uri) for uri in (self.uri, *self.previous_workspaces)]
        return next(filter(is_used, keys), keys[0])

    def open_run(self, key: str, name: str, parent_run_id: str | None = None) -> TrackedRun:
        """Reopen the run whose `vpeg.key` tag is `key`, or create it with the display `name`."""
        return TrackedRun(tracker=self, key=key, name=name, parent_run_id=parent_run_id)

    def _is_embedded(self) -> bool:
        """Return whether the store is the database inside the workspace."""
        database_path = get_database_path()
        return (
            database_path.is_file()
            and not is_remote(get_workspace())
            and Path(self.uri.removeprefix("sqlite:///")).resolve() == database_path.resolve()
        )

    def _open_experiment(self, name: str) -> str:
        """Return the ID of the experiment `name`, creating or restoring it if necessary."""
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            artifact_location = self._get_artifact_location()
            return self.client.create_experiment(
                name, artifact_location, dict([EXPERIMENT_KIND_TAG])
            )
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _get_artifact_location(self) -> str | None:
        """Return the URI for a new experiment's artifacts, or None if a server chooses it."""
        if self.uri.startswith(("http", "databricks")):
            return None
        # MLflow's default for a database store is ./mlruns, relative to the working directory.
        directory = get_workspace() / ARTIFACT_DIRECTORY_NAME
        return str(directory) if is_remote(directory) else directory.as_uri()


class TrackedRun:
    """One MLflow run. Metrics are sent in batches, and each (name, step) pair only once."""

    def __init__(self, *, tracker: Tracker, key: str, name: str, parent_run_id: str | None) -> None:
        self.client = tracker.client
        self._tracking_uri = tracker.uri
        self._experiment_id = tracker.experiment_id
        self._request_queue = tracker.request_queue
        self._sent_metric_values: dict[tuple[str, int], float] = {}  # By name and step.
        self._replaceable_metric_names: set[str] = set()
        self._previous_param_keys: set[str] = set()
        self._buffered_metrics: list[Metric] = []
        self._last_flush_time = time.monotonic()
        self._id_future = self._request_queue.submit_request(
            partial(self._find_or_create_run, key, name, parent_run_id)
        )

    @property
    def id(self) -> str:
        """The run ID. Blocks until the server has returned it."""
        if self._id_future.done():
            return self._id_future.result()
        return self._request_queue.wait_for_result(self._id_future)

    @cached_property
    def artifact_repository(self) -> ArtifactRepository:
        """The run's artifact store, for use within a queued request.

        `MlflowClient` caches stores by run ID alone, so its artifact methods would write to the
        original of a copied workspace if this process had used both.
        """
        artifact_uri = self.client.get_run(self.id).info.artifact_uri
        return get_artifact_repository(artifact_uri, tracking_uri=self._tracking_uri)

    def submit_request[T](self, request: Callable[[], T]) -> Future[T]:
        """Queue `request` after all earlier requests and buffered metrics, without blocking."""
        self.flush_metrics()
        return self._request_queue.submit_request(request)

    def wait_for_result[T](self, future: Future[T]) -> T:
        """Return the result of a queued request, or raise the first error of any request."""
        return self._request_queue.wait_for_result(future)

    def call_and_wait[T](self, request: Callable[[], T]) -> T:
        """Call `request` after all queued requests, and return its result."""
        return self.wait_for_result(self.submit_request(request))

    def log_settings(self, settings: Any, **tags: str) -> None:
        """Log the dataclass `settings` as params, and set `tags`.

        `UNHASHED_SETTING_KEYS` may differ when a run resumes, so they are logged as tags.
        """
        params = {entry.key: entry.value for entry in iterate_settings(settings)}
        setting_tags = {key: str(params.pop(key)) for key in UNHASHED_SETTING_KEYS if key in params}
        self.log_params(params)
        self.set_tags(**setting_tags, **tags)

    def set_tags(self, **tags: str) -> None:
        """Set `tags` under the prefix `vpeg.`. A tag can be overwritten."""
        run_tags = [RunTag(f"vpeg.{key}", value[:MAX_TAG_LENGTH]) for key, value in tags.items()]
        self._submit_run_request(self.client.log_batch, tags=run_tags)

    def log_params(self, params: Mapping[str, Any]) -> None:
        """Log `params`. A reopened run keeps those it has, whose paths may since have moved."""
        run_params = [Param(key, str(value)[:MAX_PARAM_LENGTH]) for key, value in params.items()]
        self._submit_run_request(self._send_params, params=run_params)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Buffer `metrics` at `step`, flushing every `FLUSH_INTERVAL_SECONDS`."""
        timestamp = int(time.time() * 1000)
        self._buffered_metrics += [
            Metric(key=name, value=value, timestamp=timestamp, step=step)
            for name, value in metrics.items()
        ]
        if time.monotonic() - self._last_flush_time > FLUSH_INTERVAL_SECONDS:
            self.flush_metrics()

    def replace_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Like `log_metrics`, but supersede any other values that were logged at `step`."""
        self._replaceable_metric_names |= set(metrics)
        self.log_metrics(metrics, step)

    def log_directory(self, directory: Path, excluded_names: tuple[str, ...] = ()) -> None:
        """Upload the contents of `directory`, except `excluded_names`, and wait for the upload."""
        with open_local_copy(directory, excluded_names) as local_directory:
            # `log_artifact` replaces a local file atomically, and `log_artifacts` does not.
            for name, path in list_files(local_directory, excluded_names).items():
                subdirectory = name.rpartition("/")[0] or None
                self.call_and_wait(partial(self._upload_file, path, subdirectory))

    def log_file(self, path: Path) -> None:
        """Queue the upload of the local file `path`, which must exist until it is sent."""
        self._request_queue.submit_request(partial(self._upload_file, path))

    def log_text(self, text: str, file_name: str) -> Future[None]:
        """Queue the upload of `text` as the artifact `file_name`."""
        return self._request_queue.submit_request(partial(self._upload_text, text, file_name))

    def flush_metrics(self) -> None:
        """Queue the buffered metrics as one request."""
        if self._buffered_metrics:
            self._submit_run_request(self._send_metrics, metrics=self._buffered_metrics)
        self._buffered_metrics = []
        self._last_flush_time = time.monotonic()

    def set_status(self, status: str) -> Future[object]:
        """Queue a change to `status`: RUNNING, or one of FINISHED, FAILED and KILLED."""
        self.flush_metrics()
        method = self.client.update_run if status == "RUNNING" else self.client.set_terminated
        return self._submit_run_request(method, status=status)

    @contextmanager
    def track_status(self) -> Iterator[TrackedRun]:
        """Mark the run RUNNING during the block, and FINISHED, FAILED or KILLED on exit."""
        self.set_status("RUNNING")
        try:
            yield self
        except BaseException as error:
            future = self.set_status("FAILED" if isinstance(error, Exception) else "KILLED")
            with suppress(VpegError):
                self._request_queue.wait_for_result(future, FINAL_STATUS_TIMEOUT_SECONDS)
            raise
        self._request_queue.wait_for_result(self.set_status("FINISHED"))

    def _find_or_create_run(self, key: str, name: str, parent_run_id: str | None) -> str:
        """Return the ID of the run tagged with `key`, recording its params and metrics."""
        matches = self.client.search_runs([self._experiment_id], f"tags.`vpeg.key` = '{key}'")
        if not matches:
            tags = {"vpeg.key": key}
            if parent_run_id:
                tags["mlflow.parentRunId"] = parent_run_id
            run = self.client.create_run(self._experiment_id, tags=tags, run_name=name)
            return str(run.info.run_id)
        run = matches[0]
        self._previous_param_keys = set(run.data.params)
        for metric_name in run.data.metrics:
            history = self.client.get_metric_history(run.info.run_id, metric_name)
            for metric in sorted(history, key=lambda metric: metric.timestamp):
                self._sent_metric_values[metric_name, metric.step] = metric.value
        return str(run.info.run_id)

    def _submit_run_request(
        self, method: Callable[..., object], **arguments: Any
    ) -> Future[object]:
        """Queue `method(run_id, **arguments)`, resolving the run ID on the queue's thread."""
        return self._request_queue.submit_request(lambda: method(self.id, **arguments))

    def _upload_file(self, path: Path, subdirectory: str | None = None) -> None:
        self.artifact_repository.log_artifact(str(path), subdirectory)

    def _upload_text(self, text: str, file_name: str) -> None:
        with tempfile.TemporaryDirectory(prefix="vpeg-upload-") as directory:
            path = Path(directory) / file_name
            path.write_text(text, encoding="utf-8")
            self._upload_file(path)

    def _send_params(self, run_id: str, params: list[Param]) -> None:
        new_params = [param for param in params if param.key not in self._previous_param_keys]
        self.client.log_batch(run_id, params=new_params)

    def _send_metrics(self, run_id: str, metrics: list[Metric]) -> None:
        unsent_metrics = {
            (metric.key, metric.step): metric for metric in metrics if not self._is_sent(metric)
        }
        # A retry is idempotent, because the store ignores exact duplicates.
        self.client.log_batch(run_id, list(unsent_metrics.values()))
        self._sent_metric_values |= {key: metric.value for key, metric in unsent_metrics.items()}

    def _is_sent(self, metric: Metric) -> bool:
        sent_value = self._sent_metric_values.get((metric.key, metric.step))
        if metric.key in self._replaceable_metric_names:
            return sent_value == metric.value
        return sent_value is not None
