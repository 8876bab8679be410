"""Stage costs by dataset size, and an index of ten million keys. This takes minutes and 16 GB.

With VPEG_POSES=DIR, an output of `vpeg prepare penn_action`, the index is built from those poses.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.retrieval import (
    PAPER_EXAMPLE_SETTINGS,
    QUERY_COUNT,
    benchmark_approximate_search,
    build_catalog,
)
from benchmarks.synthetic import write_pose_dataset
from benchmarks.timing import BenchmarkRow, Workload, measure_seconds, measure_single_call
from vpeg_dist.config.retrieval import ExampleSettings
from vpeg_dist.data.clip import Clip
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.distributed.plan import plan_resources
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.families.video.guided_pipeline import GuidedPipeline
from vpeg_dist.retrieval.catalog import Queries
from vpeg_dist.retrieval.geometry import compute_coordinate_frame
from vpeg_dist.workflows.train import open_dataset, plan_training

FRAME_COUNT = 105
POLL_INTERVAL_SECONDS = 0.5


class StageCost(NamedTuple):
    seconds: float
    peak_worker_bytes: int  # 0 for a stage without training workers.


def poll_memory(title: str, peak_bytes: dict[int, int], stop_event: threading.Event) -> None:
    """Update `peak_bytes` for the descendants with `title` until `stop_event` is set."""
    while not stop_event.wait(POLL_INTERVAL_SECONDS):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(child.cmdline()):
                    resident_bytes = child.memory_info().rss
                    peak_bytes[child.pid] = max(peak_bytes.get(child.pid, 0), resident_bytes)


@contextmanager
def monitor_peak_memory(title: str) -> Iterator[dict[int, int]]:
    """Yield a live map from PID to peak resident bytes, for the descendants with `title`."""
    peak_bytes: dict[int, int] = {}
    stop_event = threading.Event()
    threading.Thread(target=poll_memory, args=(title, peak_bytes, stop_event), daemon=True).start()
    try:
        yield peak_bytes
    finally:
        stop_event.set()


def measure_stage(run_stage: Workload) -> StageCost:
    with monitor_peak_memory("ray::RayTrainWorker") as peak_bytes:
        seconds = measure_single_call(run_stage)
        return StageCost(seconds, max(peak_bytes.values(), default=0))


def build_training_index(pipeline: GuidedPipeline) -> None:
    bank = pipeline.executor.open_bank(pipeline.build_catalog(pipeline.clips.training))
    bank.measure_recall()  # Indexes every group.


def measure_stage_costs(clip_count: int, workspace: Path) -> dict[str, StageCost]:
    """Return the cost of each stage of the default recipe on `clip_count` training clips."""
    settings = parse_train_arguments(
        [
            f"moving_mnist.train_clips={clip_count}",
            "moving_mnist.test_clips=2",
            "validation.share=0",
            "features.steps=1000",
            "steps=150",
        ]
    )
    costs = {"generating": measure_stage(partial(open_dataset, settings))}
    dataset = open_dataset(settings)
    with RayExecutor(partial(plan_training, settings, dataset)) as executor:
        executor.start_ray()
        pipeline = create_pipeline(settings, dataset, executor=executor, workspace=workspace)
        assert isinstance(pipeline, GuidedPipeline)
        costs["the disentangler"] = measure_stage(lambda: pipeline.codec)
        costs["encoding"] = measure_stage(lambda: pipeline.features)
        costs["indexing"] = measure_stage(partial(build_training_index, pipeline))
        costs["the predictor"] = measure_stage(pipeline.train_model)
    return costs


def benchmark_stages(directory: Path) -> Iterator[BenchmarkRow]:
    small_costs = measure_stage_costs(600, directory / "600")
    large_costs = measure_stage_costs(6000, directory / "6000")
    for stage_name, large_cost in large_costs.items():
        small_cost = small_costs[stage_name]
        memory_note = (
            f"worker {small_cost.peak_worker_bytes / 1e6:,.0f} MB, "
            f"then {large_cost.peak_worker_bytes / 1e6:,.0f}"
        )
        yield BenchmarkRow(
            name=f"{stage_name}, 600 clips",
            seconds=small_cost.seconds,
            reference_name="6,000 clips",
            reference_seconds=large_cost.seconds,
            note=memory_note if large_cost.peak_worker_bytes else "",
        )


def generate_noisy_clips(dataset: Dataset, clip_count: int) -> Iterator[Clip]:
    """Yield `clip_count` noisy copies of the complete poses of `dataset`, looped back and forth.

    Three midpoints are appended to the 13 joints, which makes 16.
    """
    rng = np.random.default_rng(0)
    tracks = [clip.arrays["keypoints"] for clip in dataset]
    tracks = [track[~np.isnan(track).any(axis=(1, 2))] for track in tracks]
    tracks = [track for track in tracks if len(track) > 20]
    for index in range(clip_count):
        track = tracks[index % len(tracks)]
        track = np.resize(np.concatenate([track, track[::-1]]), (FRAME_COUNT, 13, 2))
        midpoints = (track[:, [1, 7, 0]] + track[:, [2, 8, 7]]) / 2
        track = np.concatenate([track, midpoints], axis=1)
        yield Clip(
            name=str(index),
            label="pose",
            split="train",
            source=str(index),
            keypoints=track + 0.3 * rng.standard_normal(track.shape, np.float32),
        )


def benchmark_sharded_index(dataset: Dataset) -> BenchmarkRow:
    """Build an approximate index of `dataset` in four shard actors, and time a search."""
    catalog = build_catalog(dataset, ExampleSettings(k=20, key="differences", recall=0.95))
    records = dataset.records[:QUERY_COUNT]
    past = np.stack([dataset.read_clip(record).arrays["keypoints"][9:14] for record in records])
    queries = Queries(
        past=compute_coordinate_frame(past, catalog.motion).to_canonical(past),
        group=np.zeros(QUERY_COUNT, int),
        source=catalog.get_source_ids([record.source for record in records]),
    )
    planner = partial(
        plan_resources,
        worker_count=1,
        batch_size=1,
        bank_bytes=catalog.estimate_bytes(16),
        shard_count=4,
    )
    with RayExecutor(planner) as executor, monitor_peak_memory("ray::ShardActor") as peak_bytes:
        bank = executor.open_bank(catalog)
        build_seconds = measure_single_call(bank.measure_recall)  # Indexes every group.
        recall = bank.measure_recall()
        [search_seconds] = measure_seconds(partial(bank.search_examples, queries, 20))
    entry_count = len(catalog.windows)
    bytes_per_entry = sum(peak_bytes.values()) / entry_count
    return BenchmarkRow(
        name=f"{QUERY_COUNT} queries, {entry_count:,} x 128 in four shards",
        seconds=search_seconds,
        reference_name="building the index",
        reference_seconds=build_seconds,
        note=f"recall {recall:.3f}, at most {bytes_per_entry:,.0f} bytes per entry",
    )


def run_suite(directory: Path) -> Iterator[BenchmarkRow]:
    yield from benchmark_stages(directory)

    if pose_directory := os.environ.get("VPEG_POSES"):
        pose_dataset = Dataset(pose_directory)
    else:
        pose_dataset = write_pose_dataset(directory / "poses", 500, unknown_fraction=0)
    dataset = write_dataset(directory / "million", generate_noisy_clips(pose_dataset, 10_000))
    yield benchmark_approximate_search(build_catalog(dataset, PAPER_EXAMPLE_SETTINGS))

    dataset = write_dataset(directory / "ten_million", generate_noisy_clips(pose_dataset, 100_000))
    yield benchmark_sharded_index(dataset)
