"""Running trials on Ray Tune, behind an interface that exposes no Ray types."""

import logging
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from ray import tune
from ray.tune.experiment import Trial

from vpeg_dist.distributed.executor import RayExecutor, wait_for_capacity
from vpeg_dist.distributed.index import IndexService
from vpeg_dist.distributed.plan import ResourcePlan
from vpeg_dist.distributed.tune_internals import TensorBoardLogger
from vpeg_dist.distributed.tune_search import SearchStrategy, TrialConfig
from vpeg_dist.retrieval.bank import ExampleBank
from vpeg_dist.retrieval.catalog import BankCatalog
from vpeg_dist.storage.files import write_json
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.training.worker import MetricsCallback, TrainingJob
from vpeg_dist.utils.system import override_environment

TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}
MAX_CONFIG_LABEL_BYTES = 160  # Keeps a trial's directory name within file system limits.


class TrialListener(Protocol):
    """Receives the events of all trials, on the driver."""

    def handle_trial_start(self, trial_id: str, config: TrialConfig) -> None:
        """Handle the launch of the trial with `config`."""

    def handle_trial_metrics(self, trial_id: str, metrics: dict[str, float], step: int) -> None:
        """Handle a `report_metrics` call. Only `metrics` with a `/` in their name are passed on."""

    def handle_trial_completion(self, trial_id: str) -> None:
        """Handle a trial that returned, or that the scheduler stopped."""

    def handle_trial_error(self, trial_id: str, config: TrialConfig) -> None:
        """Handle a trial that raised or died, possibly without `handle_trial_start` before it."""


class TrialExecutor(LocalExecutor):
    """The executor inside a trial, which shares the study's `index`.

    A single worker trains in Tune's reused actor, and several workers on Ray Train.

    Attributes:
        job_record_path: If set, each job's directory is written to this JSON file before the job
            starts, so that the driver can send it a stop signal.
    """

    def __init__(
        self, index: IndexService, plan: ResourcePlan, replacement_timeout_seconds: float
    ) -> None:
        super().__init__()
        self.index = index
        self.plan = plan
        self.replacement_timeout_seconds = replacement_timeout_seconds
        self.worker_count = plan.worker_count
        self.job_record_path: Path | None = None

    def open_bank(self, catalog: BankCatalog) -> ExampleBank:
        return self.index.open_bank(catalog)

    def run_job(self, job: TrainingJob, directory: Path, on_metrics: MetricsCallback) -> None:
        if self.job_record_path is not None:
            write_json(self.job_record_path, str(directory))
        if self.worker_count == 1:
            super().run_job(job, directory, on_metrics)
            return
        from vpeg_dist.distributed.train import run_job_on_ray

        replan = partial(wait_for_capacity, self.plan, self.replacement_timeout_seconds)
        run_job_on_ray(job, directory, plan=self.plan, on_metrics=on_metrics, replan=replan)


TrialFunction = Callable[[TrialConfig, TrialExecutor], None]


class _ListenerCallback(tune.Callback):
    """Forward Tune's events to `listener`."""

    def __init__(self, listener: TrialListener) -> None:
        self.listener = listener

    def __reduce__(self) -> Any:
        # Tune pickles its callbacks into a snapshot that is never restored, and the listener may
        # hold threads and connections.
        return tune.Callback, ()

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.listener.handle_trial_start(trial.trial_id, dict(trial.config))

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        metrics = {name: value for name, value in result.items() if "/" in name}
        self.listener.handle_trial_metrics(trial.trial_id, metrics, result["step"])

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.listener.handle_trial_completion(trial.trial_id)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.listener.handle_trial_error(trial.trial_id, dict(trial.config))


def run_trials(
    trial_function: TrialFunction,
    *,
    strategy: SearchStrategy,
    executor: RayExecutor,
    listener: TrialListener,
    output_directory: Path,
) -> None:
    """Run `trial_function` once per config, and return when all trials have ended.

    Args:
        trial_function: Runs one trial in a Tune actor. It must be picklable.
        strategy: Chooses the configs, of which there must be at least one.
        executor: Provides the resource plan of each trial, and the index that trials share.
        listener: Receives the trials' events.
        output_directory: A local directory. Tune writes TensorBoard logs to its `tune/`.
    """
    plan = executor.plan
    trial_executor = TrialExecutor(executor.index, plan, executor.replacement_timeout_seconds)
    trainable = tune.with_parameters(
        _run_trial, trial_function=trial_function, executor=trial_executor
    )
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([_get_trial_resources(plan)])),
        param_space=strategy.build_param_space(),
        tune_config=tune.TuneConfig(
            search_alg=strategy.build_searcher(),
            scheduler=strategy.build_scheduler(),
            num_samples=strategy.trial_count,
            max_concurrent_trials=plan.concurrent_runs,
            reuse_actors=plan.worker_count == 1,
            trial_dirname_creator=partial(_format_directory_name, uuid.uuid4().hex[:4]),
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(output_directory),
            callbacks=[_ListenerCallback(listener), TensorBoardLogger()],
            verbose=0,
        ),
    )
    with override_environment(TUNE_ENVIRONMENT):
        tuner.fit()


def report_metrics(metrics: dict[str, float], step: int) -> None:
    """Send `metrics` at `step` from inside a trial to the listener and to TensorBoard.

    Raises:
        SystemExit: If the scheduler stops the trial.
    """
    tune.report({**metrics, "step": step, "timesteps_total": step})


def _run_trial(config: TrialConfig, trial_function: TrialFunction, executor: TrialExecutor) -> None:
    torch.set_num_threads(executor.plan.cpus_per_worker)
    trial_function(config, executor)


def _get_trial_resources(plan: ResourcePlan) -> dict[str, float]:
    """Return the resources that a trial's actor reserves under `plan`."""
    if plan.worker_count == 1:
        return {"CPU": plan.cpus_per_worker, "GPU": int(plan.uses_gpu)}
    # The actor only waits for Ray Train. If it held a CPU, the workers might never be scheduled.
    return {"memory": 1}


def _format_directory_name(attempt_id: str, trial: Trial) -> str:
    """Return a directory name that shows the config of `trial`, as TensorBoard's run label."""
    label = ",".join(f"{key}={value}" for key, value in sorted(trial.config.items()))
    safe_label = "".join(
        character if character.isalnum() or character in "=,._-" else "_"
        for character in label.replace(" ", ",")
    )
    truncated_label = safe_label.encode()[:MAX_CONFIG_LABEL_BYTES].decode(errors="ignore")
    return f"{truncated_label},{attempt_id}-{trial.trial_id}"
