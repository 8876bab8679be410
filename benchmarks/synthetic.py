"""Synthetic poses and videos for the benchmarks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from vpeg_dist.data.clip import Clip
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.importers.penn_action import SKELETON
from vpeg_dist.data.writer import write_dataset

TEST_CLIP_COUNT = 8


def write_pose_dataset(
    directory: Path,
    clip_count: int,
    *,
    frame_count: int = 70,
    joint_count: int = 13,
    unknown_fraction: float = 0.2,
) -> Dataset:
    """Write one class of oscillating skeletons, by default shaped like a Penn Action class.

    Args:
        directory: The output directory.
        clip_count: The number of training clips. `TEST_CLIP_COUNT` test clips are added.
        frame_count: The length of each clip.
        joint_count: The number of joints in each pose.
        unknown_fraction: The probability that a joint is unknown throughout a clip.
    """
    clips = _generate_pose_clips(
        clip_count=clip_count + TEST_CLIP_COUNT,
        frame_count=frame_count,
        joint_count=joint_count,
        unknown_fraction=unknown_fraction,
    )
    return write_dataset(directory, clips, skeleton=SKELETON)


def _generate_pose_clips(
    *, clip_count: int, frame_count: int, joint_count: int, unknown_fraction: float
) -> Iterator[Clip]:
    rng = np.random.default_rng(0)
    mean_pose = rng.uniform(0, 100, (joint_count, 2))
    amplitudes = rng.normal(0, 8, (4, joint_count, 2))
    times = np.arange(frame_count)[:, None]
    for index in range(clip_count):
        phases = rng.uniform(0, 6.3, 4) + rng.uniform(0.1, 0.3, 4) * times
        pose = mean_pose + rng.normal(0, 2, mean_pose.shape)
        track = pose + np.tensordot(np.sin(phases), amplitudes, 1)
        track += rng.normal(0, 1, track.shape)
        track[:, rng.random(joint_count) < unknown_fraction] = np.nan
        yield Clip(
            name=str(index),
            label="sway",
            split="test" if index < TEST_CLIP_COUNT else "train",
            source=str(index),
            keypoints=track.astype(np.float32),
        )


def generate_panning_frames(*, frame_count: int, height: int, width: int, seed: int) -> np.ndarray:
    """Return RGB frames [frame_count, height, width, 3] of a panning texture with sensor noise."""
    rng = np.random.default_rng(seed)
    texture_width = width + frame_count
    coarse_shape = (height // 16, texture_width // 16 + 1, 3)
    coarse_texture = Image.fromarray(rng.integers(256, size=coarse_shape, dtype=np.uint8))
    texture = np.asarray(coarse_texture.resize((texture_width, height))) * 0.95
    crops = (texture[:, offset : offset + width] for offset in range(frame_count))
    return np.stack([(crop + rng.integers(6, size=crop.shape)).astype(np.uint8) for crop in crops])


def write_frame_dataset(
    directory: Path, *, clip_count: int, frame_count: int, test_clip_count: int = 0
) -> Dataset:
    """Write `clip_count` panning 64 x 64 clips, of which the first `test_clip_count` are tests."""
    clips = (
        Clip(
            name=str(index),
            label="pan",
            split="test" if index < test_clip_count else "train",
            source=str(index),
            frames=generate_panning_frames(
                frame_count=frame_count, height=64, width=64, seed=index
            ),
        )
        for index in range(clip_count)
    )
    return write_dataset(directory, clips)
