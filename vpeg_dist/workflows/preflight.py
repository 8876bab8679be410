"""Checks that run before the first stage, so that no run fails late for a cause known early."""

import operator
from functools import partial
from pathlib import Path

import numpy as np

from vpeg_dist.config.schema import RunSettings
from vpeg_dist.data.dataset import Dataset, verify_shard
from vpeg_dist.storage.files import resolve_path
from vpeg_dist.storage.output_directory import REPORT_NAME, RESULT_NAME, prepare_output_directory
from vpeg_dist.storage.workspace import build_directory_once, get_stage_directory
from vpeg_dist.training.devices import get_default_device
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.utils.errors import require

PARALLEL_HASHING_MIN_BYTES = 2 << 30  # Smaller datasets are hashed before Ray would have started.


def validate_paths(settings: RunSettings, extra_output_names: tuple[str, ...] = ()) -> None:
    """Check that `settings.out` can receive the outputs, and run `metrics.i3d_file` if it is set.

    `extra_output_names` are the files that the command writes besides its result and report.
    """
    if settings.out is not None:
        output_names = (RESULT_NAME, REPORT_NAME, *extra_output_names)
        prepare_output_directory(resolve_path(settings.out), output_names)
    if i3d_path := settings.metrics.i3d_file:
        from vpeg_dist.families.video.evaluation.frechet import (
            I3D_MIN_FRAME_COUNT,
            compute_i3d_logits,
        )

        require(Path(i3d_path).is_file(), f"metrics.i3d_file: {i3d_path} does not exist.")
        frames = np.zeros((I3D_MIN_FRAME_COUNT, 8, 8, 3), np.uint8)
        compute_i3d_logits(i3d_path, frames, get_default_device())


def verify_shards(executor: LocalExecutor, dataset: Dataset, workspace: Path) -> None:
    """Hash every shard against the manifest, unless no file has changed since that was done."""
    inputs = (str(dataset.directory), dataset.fingerprint, dataset.file_metadata)
    marker_directory = get_stage_directory(workspace, "checked", *inputs)
    build_directory_once(marker_directory, lambda _: _hash_shards(executor, dataset))


def _hash_shards(executor: LocalExecutor, dataset: Dataset) -> None:
    shards = dataset.manifest["shards"]
    if sum(shard["bytes"] for shard in shards.values()) <= PARALLEL_HASHING_MIN_BYTES:
        executor = LocalExecutor()
    checks = [
        partial(verify_shard, dataset.directory, name, shard["sha256"])
        for name, shard in shards.items()
    ]
    list(executor.map_items(operator.call, checks))
