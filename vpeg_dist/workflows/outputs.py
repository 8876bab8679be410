"""A run's outputs: its directory, its log, its metrics in MLflow, and the copy in `out`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vpeg_dist.evaluation.report import CURVE_AXES, Result
from vpeg_dist.storage.files import (
    copy_directory,
    is_remote,
    list_files,
    make_directory,
    publish_directory,
    resolve_path,
    write_atomically,
)
from vpeg_dist.storage.output_directory import RESULT_NAME, replace_owned_files
from vpeg_dist.storage.workspace import create_lock, get_local_directory, get_workspace
from vpeg_dist.tracking.registry import MODEL_NAME
from vpeg_dist.tracking.runs import TrackedRun
from vpeg_dist.training.checkpoints import MetricsRecord
from vpeg_dist.utils.errors import VpegError
from vpeg_dist.utils.logs import LOG_NAME, log_to_file


@contextmanager
def record_run_log(run: TrackedRun, run_directory: Path) -> Iterator[None]:
    """Log to a file in `run_directory`, and send it to MLflow however the block ends."""
    path = get_local_directory(run_directory) / LOG_NAME
    try:
        with log_to_file(path):
            yield
    finally:
        run.log_file(path)
        if is_remote(run_directory):
            write_atomically(run_directory / LOG_NAME, path.read_bytes())


@contextmanager
def stage_outputs(run_directory: Path) -> Iterator[Path]:
    """Yield an empty local directory, whose contents go to `run_directory` if the block succeeds.

    The caller has exclusive use of `run_directory`.
    """
    staging_directory = get_local_directory(run_directory).with_name(f".{run_directory.name}.new")
    shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a process that was killed.
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        _replace_entries(staging_directory, run_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _replace_entries(source: Path, target: Path) -> None:
    """Replace each entry of `target` by its namesake in `source`, atomically.

    result.json goes last, since it marks the other outputs as complete.
    """
    make_directory(target)
    for path in sorted(source.iterdir(), key=lambda path: path.name == RESULT_NAME):
        if path.is_dir():
            with publish_directory(target / path.name) as staging_directory:
                copy_directory(path, staging_directory)
        else:
            write_atomically(target / path.name, path.read_bytes())


def copy_outputs(run_directory: Path, output_directory: str | None) -> None:
    """Copy a run's outputs, apart from its model, to `output_directory` if that is set."""
    if output_directory is None:
        return
    target = resolve_path(output_directory)
    try:
        with create_lock(get_workspace() / "outputs"):
            replace_owned_files(target, list_files(run_directory, excluded_names=(MODEL_NAME,)))
    except OSError as error:
        raise VpegError(
            f"out: cannot write to {target}: {error}. The outputs are saved in {run_directory}."
        ) from None


def log_stage_metrics(run: TrackedRun, stage_name: str, record: MetricsRecord) -> None:
    """Log one `record` of a stage's history. Only the predictor's names get no prefix."""
    prefix = "" if stage_name == "predictor" else f"{stage_name}/"
    metrics = {prefix + name: value for name, value in record.items() if name != "step"}
    run.log_metrics(metrics, int(record["step"]))


def log_result(run: TrackedRun, result: Result, step: int) -> None:
    """Log the metrics of `result` at `step`, and its curves with their own positions as steps."""
    run.replace_metrics(result["metrics"], step)
    for curve_name in CURVE_AXES:
        for method_name, values in result.get(curve_name, {}).items():
            for position, value in enumerate(values, 1):
                if value is not None:
                    run.replace_metrics({f"{curve_name}/{method_name}": value}, position)
