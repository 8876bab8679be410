"""Conversion of a dataset's clips into normalized point clouds."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from vpeg_dist.data.clip import Clip
from vpeg_dist.data.dataset import ClipRecord, Dataset
from vpeg_dist.families.shapes.clouds import normalize_clouds
from vpeg_dist.storage.hashing import compute_digest


class LabeledClouds(NamedTuple):
    """Normalized clouds [n, N, 3], and the class of each."""

    clouds: np.ndarray
    labels: list[str]


def to_normalized_clouds(clips: Iterable[Clip]) -> np.ndarray:
    """Concatenate the one-frame `clips` into clouds [n, N, 3], each normalized independently."""
    clouds = np.concatenate([clip.arrays["keypoints"] for clip in clips])
    return normalize_clouds(torch.from_numpy(clouds)).numpy()


def read_clouds(dataset: Dataset, records: list[ClipRecord], max_count: int) -> LabeledClouds:
    """Read up to `max_count` of `records`, selected deterministically by the hash of the name."""
    selected_records = sorted(records, key=lambda record: compute_digest(record.name))[:max_count]
    return LabeledClouds(
        clouds=to_normalized_clouds(map(dataset.read_clip, selected_records)),
        labels=[record.label for record in selected_records],
    )
