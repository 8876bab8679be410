"""The overhead of Tune and MLflow on a one-worker trial that trains for a single step."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import vpeg_dist
from benchmarks.synthetic import write_pose_dataset
from benchmarks.timing import BenchmarkRow, measure_single_call
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.tracking.runs import Tracker
from vpeg_dist.training.executor import LocalExecutor

RECIPE_NAME = "penn_keypoints"
TRIAL_COUNT = 12


def measure_trial_seconds(overrides: list[str], directory: Path) -> float:
    """Search over seeds with `overrides`, and return the median interval between trial starts.

    Unlike a trial's duration, that interval includes the time between trials.
    """
    study_path = directory / "study.yaml"
    study = {"recipe": RECIPE_NAME, "space": {"seed": list(range(TRIAL_COUNT))}}
    study_path.write_text(json.dumps(study))
    vpeg_dist.search(str(study_path), *overrides, "concurrency=1")
    tracker = Tracker()
    runs = tracker.client.search_runs([tracker.experiment_id], "run_name LIKE 'seed=%'")
    start_times_ms = sorted(run.info.start_time for run in runs)
    return float(np.median(np.diff(start_times_ms))) / 1000


def train_in_process(overrides: list[str], dataset: Dataset, workspace: Path) -> None:
    settings = parse_train_arguments([RECIPE_NAME, *overrides])
    create_pipeline(settings, dataset, executor=LocalExecutor(), workspace=workspace).train_model()


def run_suite(directory: Path) -> Iterator[BenchmarkRow]:
    dataset = write_pose_dataset(directory / "data", 20)
    overrides = [f"data={dataset.directory}", "steps=1", "validation.times=1"]
    trial_seconds = measure_trial_seconds(overrides, directory)
    train_directly = partial(train_in_process, dataset=dataset, workspace=directory)
    direct_durations = [
        measure_single_call(partial(train_directly, [*overrides, f"seed={seed}"]))
        for seed in range(TRIAL_COUNT)
    ]
    yield BenchmarkRow(
        name="a trial on Tune",
        seconds=trial_seconds,
        reference_name="a direct call",
        reference_seconds=float(np.median(direct_durations)),
    )
