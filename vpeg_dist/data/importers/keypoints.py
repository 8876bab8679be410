"""Importer for users' 2-D keypoint tracks."""

from pathlib import Path

import numpy as np

from vpeg_dist.config.importers import KeypointSettings
from vpeg_dist.data.arrays import load_array
from vpeg_dist.data.clip import Skeleton
from vpeg_dist.data.importers.base import UserDataImporter
from vpeg_dist.data.importers.item import ClipContent, SourceItem
from vpeg_dist.data.importers.layout import find_items
from vpeg_dist.data.missing_joints import mask_missing_joints
from vpeg_dist.utils.errors import VpegError, require

MAX_CONFIDENCE = 100  # Some detectors give percentages.
MAX_RELATIVE_ROUNDING_ERROR = 1e-3


class KeypointImporter(UserDataImporter[KeypointSettings]):
    """Import each .npy or .npz array [frames, joints, 2 or 3] as one clip."""

    def list_items(self) -> list[SourceItem]:
        return find_items(self.source_path, (".npy", ".npz"), settings=self.settings)

    def read_item(self, item: SourceItem) -> ClipContent:
        path = item.paths[0]
        min_confidence = self.settings.min_confidence
        track = load_array(path, "keypoints")
        _validate_track(path, track, min_confidence)
        keypoints = track[..., :2].astype(np.float64)
        if min_confidence is not None:
            # The negated comparison also masks NaN confidences.
            keypoints[~(track[..., 2] >= min_confidence)] = np.nan
        return ClipContent(keypoints=_to_float32(path, mask_missing_joints(keypoints)))

    def build_skeleton(self, joint_count: int) -> Skeleton:
        """Validate the `bones` and `mirror` settings against `joint_count`, and return them."""
        bones = self.settings.bones
        mirror = self.settings.mirror
        require(
            len(bones) % 2 == 0 and max(bones, default=0) < joint_count,
            f"bones: {bones} is not a flat list of pairs of joint indices below {joint_count}.",
        )
        require(
            not mirror or sorted(mirror) == list(range(joint_count)),
            f"mirror: {mirror} is not a permutation of the {joint_count} joint indices.",
        )
        for joint, counterpart in enumerate(mirror):
            require(
                mirror[counterpart] == joint,
                f"mirror: joint {joint} maps to {counterpart}, but {counterpart} maps to "
                f"{mirror[counterpart]}; expected {joint}, since two flips restore a pose.",
            )
        return Skeleton(bones=np.reshape(bones, (-1, 2)).tolist(), mirror=mirror)


def _validate_track(path: Path, track: np.ndarray, min_confidence: float | None) -> None:
    """Raise `VpegError` unless `track` has 2-D joints, with confidences if a threshold is set."""
    found = f"{path} contains {track.dtype} {list(track.shape)}"
    expected = f"{found}; expected a numeric array [frames, joints, 2]."
    require(track.size and track.dtype.kind in "fiu", expected)
    if track.shape[1:] == (2,):
        raise VpegError(f"{expected} Save the track of a single point as [{len(track)}, 1, 2].")
    require(track.ndim == 3 and track.shape[2] in (2, 3), expected)
    if track.shape[2] == 2:
        require(min_confidence is None, f"{found}, which has no confidences. Unset min_confidence.")
        return
    # A missing joint may have a placeholder in all three columns.
    is_missing = np.isnan(track).any(axis=2) | (track == track[..., 2:]).all(axis=2)
    confidences = track[..., 2][~is_missing]
    if ((confidences < 0) | (confidences > MAX_CONFIDENCE)).any():
        raise VpegError(
            f"{found}, whose third column ranges from {confidences.min():g} to "
            f"{confidences.max():g}. Confidences cannot be negative or exceed {MAX_CONFIDENCE}, "
            "and 3-D keypoints are not supported."
        )
    require(
        min_confidence is not None,
        f"{expected} 3-D keypoints are not supported. If the third column contains confidences, "
        "set min_confidence.",
    )


def _to_float32(path: Path, keypoints: np.ndarray) -> np.ndarray:
    """Convert `keypoints` [T, J, 2], or raise `VpegError` if that would distort them."""
    points = keypoints[~np.isnan(keypoints[..., 0])]
    require(
        (np.abs(points) <= np.finfo(np.float32).max).all(),
        f"{path} has infinite coordinates. Use NaN for unknown joints.",
    )
    if extent := points.size and np.ptp(points, axis=0).max():
        require(
            np.abs(points - points.astype(np.float32)).max()
            <= MAX_RELATIVE_ROUNDING_ERROR * extent,
            f"{path} has coordinates up to {np.abs(points).max():g} that span only {extent:g}, "
            "which exceeds float32 precision. Subtract a common origin from every track.",
        )
    return keypoints.astype(np.float32)
