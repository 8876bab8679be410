"""Transforms between source pixel coordinates and the canonical coordinates of the models.

Shapes: T frames, M context frames, J joints, D coordinates. NaN marks an unknown joint.
"""

from typing import NamedTuple

import numpy as np

from vpeg_dist.config.retrieval import MotionSettings


class CoordinateFrame(NamedTuple):
    """The canonical coordinate system of each window, with NaN where it is undefined."""

    origin: np.ndarray  # [..., D], in source pixels.
    unit: np.ndarray  # [...], the unit of length in source pixels.

    def to_canonical(self, windows: np.ndarray) -> np.ndarray:
        """Convert `windows` [..., T, J, D] from source pixels to canonical coordinates."""
        return (windows - self.origin[..., None, None, :]) / self.unit[..., None, None, None]

    def to_source(self, windows: np.ndarray) -> np.ndarray:
        """Convert `windows` [..., T, J, D] from canonical coordinates to source pixels."""
        return windows * self.unit[..., None, None, None] + self.origin[..., None, None, :]


def get_last_known_pose(past: np.ndarray) -> np.ndarray:
    """Return each joint's latest known position [..., J, D] in `past` [..., M, J, D]."""
    pose = past[..., 0, :, :]
    for frame_index in range(1, past.shape[-3]):
        next_pose = past[..., frame_index, :, :]
        pose = np.where(np.isnan(next_pose), pose, next_pose)
    return pose


def compute_box_size(pose: np.ndarray) -> np.ndarray:
    """Return the longest side of the bounding box of the known joints of `pose` [..., J, D]."""
    return (np.fmax.reduce(pose, axis=-2) - np.fmin.reduce(pose, axis=-2)).max(axis=-1)


def compute_coordinate_frame(past: np.ndarray, motion: MotionSettings) -> CoordinateFrame:
    """Compute each window's coordinate frame from its context frames `past` [..., M, J, D].

    With `motion.frame=body`, the origin is the centroid of the last known pose and the unit is
    its bounding box size. With `motion.frame=image`, both are `motion.unit`.
    """
    pose = get_last_known_pose(past)
    known_counts = (~np.isnan(pose)).sum(axis=-2, dtype=np.float32)
    if motion.frame == "image":
        unit = np.where(known_counts[..., 0] > 0, motion.unit, np.nan).astype(np.float32)
        return CoordinateFrame(np.full_like(known_counts, motion.unit), unit)
    box_size = compute_box_size(pose)
    centroid = np.nansum(pose, axis=-2) / np.maximum(known_counts, 1)
    return CoordinateFrame(centroid, np.where(box_size > 0, box_size, np.nan))


def has_enough_joints(past: np.ndarray) -> np.ndarray:
    """Return a mask [...] of the windows that are usable for training or as examples.

    The last frame of `past` [..., M, J, D] must have at least max(1, J // 2) known joints.
    """
    known_counts = (~np.isnan(past[..., -1, :, 0])).sum(axis=-1)
    return known_counts >= max(1, past.shape[-2] // 2)


def mirror_track(
    track: np.ndarray, mirror_partners: list[int], motion: MotionSettings
) -> np.ndarray:
    """Flip `track` [T, J, 2] about x = `motion.unit`, swapping joints with `mirror_partners`."""
    mirrored = track[:, mirror_partners] if mirror_partners else track.copy()
    mirrored[..., 0] = 2 * motion.unit - mirrored[..., 0]
    return mirrored
