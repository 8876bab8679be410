"""One worker's part of a training job: the step loop, metrics, validation and checkpoints."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from vpeg_dist.data.stream import get_worker_slots
from vpeg_dist.storage.files import write_json
from vpeg_dist.training.checkpoints import (
    HISTORY_NAME,
    MetricsRecord,
    load_checkpoint,
    save_checkpoint,
)
from vpeg_dist.training.cuda_graphs import prefetch_to_device
from vpeg_dist.training.loaders import BatchLoader
from vpeg_dist.training.stop_signal import TrainingStopped, watch_stop_signal
from vpeg_dist.training.task import Task
from vpeg_dist.training.trainer import NonFiniteLossError, Schedule, Trainer
from vpeg_dist.utils.errors import VpegError

logger = logging.getLogger(__name__)

HISTORY_WRITE_INTERVAL_SECONDS = 0.5
VALIDATION_PREFIX = "val/"

MetricsCallback = Callable[[MetricsRecord], None]


@dataclass(kw_only=True)
class TrainingJob:
    """The picklable description of one training stage.

    Attributes:
        name: The name of the stage, such as "predictor".
        build_task: Returns the untrained task. Each worker calls it after seeding torch.
        loader: The source of training batches.
        schedule: The step count, batch size, seed and precision.
        validate: Returns a task's validation metrics. None disables validation.
        validation_count: The number of evenly spaced validations, the last at the final step.
        checkpoint_seconds: The interval between checkpoints.
    """

    name: str
    build_task: Callable[[], Task]
    loader: BatchLoader
    schedule: Schedule
    validate: Callable[[Task], dict[str, float]] | None
    validation_count: int
    checkpoint_seconds: float


def run_training(
    job: TrainingJob,
    directory: Path,
    device: torch.device,
    *,
    rank: int = 0,
    worker_count: int = 1,
    on_metrics: MetricsCallback = lambda record: None,
) -> None:
    """Train `job` to its final step, resuming from the checkpoint in `directory` if there is one.

    `on_metrics` receives the checkpoint's records first and then, on rank 0, each new record.
    """
    torch.manual_seed(job.schedule.seed)
    slots = get_worker_slots(job.schedule.batch_size, rank, worker_count)
    trainer = Trainer(task=job.build_task(), schedule=job.schedule, slots=slots, device=device)
    history: list[MetricsRecord] = []
    if checkpoint := load_checkpoint(directory):
        logger.debug("Resuming %s from %s.", job.name, checkpoint.path)
        trainer.restore_state(checkpoint.state)
        history = checkpoint.history
        # The validation settings may differ from those of the run that saved the checkpoint.
        if checkpoint.step == job.schedule.step_count and job.validate is not None:
            if worker_count > 1:  # All ranks must read the file before rank 0 replaces it.
                torch.distributed.barrier()
            if rank == 0:
                history[-1] = _set_validation_metrics(history[-1], job.validate(trainer.task))
                save_checkpoint(directory, checkpoint.state, history)
    for record in history:
        on_metrics(record)

    with ExitStack() as stack:
        writer = None
        if rank == 0:  # It holds the whole state, so it alone decides when to save and to stop.
            writer = _RankZeroWriter(
                job=job,
                trainer=trainer,
                directory=directory,
                history=history,
                stop_event=stack.enter_context(watch_stop_signal(directory)),
                on_metrics=on_metrics,
            )
        try:
            _run_steps(job=job, trainer=trainer, slots=slots, writer=writer)
        except NonFiniteLossError as error:
            if checkpoint := load_checkpoint(directory):
                raise VpegError(f"{error} The last good checkpoint is {checkpoint.path}.") from None
            raise VpegError(f"{error} No valid checkpoint exists.") from None
        if writer is not None:
            writer.write_history()


def _set_validation_metrics(record: MetricsRecord, metrics: dict[str, float]) -> MetricsRecord:
    """Return a copy of `record` whose validation entries are exactly `metrics`."""
    training_entries = {
        key: value for key, value in record.items() if not key.startswith(VALIDATION_PREFIX)
    }
    return training_entries | {VALIDATION_PREFIX + name: value for name, value in metrics.items()}


def _run_steps(
    *, job: TrainingJob, trainer: Trainer, slots: range, writer: _RankZeroWriter | None
) -> None:
    """Run the remaining steps of `job`. `writer` is None on every rank but 0."""
    step_count = job.schedule.step_count
    record_interval = min(100, max(1, step_count // 100))
    validation_steps = {
        -(-step_count * (index + 1) // job.validation_count)  # Ceiling division.
        for index in range(job.validation_count)
    }
    batches = job.loader.iterate_batches(
        schedule=job.schedule,
        slots=slots,
        start_step=trainer.step,
        pin_memory=trainer.device.type == "cuda",
    )
    interval_start_step = trainer.step
    interval_start_time = time.perf_counter()
    step_end_time = interval_start_time
    data_wait_seconds = 0.0
    for batch in prefetch_to_device(trainer.device, batches):
        data_wait_seconds += time.perf_counter() - step_end_time
        trainer.train_step(batch)
        is_validation_step = trainer.step in validation_steps
        if trainer.step % record_interval == 0 or is_validation_step:
            losses = {f"loss/{name}": value for name, value in trainer.collect_losses().items()}
            elapsed_seconds = time.perf_counter() - interval_start_time
            window_count = (trainer.step - interval_start_step) * job.schedule.batch_size
            record = {
                "step": trainer.step,
                **losses,
                "windows_per_s": window_count / elapsed_seconds,
                "data_wait": data_wait_seconds / elapsed_seconds,
            }
            if writer is not None:
                writer.append_record(record, is_validation_step)
            interval_start_step = trainer.step
            interval_start_time = time.perf_counter()
            data_wait_seconds = 0.0
        elif writer is not None:
            writer.save_checkpoint_if_due()
        step_end_time = time.perf_counter()


@dataclass(kw_only=True)
class _RankZeroWriter:
    """Validation, history and checkpoint output, which only rank 0 performs."""

    job: TrainingJob
    trainer: Trainer
    directory: Path
    history: list[MetricsRecord]
    stop_event: threading.Event
    on_metrics: MetricsCallback

    def __post_init__(self) -> None:
        self._checkpoint_time = time.monotonic()
        self._history_write_time = 0.0

    def append_record(self, record: MetricsRecord, is_validation_step: bool) -> None:
        """Add `record` to the history, with validation metrics if `is_validation_step`."""
        if is_validation_step and self.job.validate is not None:
            record = _set_validation_metrics(record, self.job.validate(self.trainer.task))
        self.history.append(record)
        self.save_checkpoint_if_due()
        if time.monotonic() - self._history_write_time > HISTORY_WRITE_INTERVAL_SECONDS:
            self.write_history()
        self.on_metrics(record)

    def write_history(self) -> None:
        """Write all records to the history file, which the driver polls."""
        write_json(self.directory / HISTORY_NAME, self.history)
        self._history_write_time = time.monotonic()

    def save_checkpoint_if_due(self) -> None:
        """Save on a stop request, at the final step, or after `job.checkpoint_seconds`.

        Raises:
            TrainingStopped: After saving, if a stop was requested.
        """
        is_stop_requested = self.stop_event.is_set()
        is_final_step = self.trainer.step == self.job.schedule.step_count
        is_overdue = time.monotonic() - self._checkpoint_time >= self.job.checkpoint_seconds
        if is_stop_requested or is_final_step or is_overdue:
            self.trainer.check_finite()
            save_checkpoint(self.directory, self.trainer.export_state(), self.history)
            self._checkpoint_time = time.monotonic()
        if is_stop_requested:
            self.write_history()
            raise TrainingStopped(f"Training stopped on request at step {self.trainer.step}.")
