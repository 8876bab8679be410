"""Training with streaming, retrieval, Ray Train and MLflow, compared with the bare trainer."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.synthetic import write_frame_dataset, write_pose_dataset
from benchmarks.timing import BenchmarkRow, measure_seconds
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.distributed.session import open_ray_session
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.families.video.guided_pipeline import GuidedPipeline
from vpeg_dist.tracking.runs import TrackedRun, Tracker
from vpeg_dist.training.checkpoints import MetricsRecord
from vpeg_dist.training.devices import get_default_device
from vpeg_dist.training.task import Batch
from vpeg_dist.training.trainer import Trainer
from vpeg_dist.training.worker import MetricsCallback, TrainingJob
from vpeg_dist.workflows.outputs import log_stage_metrics
from vpeg_dist.workflows.train import plan_training

BARE_STEP_COUNT = 10


class StepTimings(NamedTuple):
    bare_step_seconds: float
    step_seconds: float
    data_wait_fraction: float


def train_on_batches(trainer: Trainer, batches: list[Batch]) -> None:
    for batch in batches:
        trainer.train_step(batch)
    trainer.collect_losses()


class TimingExecutor(RayExecutor):
    """Before and after each job, time its steps in this process on preloaded batches."""

    bare_step_seconds: float

    def run_job(self, job: TrainingJob, directory: Path, on_metrics: MetricsCallback) -> None:
        slots = range(job.schedule.batch_size)
        device = get_default_device()
        host_batches = job.loader.iterate_batches(
            replace(job.schedule, step_count=BARE_STEP_COUNT), slots, start_step=0, pin_memory=False
        )
        batches = [
            {name: tensor.to(device) for name, tensor in batch.items()} for batch in host_batches
        ]
        trainer = Trainer(job.build_task(), job.schedule, slots=slots, device=device)
        run_bare_steps = partial(train_on_batches, trainer, batches)

        original_thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        [seconds_before] = measure_seconds(run_bare_steps)
        super().run_job(job, directory, on_metrics)
        [seconds_after] = measure_seconds(run_bare_steps)
        self.bare_step_seconds = (seconds_before + seconds_after) / 2 / len(batches)
        torch.set_num_threads(original_thread_count)


@dataclass
class MetricsRecorder:
    """Keep each metrics record, and log it to `run` as `vpeg train` does."""

    run: TrackedRun
    records: list[MetricsRecord] = field(default_factory=list)

    def record_metrics(self, stage_name: str, record: MetricsRecord) -> None:
        self.records.append(record)
        log_stage_metrics(self.run, stage_name, record)


def measure_training(
    arguments: list[str], dataset: Dataset, *, workspace: Path, worker_count: int
) -> StepTimings:
    """Time the first training stage that `arguments` describe, on `worker_count` 1-CPU workers."""
    settings = parse_train_arguments(
        [*arguments, f"data={dataset.directory}", f"workers={worker_count}", "validation.share=0"]
    )
    with (
        TimingExecutor(partial(plan_training, settings, dataset)) as executor,
        Tracker().open_run(workspace.name, "bench").track_status() as run,
    ):
        executor.plan = replace(executor.plan, cpus_per_worker=1)
        recorder = MetricsRecorder(run)
        pipeline = create_pipeline(
            settings,
            dataset,
            executor=executor,
            workspace=workspace,
            on_metrics=recorder.record_metrics,
        )
        assert isinstance(pipeline, GuidedPipeline)
        if settings.features.kind == "learnt":
            _ = pipeline.codec  # Trains the disentangler.
            batch_size = settings.features.batch
        else:
            pipeline.train_model()
            batch_size = settings.batch
    steady_records = recorder.records[len(recorder.records) // 4 :]
    step_seconds = np.array([batch_size / record["windows_per_s"] for record in steady_records])
    wait_fractions = [record["data_wait"] for record in steady_records]
    return StepTimings(
        bare_step_seconds=executor.bare_step_seconds,
        step_seconds=step_seconds.mean(),
        data_wait_fraction=np.average(wait_fractions, weights=step_seconds),
    )


def benchmark_training(name: str, arguments: list[str], dataset: Dataset) -> Iterator[BenchmarkRow]:
    """Time the stage that `arguments` describe on one worker, and then on two."""
    measure_stage = partial(measure_training, arguments, dataset)
    one_worker = measure_stage(workspace=Path(f"{dataset.directory}-one-worker"), worker_count=1)
    yield BenchmarkRow(
        name=f"step on Ray Train: {name}",
        seconds=one_worker.step_seconds,
        reference_name="bare loop",
        reference_seconds=one_worker.bare_step_seconds,
        note=f"data wait {one_worker.data_wait_fraction:.1%}",
    )
    two_workers = measure_stage(workspace=Path(f"{dataset.directory}-two-workers"), worker_count=2)
    yield BenchmarkRow(
        name=f"step on two workers: {name}",
        seconds=two_workers.step_seconds,
        reference_name="one worker",
        reference_seconds=one_worker.step_seconds,
        note=f"data wait {two_workers.data_wait_fraction:.1%}",
    )


def run_suite(directory: Path) -> Iterator[BenchmarkRow]:
    pose_dataset = write_pose_dataset(directory / "poses", 300)
    frame_dataset = write_frame_dataset(
        directory / "frames", clip_count=60, frame_count=40, test_clip_count=1
    )
    with open_ray_session():
        yield from benchmark_training(
            "predictor, batch 12", ["penn_keypoints", "steps=500"], pose_dataset
        )
        yield from benchmark_training(
            "disentangler, batch 64",
            ["videos", "features.steps=48", "features.batch=64"],
            frame_dataset,
        )
