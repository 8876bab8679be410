"""Short hashes of a clip's motion, which change little under re-encoding, scaling or rounding.

A signature is a list of anchors. An anchor is a frame index, and the SimHash (Charikar, 2002) of
the changes that follow that frame. Differences between frames cancel a static background, which
unrelated clips often share. Anchors lie at peaks of motion, so a trimmed copy has the same ones.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

THUMBNAIL_SIZE = 16
MAX_THUMBNAIL_COUNT = 20_000  # Bounds the memory for a long video; later frames are not compared.
MIN_FRAME_COUNT = 3
FRAME_LAGS = (3, 6, 9)
PEAK_RADIUS = 2
MAX_PEAK_COUNT = 256
HASH_BYTES = 32
DECIMAL_STEPS = (1, 0.1, 0.01, 1e-3, 1e-4)
MIN_TRACK_TOLERANCE = 1e-3  # A fraction of the motion, for tracks that are not rounded.
# `position` is a track's mean coordinate at `frame`, and `tolerance` bounds the error of a copy's
# coordinates. Both are 0 for a video.
ANCHOR_DTYPE = np.dtype(
    [("frame", "<i4"), ("hash", "u1", HASH_BYTES), ("position", "<f8"), ("tolerance", "<f8")]
)


def compute_thumbnail(frame: np.ndarray) -> bytes:
    """Return the `THUMBNAIL_SIZE` squared gray levels of `frame`, a uint8 image [H, W, C]."""
    image = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame).convert("L")
    return image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX).tobytes()


def to_thumbnail_array(thumbnails: bytes) -> np.ndarray:
    """Convert concatenated results of `compute_thumbnail` to uint8 [T, pixels]."""
    return np.frombuffer(thumbnails, np.uint8).reshape(-1, THUMBNAIL_SIZE**2)


def compute_video_signature(thumbnails: bytes) -> bytes:
    """Return the anchors of a video, given the concatenated `thumbnails` of its frames."""
    side = THUMBNAIL_SIZE // 2
    blocks = to_thumbnail_array(thumbnails).reshape(-1, side, 2, side, 2)
    features = blocks.sum(axis=(2, 4), dtype=np.float32).reshape(len(blocks), -1)
    features -= features.mean(axis=1, keepdims=True)  # A change of brightness is not motion.
    return _compute_anchors(features, include_position=False).tobytes()


def compute_track_signature(keypoints: np.ndarray) -> bytes:
    """Return the anchors of `keypoints` [T, J, D], which may contain NaN."""
    features = keypoints.reshape(len(keypoints), -1)
    # Short tracks of few joints often move alike, and differ mainly in position.
    anchors = _compute_anchors(features, include_position=True)
    if len(anchors):
        anchor_features = features[anchors["frame"]]
        anchors["position"] = np.nanmean(anchor_features, axis=1, dtype=np.float64)
        motion = float(compute_deviations(features).std())
        known_values = features[~np.isnan(features)]
        precision = _estimate_precision(known_values)
        anchors["tolerance"] = max(MIN_TRACK_TOLERANCE * motion, precision)
    return anchors.tobytes()


def compute_deviations(features: np.ndarray) -> np.ndarray:
    """Return the known values of `features` [T, F], less their temporal means, as a flat array."""
    is_known = ~np.isnan(features)
    means = np.nansum(features, axis=0, dtype=np.float64) / np.maximum(is_known.sum(axis=0), 1)
    return np.asarray((features - means)[is_known])


def _estimate_precision(values: np.ndarray) -> float:
    """Return the step of the coarsest decimal or float16 grid that `values` lie on, or 0."""
    steps = [step for step in DECIMAL_STEPS if _is_on_grid(values, step)]
    max_value = np.abs(values).max()
    if max_value < np.finfo(np.float16).max and (values.astype(np.float16) == values).all():
        steps.append(float(np.spacing(np.float16(max_value))))
    # The margin keeps values one step apart distinct, despite their float32 rounding.
    return 0.999 * max(steps, default=0)


def _is_on_grid(values: np.ndarray, step: float) -> bool:
    quotients = values / np.float64(step)
    rounded = np.rint(quotients) * step
    return np.array_equal(rounded.astype(values.dtype), values)


def _compute_anchors(features: np.ndarray, include_position: bool) -> np.ndarray:
    """Hash the first frame of `features` [T, F], and its peaks of motion, as `ANCHOR_DTYPE`."""
    if len(features) < MIN_FRAME_COUNT:
        return np.zeros(0, ANCHOR_DTYPE)
    starts = _find_anchor_frames(features)
    ends: np.ndarray = starts[:, None] + FRAME_LAGS
    ends = ends.clip(max=len(features) - 1)
    changes: np.ndarray = features[ends] - features[starts, None]
    changes = np.nan_to_num(changes).reshape(len(starts), -1)
    has_motion = changes.any(axis=1)
    starts = starts[has_motion]
    descriptors = _normalize_rows(changes[has_motion])
    if include_position:
        positions = np.nan_to_num(features[starts])
        positions = _normalize_rows(positions)
        descriptors = np.hstack([descriptors, positions])
    anchors = np.zeros(len(starts), ANCHOR_DTYPE)
    anchors["frame"] = starts
    projections: np.ndarray = descriptors @ _get_hyperplanes(descriptors.shape[1])
    anchors["hash"] = np.packbits(projections > 0, axis=1)
    return anchors


def _find_anchor_frames(features: np.ndarray) -> np.ndarray:
    """Return frame 0, and the frames at which the motion of `features` [T, F] is highest."""
    start_count = len(features) - max(FRAME_LAGS)
    if start_count < 2:
        return np.zeros(1, int)
    energy = np.zeros(start_count)
    for lag in FRAME_LAGS:
        changes = features[lag : lag + start_count] - features[:start_count]
        energy += np.nansum(np.square(changes, out=changes), axis=1)
    neighborhoods = sliding_window_view(np.pad(energy, PEAK_RADIUS), 2 * PEAK_RADIUS + 1)
    peaks = np.flatnonzero(neighborhoods.argmax(axis=1) == PEAK_RADIUS)
    order = np.argsort(-energy[peaks], kind="stable")
    highest_peaks = peaks[order[:MAX_PEAK_COUNT]]
    return np.union1d(0, highest_peaks)


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    normalized: np.ndarray = vectors / norms.clip(min=np.finfo(np.float32).tiny)
    return normalized


@cache
def _get_hyperplanes(dimension: int) -> np.ndarray:
    """Return the normals [dimension, bits] of the hash, which are equal on every worker."""
    return np.random.default_rng(0).standard_normal((dimension, 8 * HASH_BYTES), np.float32)
