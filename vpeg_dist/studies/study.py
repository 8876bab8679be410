"""What searches and hold-out studies share: a key, a directory, a plan and a parent MLflow run."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich.live import Live

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.distributed.tune import run_trials
from vpeg_dist.distributed.tune_search import ListedSearch, SearchStrategy
from vpeg_dist.families.registry import get_family
from vpeg_dist.storage.files import make_directory, write_json
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.workspace import create_lock, get_local_directory
from vpeg_dist.studies.monitor import TrialMonitor
from vpeg_dist.studies.settings import MAX_TRIAL_COUNT, StudyBaseSettings, StudySettings
from vpeg_dist.studies.space import SearchSpace, serialize_search_space
from vpeg_dist.studies.trial_records import (
    TrialConfig,
    TrialRecord,
    TrialStatus,
    read_trial_records,
)
from vpeg_dist.studies.trial_runner import TrialRunner, run_recorded_trial
from vpeg_dist.tracking.runs import TrackedRun, Tracker
from vpeg_dist.utils.console import console
from vpeg_dist.utils.errors import require
from vpeg_dist.workflows.outputs import copy_outputs, record_run_log
from vpeg_dist.workflows.preflight import validate_paths, verify_shards
from vpeg_dist.workflows.train import plan_training

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Study:
    """An open study, with the `records` of the trials that it has launched so far."""

    directory: Path
    runner: TrialRunner
    executor: RayExecutor
    tracker: Tracker
    parent_run: TrackedRun
    records: list[TrialRecord]

    @property
    def report_directory(self) -> Path:
        """The subdirectory that is uploaded to MLflow and copied to `out`."""
        return self.directory / "report"

    @property
    def completed_records(self) -> list[TrialRecord]:
        """The trials that do not run again."""
        return [record for record in self.records if record.is_complete]

    def build_listed_search(self, configs: list[TrialConfig]) -> ListedSearch:
        """Return the strategy that runs those of `configs` that have not completed."""
        completed_configs = [record.config for record in self.completed_records]
        return ListedSearch([config for config in configs if config not in completed_configs])

    def run_trials(self, strategy: SearchStrategy, displayed_metric: str) -> None:
        """Run the trials of `strategy`, showing `displayed_metric` in a live progress table.

        Raises:
            VpegError: If no trial of the study has finished, with the first trial's error.
        """
        if strategy.trial_count > 0:
            self.records = self.completed_records
            self._run_monitored_trials(strategy, displayed_metric)
        first_error = next((record.error for record in self.records if record.error), "")
        require(
            any(record.status == TrialStatus.FINISHED for record in self.records),
            f"No trial finished. {first_error}",
        )

    def _run_monitored_trials(self, strategy: SearchStrategy, displayed_metric: str) -> None:
        monitor = TrialMonitor(
            study_directory=self.directory,
            tracker=self.tracker,
            parent_run=self.parent_run,
            runner=self.runner,
            records=self.records,
            total_trial_count=len(self.records) + strategy.trial_count,
            displayed_metric=displayed_metric,
        )
        progress_display = Live(
            get_renderable=monitor.build_progress_table,
            console=console,
            refresh_per_second=1,
            transient=True,
        )
        with closing(monitor):
            try:
                with progress_display:
                    run_trials(
                        partial(
                            run_recorded_trial, runner=self.runner, study_directory=self.directory
                        ),
                        strategy=strategy,
                        executor=self.executor,
                        listener=monitor,
                        output_directory=get_local_directory(self.directory),
                    )
            except KeyboardInterrupt:
                monitor.stop_training_jobs()
                raise


@contextmanager
def open_study(
    study_settings: StudySettings,
    runner: TrialRunner,
    *,
    trial_settings: TrainSettings,
    trial_count: int,
    space: SearchSpace | None = None,
    window_limit: int | None = None,
) -> Iterator[Study]:
    """Plan and lock a new or resumed study. On success, publish its report directory.

    Args:
        study_settings: The settings of the search or hold-out study.
        runner: Defines the trials.
        trial_settings: The settings of a representative trial, for which resources are planned.
        trial_count: The total number of trials, including any that have completed.
        space: The search space, or None for a hold-out study.
        window_limit: The limit on each clip's windows, if it affects the scores of the trials.
    """
    require(
        trial_count <= MAX_TRIAL_COUNT,
        f"The study has {trial_count:,} trials, which exceeds the maximum of {MAX_TRIAL_COUNT:,}.",
    )
    validate_paths(
        trial_settings, ("results.csv",) if space is None else ("results.csv", "best.yaml")
    )
    dataset = runner.dataset
    run_count = min(trial_count, study_settings.concurrency or trial_count)
    with RayExecutor(
        partial(plan_training, trial_settings, dataset, run_count=run_count),
        # Ray Train releases the workers of a stopped trial through the dashboard.
        dashboard=trial_settings.workers != 1,
        replacement_timeout_seconds=trial_settings.patience_seconds,
    ) as executor:
        executor.verify_shared_paths(runner.workspace, dataset.directory)
        verify_shards(executor, dataset, runner.workspace)
        tracker = Tracker()
        compute_key = partial(
            compute_study_key,
            study_settings,
            runner.base,
            space=space,
            window_limit=window_limit,
            data_fingerprint=dataset.fingerprint,
            run_version=get_family(trial_settings).get_study_version(trial_settings),
        )

        def get_study_directory(key: str) -> Path:
            return runner.workspace / "studies" / f"{trial_settings.name}-{key}"

        key = tracker.select_key(
            lambda tracking_uri: compute_key(tracking_uri=tracking_uri),
            is_used=lambda key: get_study_directory(key).exists(),
        )
        directory = get_study_directory(key)
        runner.holds_out_whole_share = is_study_of_release_0_1_0(directory)
        with (
            create_lock(directory),
            tracker.open_run(key, trial_settings.name).track_status() as parent_run,
            record_run_log(parent_run, directory),
        ):
            study = Study(
                directory=directory,
                runner=runner,
                executor=executor,
                tracker=tracker,
                parent_run=parent_run,
                records=read_trial_records(directory),
            )
            make_directory(study.report_directory)
            params = _get_hashed_settings(study_settings)
            params |= {"data_fingerprint": dataset.fingerprint, "steps": trial_settings.steps}
            parent_run.log_params(
                {name: value for name, value in params.items() if value is not None}
            )
            plan = executor.plan
            logger.info(
                "Plan: %d trials, %d at a time; %s.", trial_count, plan.concurrent_runs, plan
            )
            yield study
            parent_run.log_directory(study.report_directory)
    copy_outputs(study.report_directory, trial_settings.out)


def is_study_of_release_0_1_0(directory: Path) -> bool:
    """Return whether `directory` exists without a marker file. Mark it if it is new."""
    marker_path = directory.with_name(f".{directory.name}.json")
    if not directory.exists():
        make_directory(directory.parent)
        write_json(marker_path, {"whole_share": False})
    return not marker_path.exists()


def compute_study_key(
    study_settings: StudySettings,
    base: StudyBaseSettings,
    *,
    space: SearchSpace | None,
    data_fingerprint: str,
    run_version: str,
    tracking_uri: str,
    window_limit: int | None = None,
) -> str:
    """Hash everything that identifies a study: not `out` or `concurrency`. A stored format."""
    layers = [{key: value for key, value in layer.items() if key != "out"} for layer in base.layers]
    hashed_values = (
        _get_hashed_settings(study_settings),
        layers,
        None if space is None else serialize_search_space(space),
        data_fingerprint,
        run_version,
        tracking_uri,
    )
    if window_limit is not None:
        return compute_digest(*hashed_values, window_limit)
    return compute_digest(*hashed_values)


def _get_hashed_settings(study_settings: StudySettings) -> dict[str, Any]:
    """Return `study_settings` with `concurrency` unset, since a resumed study may change it."""
    return asdict(study_settings) | {"concurrency": None}
