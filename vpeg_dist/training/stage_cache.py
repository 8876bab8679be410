"""Running a training stage once: it resumes if it was interrupted, and is reused if finished."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors.torch import load, save_file
from torch import Tensor

from vpeg_dist.storage.files import (
    is_published,
    make_directory,
    read_json,
    remove_directory,
    write_json,
)
from vpeg_dist.storage.versions import TRAINER_VERSION
from vpeg_dist.storage.workspace import build_directory_once, create_lock, get_stage_directory
from vpeg_dist.training.checkpoints import (
    HISTORY_NAME,
    MetricsRecord,
    list_checkpoints,
    load_checkpoint,
    read_history,
)
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.training.stage_inputs import StageInputs, describe_differences, summarize_inputs
from vpeg_dist.training.trainer import Schedule, select_prefixed
from vpeg_dist.training.worker import MetricsCallback, TrainingJob
from vpeg_dist.utils.console import track_progress

WEIGHTS_NAME = "weights.safetensors"
INPUTS_NAME = "inputs.json"
MAX_LISTED_DIFFERENCES = 5
WINDOW_LIMIT_INPUT = "validation_window_limit"  # An input that release 0.1.0 does not hash.

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainingStage:
    """What names a stage, and how to build its job, which a finished stage never needs."""

    name: str
    schedule: Schedule
    inputs: StageInputs  # Everything besides the schedule that determines the output.
    build_job: Callable[[], TrainingJob]


@dataclass
class _ProgressReporter:
    """Show each metrics record on a progress bar, and pass it on to `on_metrics`."""

    update_progress: Callable[[int, str], None]
    on_metrics: MetricsCallback

    def __call__(self, record: MetricsRecord) -> None:
        loss = next(value for name, value in record.items() if name.startswith("loss/"))
        note = f"loss {loss:.4g}  {record['windows_per_s']:,.0f} windows/s"
        self.update_progress(int(record["step"]), note)
        self.on_metrics(record)


def train_stage(
    stage: TrainingStage,
    *,
    executor: LocalExecutor,
    workspace: Path,
    initial_worker_count: int | None = None,
    on_metrics: MetricsCallback = lambda record: None,
) -> Path:
    """Train `stage` unless it has finished, and return the directory of its weights and history.

    Args:
        initial_worker_count: Names the output, since it affects rounding. The default is the
            executor's. A checkpoint resumes on any number of workers.
        on_metrics: Receives every record of the history, whether it is new or stored.
    """
    inputs = StageInputs(
        stage.inputs, schedule=stage.schedule.to_stored(), trainer_version=TRAINER_VERSION.key
    )
    worker_count = initial_worker_count or executor.worker_count
    output_directory = get_stage_directory(
        workspace, stage.name, inputs.to_hashed_values(), worker_count
    )
    checkpoint_directory = _find_checkpoint_directory(workspace, stage.name, inputs)
    with create_lock(checkpoint_directory):
        if is_published(output_directory):
            logger.debug("Reusing the %s in %s.", stage.name, output_directory)
            for record in read_history(output_directory):
                on_metrics(record)
            return output_directory
        summary = summarize_inputs(inputs)
        _log_starting_point(stage.name, checkpoint_directory, summary)
        make_directory(checkpoint_directory)
        write_json(checkpoint_directory / INPUTS_NAME, summary)
        with track_progress(f"Training the {stage.name}", stage.schedule.step_count) as update:
            reporter = _ProgressReporter(update, on_metrics)
            executor.run_job(stage.build_job(), checkpoint_directory, reporter)
        build_directory_once(output_directory, partial(_export_weights, checkpoint_directory))
        remove_directory(checkpoint_directory)
    return output_directory


def load_stage_weights(stage_directory: Path, network_name: str) -> dict[str, Tensor]:
    """Return the weights of the task's attribute `network_name`, under their stored keys."""
    return select_prefixed(load((stage_directory / WEIGHTS_NAME).read_bytes()), f"{network_name}.")


def _find_checkpoint_directory(workspace: Path, stage_name: str, inputs: StageInputs) -> Path:
    """Return the directory named by the `inputs` that affect the weights.

    Release 0.1.0 hashed the validation inputs too, so a directory with that name is used if it
    holds a checkpoint.
    """
    name = f"{stage_name}-checkpoint"
    released_inputs = StageInputs(inputs)
    released_inputs.pop(WINDOW_LIMIT_INPUT, None)
    released_directory = get_stage_directory(workspace, name, released_inputs.to_hashed_values())
    if list_checkpoints(released_directory):
        return released_directory
    return get_stage_directory(workspace, name, inputs.to_hashed_values(include_validation=False))


def _log_starting_point(stage_name: str, directory: Path, summary: dict[str, str]) -> None:
    """Log that `directory` is resumed, or why the most similar other checkpoint is not."""
    if list_checkpoints(directory):
        logger.info("Resuming the %s from the checkpoints in %s.", stage_name, directory)
        return
    candidates = []
    for other in directory.parent.glob(f"{stage_name}-checkpoint-*"):
        if not list_checkpoints(other):
            continue
        if stored := read_json(other / INPUTS_NAME):
            differences = describe_differences(stored, summary)
            reason = "; ".join(differences[:MAX_LISTED_DIFFERENCES])
            candidates.append((len(differences), str(other), reason))
        else:
            reason = "release 0.1.0 wrote it with other settings or data, and did not list them"
            candidates.append((len(summary), str(other), reason))
    if candidates:
        _, path, reason = min(candidates)
        logger.info(
            "The %s starts at step 0. The checkpoint in %s cannot be resumed: %s.",
            stage_name,
            path,
            reason,
        )


def _export_weights(checkpoint_directory: Path, output_directory: Path) -> None:
    """Copy the weights and the history out of the last step's checkpoint."""
    checkpoint = load_checkpoint(checkpoint_directory)
    assert checkpoint is not None and checkpoint.history[-1]["step"] == checkpoint.step
    save_file(select_prefixed(checkpoint.state, "task/"), output_directory / WEIGHTS_NAME)
    write_json(output_directory / HISTORY_NAME, checkpoint.history)
