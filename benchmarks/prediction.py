"""`VideoModel.predict` with 20 samples: a batch of clips, compared with one clip per call."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.synthetic import write_pose_dataset
from benchmarks.timing import BenchmarkRow, measure_seconds
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.families.video.inference.model import VideoModel
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.workflows.train import open_dataset

CLIP_COUNT = 32
CONTEXT_LENGTH = 5


def predict_in_batches(model: VideoModel, clips: np.ndarray, batch_size: int) -> None:
    for start in range(0, len(clips), batch_size):
        batch = clips[start : start + batch_size]
        model.predict(**{model.input_name: batch})  # type: ignore[arg-type]


def benchmark_batching(name: str, arguments: list[str], workspace: Path) -> BenchmarkRow:
    """Briefly train the model that `arguments` describe, and time its predictions."""
    settings = parse_train_arguments([*arguments, "steps=20", "validation.share=0"])
    dataset = open_dataset(settings)
    pipeline = create_pipeline(settings, dataset, executor=LocalExecutor(), workspace=workspace)
    model = pipeline.train_model()
    assert isinstance(model, VideoModel)
    clips = np.stack(
        [
            dataset.read_clip(record).arrays[model.input_name][:CONTEXT_LENGTH]
            for record in dataset.records[:CLIP_COUNT]
        ]
    )
    batched_seconds, unbatched_seconds = measure_seconds(
        partial(predict_in_batches, model, clips, batch_size=CLIP_COUNT),
        partial(predict_in_batches, model, clips, batch_size=1),
        repeat_count=3,
    )
    return BenchmarkRow(
        name=f"{CLIP_COUNT} clips of {name} in a batch",
        seconds=batched_seconds,
        reference_name="one at a time",
        reference_seconds=unbatched_seconds,
    )


def run_suite(directory: Path) -> Iterator[BenchmarkRow]:
    dataset = write_pose_dataset(directory / "data", 100)
    yield benchmark_batching("poses", ["penn_keypoints", f"data={dataset.directory}"], directory)
    digit_arguments = [
        "moving_mnist.train_clips=500",
        "moving_mnist.test_clips=2",
        "features.steps=100",
    ]
    yield benchmark_batching("digits", digit_arguments, directory)
