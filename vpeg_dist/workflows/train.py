"""`vpeg train`: open the data, plan, run the family's stages, and register and score the model."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vpeg_dist.config.schema import UNHASHED_SETTING_KEYS, TrainSettings
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.distributed.plan import NodeResources, ResourcePlan, plan_resources
from vpeg_dist.evaluation.report import Result, write_report
from vpeg_dist.families.base import EvaluationContext
from vpeg_dist.families.model import TrainedModel
from vpeg_dist.families.pipeline import TrainingPipeline, create_pipeline
from vpeg_dist.families.registry import get_family
from vpeg_dist.storage.files import is_published, read_json, write_json
from vpeg_dist.storage.hashing import compute_digest, compute_file_digest
from vpeg_dist.storage.output_directory import IMAGE_DIRECTORY_NAME, RESULT_NAME
from vpeg_dist.storage.versions import IMPORT_VERSION
from vpeg_dist.storage.workspace import (
    build_directory_once,
    create_lock,
    get_stage_directory,
    get_workspace,
)
from vpeg_dist.tracking.pyfunc import save_mlflow_model
from vpeg_dist.tracking.registry import (
    MODEL_NAME,
    RegistrationResult,
    add_model_scores,
    submit_registration,
)
from vpeg_dist.tracking.runs import TrackedRun, Tracker
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.utils.errors import VpegError
from vpeg_dist.workflows.outputs import (
    copy_outputs,
    log_result,
    log_stage_metrics,
    record_run_log,
    stage_outputs,
)
from vpeg_dist.workflows.preflight import validate_paths, verify_shards
from vpeg_dist.workflows.scoring import score_model

logger = logging.getLogger(__name__)


def train_model(settings: TrainSettings, parent_run_id: str | None = None) -> Result:
    """Run or finish every stage, register the model, and return the contents of result.json."""
    validate_paths(settings)
    dataset = open_dataset(settings)
    workspace = get_workspace()
    with RayExecutor(
        partial(plan_training, settings, dataset),
        replacement_timeout_seconds=settings.patience_seconds,
    ) as executor:
        executor.verify_shared_paths(workspace, dataset.directory)
        verify_shards(executor, dataset, workspace)
        tracker = Tracker()
        command_key = tracker.select_key(
            lambda tracking_uri: compute_command_key(
                _rebase_data_path(settings, tracker.previous_workspaces.get(tracking_uri)),
                data_fingerprint=dataset.fingerprint,
                tracking_uri=tracking_uri,
                parent_run_id=parent_run_id,
            ),
            is_used=lambda key: _get_command_state_path(workspace, key).exists(),
        )
        with _lock_command(workspace, command_key, executor.worker_count) as command:
            run_key = compute_digest(command_key, command.initial_worker_count)
            run_directory = workspace / "runs" / f"{settings.name}-{run_key}"
            run = tracker.open_run(run_key, settings.name, parent_run_id)
            with run.track_status(), record_run_log(run, run_directory):
                pipeline = create_pipeline(
                    settings,
                    dataset,
                    executor=executor,
                    workspace=workspace,
                    on_metrics=partial(log_stage_metrics, run),
                    initial_worker_count=command.initial_worker_count,
                    holds_out_whole_share=command.holds_out_whole_share,
                )
                if _is_scored(pipeline, run_directory) and _is_logged(run, run_directory):
                    scores = read_json(run_directory / RESULT_NAME)["metrics"]
                    registration = _submit_model(pipeline, run, run_directory, scores)
                else:
                    logger.info("Plan: %s.", executor.plan)
                    registration = _train_and_log(pipeline, run, run_directory)
                result = _record_registration(
                    settings.name, run.wait_for_result(registration), run, run_directory
                )
    copy_outputs(run_directory, settings.out)
    return result


def open_dataset(settings: TrainSettings) -> Dataset:
    """Open `settings.data`, or if that is unset generate Moving MNIST as a cached stage."""
    if settings.data is not None:
        return Dataset(settings.data)
    from vpeg_dist.data.importing import import_dataset

    source = settings.moving_mnist.source
    digit_files = sorted(Path(source).rglob("*-images*")) if source else []
    file_metadata = [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in digit_files
    ]
    inputs = (asdict(settings.moving_mnist), file_metadata, IMPORT_VERSION.key)
    directory = get_stage_directory(get_workspace(), "moving_mnist", *inputs)
    generate_clips = partial(import_dataset, "moving_mnist", settings.moving_mnist)
    return Dataset(build_directory_once(directory, generate_clips))


def plan_training(
    settings: TrainSettings, dataset: Dataset, nodes: list[NodeResources], run_count: int = 1
) -> ResourcePlan:
    """Validate `settings` against `dataset`, and fit up to `run_count` such runs on `nodes`."""
    pipeline = create_pipeline(
        settings, dataset, executor=LocalExecutor(), workspace=get_workspace()
    )
    _ = pipeline.clips  # Selecting the clips raises if the data does not suit the settings.
    return plan_resources(
        nodes,
        worker_count=settings.workers,
        batch_size=pipeline.min_batch_size,
        bank_bytes=pipeline.estimate_bank_bytes(),
        shard_count=settings.examples.shards,
        run_count=run_count,
    )


def compute_command_key(
    settings: TrainSettings, *, data_fingerprint: str, tracking_uri: str, parent_run_id: str | None
) -> str:
    """Hash everything that identifies a run, apart from its worker count. A stored format."""
    hashed_settings = asdict(settings) | dict.fromkeys(UNHASHED_SETTING_KEYS)
    paths = [Path(name) for name in (settings.features.vgg_file, settings.metrics.i3d_file) if name]
    file_digests = [compute_file_digest(path) for path in paths if path.is_file()]
    version = get_family(settings).get_run_version(settings)
    return compute_digest(
        hashed_settings, file_digests, data_fingerprint, version, tracking_uri, parent_run_id
    )


def _rebase_data_path(settings: TrainSettings, previous_workspace: Path | None) -> TrainSettings:
    """Return `settings` with the `data` path that a dataset in the workspace had before a move."""
    workspace = get_workspace()
    if not previous_workspace or not settings.data:
        return settings
    if not Path(settings.data).is_relative_to(workspace):
        return settings
    relative_path = Path(settings.data).relative_to(workspace)
    return replace(settings, data=str(previous_workspace / relative_path))


def _get_command_state_path(workspace: Path, command_key: str) -> Path:
    return workspace / "runs" / f".{command_key}.json"


class _CommandState(NamedTuple):
    """The pipeline arguments that a run keeps when it resumes."""

    initial_worker_count: int
    holds_out_whole_share: bool


@contextmanager
def _lock_command(workspace: Path, command_key: str, worker_count: int) -> Iterator[_CommandState]:
    """Lock the runs of `command_key`, and yield the state of this one.

    An unfinished run keeps its initial count when it resumes on another number of workers. The
    stored key `teams` maps each actual count to the initial count of the run that it finished.
    """
    path = _get_command_state_path(workspace, command_key)
    with create_lock(path):
        state = read_json(path, {"teams": {}, "unfinished": None, "whole_share": False})
        initial_worker_count = state["teams"].setdefault(
            str(worker_count), state["unfinished"] or worker_count
        )
        write_json(path, state | {"unfinished": initial_worker_count})
        # Release 0.1.0 does not write `whole_share`.
        yield _CommandState(initial_worker_count, state.get("whole_share", True))
        write_json(path, state | {"unfinished": None})


def _is_scored(pipeline: TrainingPipeline, run_directory: Path) -> bool:
    """Return whether `run_directory` has a result of the current evaluation version."""
    result = read_json(run_directory / RESULT_NAME, {})
    revision = pipeline.family.evaluation_version.revision
    return bool(result) and result.get("evaluation_revision", 0) == revision


def _is_logged(run: TrackedRun, run_directory: Path) -> bool:
    """Return whether result.json names `run`, which it does once MLflow has all the outputs."""
    result = read_json(run_directory / RESULT_NAME, {})
    # Reading `run.id` waits for the tracking server, which must not delay a run that is to train.
    return "run_id" in result and result["run_id"] == run.id


def _train_and_log(
    pipeline: TrainingPipeline, run: TrackedRun, run_directory: Path
) -> Future[RegistrationResult]:
    """Train, save, register and score the model, and send `run_directory` to MLflow.

    Registration precedes scoring, so that not even a killed process loses the model.
    """
    settings = pipeline.settings
    run.log_settings(settings, data_fingerprint=pipeline.dataset.fingerprint)
    model = pipeline.train_model()
    if not (run_directory / RESULT_NAME).exists() and not is_published(run_directory / MODEL_NAME):
        with stage_outputs(run_directory) as staging_directory:
            save_mlflow_model(model, staging_directory / MODEL_NAME)
    registration = _submit_model(pipeline, run, run_directory, model.card.scores)
    if not _is_scored(pipeline, run_directory):
        try:
            _score_and_report(pipeline, model, run_directory)
        except Exception as error:
            version = run.wait_for_result(registration).version
            note = (
                f"The trained model is saved in {run_directory} and registered as "
                f"models:/{settings.name}/{version}. Repeat the command to score it."
            )
            if isinstance(error, VpegError | OSError):
                raise VpegError(f"Scoring failed: {error}\n{note}") from error
            error.add_note(note)
            raise
    result = read_json(run_directory / RESULT_NAME)
    log_result(run, result, settings.steps)
    add_model_scores(run, run_directory / MODEL_NAME, result["metrics"])
    run.log_directory(run_directory, excluded_names=(MODEL_NAME,))
    return registration


def _score_and_report(pipeline: TrainingPipeline, model: TrainedModel, run_directory: Path) -> None:
    """Score `model` on the test clips, and write the result, the report and the images."""
    settings = pipeline.settings
    with stage_outputs(run_directory) as staging_directory:
        context = EvaluationContext(
            executor=pipeline.executor,
            workspace=pipeline.workspace,
            dataset=pipeline.dataset,
            test_records=pipeline.clips.test,
            settings=settings,
            protocol_name=pipeline.family.get_objective(settings).protocol,
            image_directory=staging_directory / IMAGE_DIRECTORY_NAME,
            initial_worker_count=pipeline.initial_worker_count,
        )
        result = score_model(model, context)
        result["metrics"] = model.card.scores | result["metrics"]
        write_report(staging_directory, result)


def _submit_model(
    pipeline: TrainingPipeline, run: TrackedRun, run_directory: Path, scores: dict[str, float]
) -> Future[RegistrationResult]:
    """Queue the registration of the model in `run_directory`, ranked by its validation score."""
    objective = pipeline.family.get_objective(pipeline.settings)
    return submit_registration(
        run,
        model_directory=run_directory / MODEL_NAME,
        name=pipeline.settings.name,
        objective=objective,
        validation_basis=pipeline.validation_basis,
        score=scores.get(f"val/{objective.metric}"),
    )


def _record_registration(
    name: str, registration: RegistrationResult, run: TrackedRun, run_directory: Path
) -> Result:
    """Add the model's version and the alias's to result.json, and return its contents."""
    result: Result = read_json(run_directory / RESULT_NAME)
    result |= {
        "model_uri": f"models:/{name}/{registration.version}",
        "champion": {"version": registration.champion, "reason": registration.reason},
        "run_id": run.id,
        "folder": str(run_directory),
    }
    logger.debug("Registered %s. @champion: %s", result["model_uri"], result["champion"])
    run.wait_for_result(run.log_text(json.dumps(result, indent=1), RESULT_NAME))
    write_json(run_directory / RESULT_NAME, result)
    return result
