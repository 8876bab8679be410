"""Command-line latency, compared with interpreter start-up, library imports and the Python API."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import vpeg_dist
from benchmarks.synthetic import write_pose_dataset
from benchmarks.timing import BenchmarkRow, measure_seconds, measure_single_call

MODEL_ARGUMENT = "model=models:/bench@champion"


def run_python(*arguments: str, expected_exit_code: int = 0) -> None:
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == expected_exit_code, process.stderr


run_vpeg = partial(run_python, "-m", "vpeg_dist")


def benchmark_startup() -> Iterator[BenchmarkRow]:
    help_seconds, error_seconds, python_seconds = measure_seconds(
        partial(run_vpeg, "--help"),
        partial(run_vpeg, "train", "stpes=1", expected_exit_code=2),
        partial(run_python, "-c", "pass"),
    )
    for name, seconds in {"`vpeg --help`": help_seconds, "a mistyped key": error_seconds}.items():
        yield BenchmarkRow(
            name=name,
            seconds=seconds,
            reference_name="starting Python",
            reference_seconds=python_seconds,
        )


def benchmark_python_api(command_name: str, arguments: tuple[str, ...]) -> BenchmarkRow:
    """Compare `vpeg_dist.<command_name>(*arguments)` with the same command in a subprocess."""
    api_seconds, command_seconds = measure_seconds(
        partial(getattr(vpeg_dist, command_name), *arguments),
        partial(run_vpeg, command_name, *arguments),
        repeat_count=1,
    )
    return BenchmarkRow(
        name=f"`vpeg_dist.{command_name}`",
        seconds=api_seconds,
        reference_name="the command",
        reference_seconds=command_seconds,
    )


def run_suite(directory: Path) -> Iterator[BenchmarkRow]:
    yield from benchmark_startup()

    dataset = write_pose_dataset(directory / "data", 100)
    data_argument = f"data={dataset.directory}"
    train_arguments = ("penn_keypoints", data_argument, "steps=100", "name=bench")
    run_train = partial(run_vpeg, "train", *train_arguments)
    first_run_seconds = measure_single_call(run_train)
    repeat_seconds, import_seconds = measure_seconds(
        run_train, partial(run_python, "-c", "import torch, mlflow"), repeat_count=3
    )
    references = {"its first run": first_run_seconds, "importing torch and MLflow": import_seconds}
    for reference_name, reference_seconds in references.items():
        yield BenchmarkRow(
            name="`vpeg train`, repeated",
            seconds=repeat_seconds,
            reference_name=reference_name,
            reference_seconds=reference_seconds,
        )

    yield benchmark_python_api("train", train_arguments)
    yield benchmark_python_api("evaluate", (MODEL_ARGUMENT, data_argument))

    input_path = directory / "clip.npy"
    np.save(input_path, next(iter(dataset)).arrays["keypoints"])
    predict_arguments = (MODEL_ARGUMENT, f"input={input_path}", f"out={directory / 'out.npz'}")
    [predict_seconds] = measure_seconds(
        partial(run_vpeg, "predict", *predict_arguments), repeat_count=1
    )
    yield BenchmarkRow(
        name="`vpeg predict`",
        seconds=predict_seconds,
        reference_name="importing torch and MLflow",
        reference_seconds=import_seconds,
    )
