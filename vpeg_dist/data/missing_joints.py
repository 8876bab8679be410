"""Recognition of missing joints that are written as a placeholder point, such as (0, 0)."""

import numpy as np

# A jump exceeds this multiple of the 90th percentile of steps, and this fraction of the extent.
JUMP_STEP_RATIO = 5
JUMP_EXTENT_RATIO = 0.1
# A point is outside a track if this fraction of the track is on one side of it, on every axis.
OUTSIDE_FRACTION = 0.9
MIN_SHARED_JOINT_COUNT = 3
NEAR_ZERO_RATIO = 0.01  # One-based tools write (1, 1), which a resize then scales.


def mask_missing_joints(keypoints: np.ndarray) -> np.ndarray:
    """Return a float copy of `keypoints` [..., T, J, D] in which placeholder joints are NaN.

    Each track [T, J, D] is examined separately. A placeholder is a point that joints jump to, or
    that lies outside the track, and that is either conventional, like (0, 0), (-1, -1) and
    (9999, 9999), or shared by several joints. A root joint that stays at the origin is kept, and
    so is a joint that moves through it. A joint with one NaN coordinate becomes entirely NaN.
    """
    masked = np.array(keypoints, dtype=np.result_type(keypoints, np.float32))
    masked[np.isnan(masked).any(axis=-1)] = np.nan
    for index in np.ndindex(masked.shape[:-3]):
        track = masked[index]
        track[_find_placeholders(track.astype(np.float64))] = np.nan
    return masked


def _find_placeholders(track: np.ndarray) -> np.ndarray:
    """Return a mask [T, J] of the joints of `track` [T, J, D] that are at a placeholder."""
    is_known = np.isfinite(track).all(axis=2)
    is_conventional = _find_conventional_points(track, is_known)
    is_candidate = is_conventional | _find_shared_points(track, is_known)
    is_regular = is_known & ~is_candidate
    is_placeholder = np.zeros_like(is_known)
    if not is_candidate.any():
        return is_placeholder
    if not is_regular.any():
        return is_conventional if track.shape[1] > 1 else is_placeholder

    regular_points = track[is_regular]
    steps = np.linalg.norm(np.diff(np.where(is_known[..., None], track, 0), axis=0), axis=2)
    regular_steps = steps[is_regular[1:] & is_regular[:-1]]
    typical_step = np.quantile(regular_steps, 0.9) if regular_steps.size else 0
    extent = np.ptp(regular_points, axis=0).max()
    min_jump = max(JUMP_STEP_RATIO * typical_step, JUMP_EXTENT_RATIO * extent)
    for point in np.unique(track[is_candidate], axis=0):
        is_at_point = (track == point).all(axis=2)
        is_transition = (is_at_point[1:] & is_regular[:-1]) | (is_at_point[:-1] & is_regular[1:])
        transitions = steps[is_transition]
        has_jumps = transitions.size > 0 and np.median(transitions) > min_jump
        is_fixed = is_at_point.all(axis=0)
        joint_indices = np.flatnonzero(is_at_point.any(axis=0)).tolist()
        is_origin = not point.any()
        if track.shape[1] == 1:
            # A single point often starts at the origin and rests there, so only a jump counts.
            max_step = regular_steps.max(initial=0)
            is_conclusive = transitions.size >= (1 if max_step else 2)
            ratio = JUMP_STEP_RATIO if transitions.size > 1 else JUMP_STEP_RATIO**2
            if is_conclusive and transitions.min() > max(ratio * max_step, extent):
                is_placeholder |= is_at_point
        elif is_conventional[is_at_point].all() and _is_outside(point, regular_points):
            is_root = is_origin and joint_indices == [0] and is_fixed[0]
            is_path = len(joint_indices) == 1 and transitions.size > 0
            is_smooth_path = is_path and transitions.max() <= 2 * regular_steps.max(initial=0)
            if has_jumps or not (is_root or is_smooth_path):
                is_placeholder |= is_at_point
        elif has_jumps:
            # An origin inside the track indicates root-relative coordinates.
            is_placeholder |= is_at_point & ~(is_fixed & is_origin)
    return is_placeholder


def _find_conventional_points(track: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return a mask [T, J] of the points (v, v) whose v is -1, near 0 or out of range."""
    values = track[..., 0]
    is_diagonal = is_known & (track == values[..., None]).all(axis=2)
    is_conventional_value = (values == 0) | (values == -1)
    other_points = track[is_known & ~is_diagonal]
    if other_points.size:
        is_conventional_value |= values < min(0, 2 * other_points.min())
        magnitude = np.abs(other_points).max()
        is_conventional_value |= values > 2 * magnitude
        is_conventional_value |= (values > 0) & (values < NEAR_ZERO_RATIO * magnitude)
    return np.asarray(is_diagonal & is_conventional_value)


def _find_shared_points(track: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return a mask [T, J] of the points that several joints occupy, twice simultaneously."""
    is_shared = np.zeros_like(is_known)
    sorted_values = np.sort(track[..., 0], axis=1)
    if not (sorted_values[:, 1:] == sorted_values[:, :-1]).any():
        return is_shared
    _, point_ids = np.unique(track[is_known], axis=0, return_inverse=True)
    point_ids = point_ids.ravel()

    def count_distinct(indices: np.ndarray) -> np.ndarray:
        stride = indices.max() + 1
        return np.bincount(np.unique(point_ids * stride + indices) // stride)

    frame_indices, joint_indices = np.nonzero(is_known)
    frame_counts = count_distinct(frame_indices)
    has_many_joints = count_distinct(joint_indices) >= MIN_SHARED_JOINT_COUNT
    is_repeated = (frame_counts > 1) & (np.bincount(point_ids) - frame_counts >= 2)
    is_shared[is_known] = (has_many_joints & is_repeated)[point_ids]
    return is_shared


def _is_outside(point: np.ndarray, points: np.ndarray) -> bool:
    """Return whether nearly all `points` [N, D] are on one side of `point`, on every axis."""
    direction = -1 if point[0] > max(0, points.mean()) else 1
    return bool((direction * (points - point) > 0).all(axis=1).mean() >= OUTSIDE_FRACTION)
