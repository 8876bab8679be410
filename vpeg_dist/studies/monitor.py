"""The driver's view of a study's trials: their records, their MLflow runs and a progress table."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from rich.table import Table

from vpeg_dist.storage.files import read_json, read_optional_bytes, resolve_path
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.studies.trial_records import (
    ERROR_NAME,
    JOB_RECORD_NAME,
    TrialConfig,
    TrialRecord,
    TrialStatus,
    get_trial_directory,
    write_trial_records,
)
from vpeg_dist.studies.trial_runner import TrialRunner
from vpeg_dist.tracking.runs import TrackedRun, Tracker
from vpeg_dist.training.stop_signal import request_stop
from vpeg_dist.utils.console import build_table
from vpeg_dist.utils.errors import VpegError
from vpeg_dist.utils.logs import LOG_NAME

logger = logging.getLogger(__name__)

MAX_TABLE_ROWS = 20
MLFLOW_STATUSES = {
    TrialStatus.FINISHED: "FINISHED",
    TrialStatus.FAILED: "FAILED",
    TrialStatus.STOPPED_EARLY: "KILLED",
    TrialStatus.INTERRUPTED: "KILLED",
}


@dataclass(kw_only=True)
class _LaunchedTrial:
    """A trial that this process has launched."""

    record: TrialRecord
    run: TrackedRun
    directory: Path
    start_time: float  # From `time.monotonic`.

    def upload_log(self) -> None:
        """Queue the upload of the trial's log file to its run, if the file exists."""
        if content := read_optional_bytes(self.directory / LOG_NAME):
            self.run.log_text(content.decode(errors="replace"), LOG_NAME)


@dataclass(kw_only=True)
class TrialMonitor:
    """A `TrialListener` that keeps trials.json and one MLflow child run per trial up to date.

    It runs on the driver, which is the only process that observes how every trial ends.
    """

    study_directory: Path
    tracker: Tracker
    parent_run: TrackedRun
    runner: TrialRunner
    records: list[TrialRecord]  # Each launched trial is appended.
    total_trial_count: int
    displayed_metric: str

    def __post_init__(self) -> None:
        self._active_trials: dict[str, _LaunchedTrial] = {}
        self._stopped_trials: list[_LaunchedTrial] = []

    def handle_trial_start(self, trial_id: str, config: TrialConfig) -> None:
        """Add a record for the trial, and open its run and log its settings."""
        record = TrialRecord(config=config)
        run_key = compute_digest(self.parent_run.id, config)
        run = self.tracker.open_run(run_key, record.name, self.parent_run.id)
        run.set_status("RUNNING")
        self.records.append(record)
        self._active_trials[trial_id] = _LaunchedTrial(
            record=record,
            run=run,
            directory=get_trial_directory(self.study_directory, config),
            start_time=time.monotonic(),
        )
        try:
            settings = self.runner.resolve_settings(config)
        except VpegError:  # The trial will fail with the same error.
            run.log_params(config)
        else:
            record.step_count = settings.steps
            run.log_settings(settings)
            run.log_params({f"trial.{key}": value for key, value in config.items()})
        write_trial_records(self.study_directory, self.records)

    def handle_trial_metrics(self, trial_id: str, metrics: dict[str, float], step: int) -> None:
        """Add `metrics` at `step` to the trial's record and run."""
        trial = self._active_trials[trial_id]
        trial.record.step = step
        trial.record.metrics |= metrics
        trial.run.log_metrics(metrics, step)

    def handle_trial_completion(self, trial_id: str) -> None:
        """Mark the trial as finished if it reached its last step, or else as stopped early."""
        trial = self._active_trials[trial_id]
        if trial.record.step >= trial.record.step_count:
            self._end_trial(trial_id, TrialStatus.FINISHED)
        else:
            self._stopped_trials.append(trial)
            self._end_trial(trial_id, TrialStatus.STOPPED_EARLY)

    def handle_trial_error(self, trial_id: str, config: TrialConfig) -> None:
        """Mark the trial as failed, with the error message that it saved."""
        if trial_id not in self._active_trials:
            self.handle_trial_start(trial_id, config)
        path = self._active_trials[trial_id].directory / ERROR_NAME
        error = path.read_text(encoding="utf-8") if path.exists() else "The trial's process died."
        self._end_trial(trial_id, TrialStatus.FAILED, error)

    def stop_training_jobs(self) -> None:
        """Make the jobs of all active trials write a checkpoint and stop, and wait for them."""
        job_directories = [
            read_json(trial.directory / JOB_RECORD_NAME) for trial in self._active_trials.values()
        ]
        request_stop(*(resolve_path(directory) for directory in job_directories if directory))

    def close(self) -> None:
        """Mark all active trials as interrupted, and upload the final logs of stopped trials."""
        for trial_id in list(self._active_trials):
            self._end_trial(trial_id, TrialStatus.INTERRUPTED)
        # Tune notifies its callbacks before it stops a trial, so these logs were still open then.
        for trial in self._stopped_trials:
            trial.upload_log()

    def build_progress_table(self) -> Table:
        """Return a table of the most recent trials, with the running ones last."""
        title = f"trial ({len(self.records)} of {self.total_trial_count})"
        rows = [[title, "status", "step", self.displayed_metric]]
        records = sorted(self.records, key=lambda record: record.status == TrialStatus.RUNNING)
        for record in records[-MAX_TABLE_ROWS:]:
            score = record.metrics.get(self.displayed_metric)
            progress = f"{record.step}/{record.step_count}"
            score_text = "" if score is None else f"{score:.4f}"
            rows.append([record.name, record.status.value, progress, score_text])
        return build_table(rows)

    def _end_trial(self, trial_id: str, status: TrialStatus, error: str = "") -> None:
        trial = self._active_trials.pop(trial_id)
        record = trial.record
        record.status = status
        record.error = error
        record.duration_seconds = time.monotonic() - trial.start_time
        trial.run.set_tags(outcome=f"{status} {error}".strip())
        trial.run.set_status(MLFLOW_STATUSES[status])
        write_trial_records(self.study_directory, self.records)
        trial.upload_log()
        ended_count = len(self.records) - len(self._active_trials)
        summary = f"{record.name}: {status} in {record.duration_seconds:.0f} s. {error}".rstrip()
        logger.info("[%d/%d] %s", ended_count, self.total_trial_count, summary)
