"""Retrieval keys, computed from context frames only, and the distance between them.

A key has G parts of D coordinates each. A part is NaN if it depends on an unknown joint. The
squared distance sums over the query's known parts: the squared difference where the entry's part
is known too, and otherwise a cost that depends only on the query. This is expressible as an inner
product (see `to_entry_vectors` and `to_query_vectors`), so FAISS can search it exactly.
"""

from functools import cache

import numpy as np

from vpeg_dist.config.retrieval import ExampleSettings, MotionSettings

PAIRS_PER_JOINT = 6  # With 13 joints, this covers every pair.


def compute_keys(past: np.ndarray, motion: MotionSettings, examples: ExampleSettings) -> np.ndarray:
    """Compute keys [B, G, D] from the canonical context frames `past` [B, M, J, D]."""
    batch_size, context_length, joint_count, coordinate_count = past.shape
    if examples.key == "differences" and context_length > 1:
        return np.diff(past, axis=1).reshape(batch_size, -1, coordinate_count)
    pose = past[:, -1]
    parts = [pose]
    if motion.frame == "body":
        # Offsets between joints compare two poses as if centered on the joints known in both.
        first_joints, second_joints = _get_joint_pairs(joint_count)
        scale = ((joint_count - 1) / 2 / len(first_joints)) ** 0.5
        parts = [(pose[:, first_joints] - pose[:, second_joints]) * scale]
    for lag, weight in zip(examples.lags, examples.lag_weights, strict=True):
        if lag < context_length:
            parts.append(weight * (pose - past[:, -1 - lag]))
    return np.concatenate(parts, axis=1, dtype=np.float32)


@cache
def _get_joint_pairs(joint_count: int) -> tuple[np.ndarray, np.ndarray]:
    strides = np.unique(np.linspace(1, joint_count // 2, PAIRS_PER_JOINT).round().astype(int))
    first_joints = np.tile(np.arange(joint_count), len(strides))
    second_joints = (first_joints + np.repeat(strides, joint_count)) % joint_count
    return first_joints, second_joints


def compute_unknown_costs(
    past: np.ndarray, keys: np.ndarray, examples: ExampleSettings
) -> np.ndarray:
    """Return the cost [B, G] of each part of the query `keys` for an entry that lacks that part.

    An unknown displacement counts as zero. Otherwise the entries with the fewest known joints
    would be nearest to every fast-moving query.

    Args:
        past: Canonical context frames [B, M, J, D].
        keys: The keys [B, G, D] computed from `past`.
        examples: The settings that the keys were computed with.
    """
    context_length, joint_count = past.shape[1:3]
    if examples.key == "differences":
        lag_count = context_length - 1
    else:
        lag_count = sum(lag < context_length for lag in examples.lags)
    part_count = keys.shape[1]
    is_displacement = np.arange(part_count) >= part_count - lag_count * joint_count
    squared_norms = np.square(keys, dtype=np.float64).sum(axis=-1)
    return np.nan_to_num(examples.unknown_cost**2 + is_displacement * squared_norms)


def compute_squared_distance(
    query_keys: np.ndarray, entry_keys: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    """Compute Eq. 3's squared distance in double precision. The final ranking uses this value.

    Args:
        query_keys: [..., G, D].
        entry_keys: [..., G, D].
        costs: [..., G], from `compute_unknown_costs`.
    """
    differences = np.subtract(query_keys, entry_keys, dtype=np.float64)
    part_distances = sum(differences[..., axis] ** 2 for axis in range(differences.shape[-1]))
    return np.where(np.isnan(part_distances), costs, part_distances).sum(axis=-1)


def to_entry_vectors(keys: np.ndarray, is_masked: bool) -> np.ndarray:
    """Convert entry `keys` [N, G, D] to vectors for maximum inner product search.

    The product with a vector from `to_query_vectors` is the negated squared distance, plus a
    constant for each query. `is_masked` adds the columns that unknown parts require.
    """
    filled_keys = np.nan_to_num(keys)
    squared_norms = np.square(filled_keys).sum(axis=-1)
    if is_masked:
        extra_columns = [squared_norms, ~np.isnan(keys[..., 0])]
    else:
        extra_columns = [squared_norms.sum(1, keepdims=True)]
    columns = [filled_keys.reshape(len(keys), -1), *extra_columns]
    return np.concatenate(columns, axis=1, dtype=np.float32)


def to_query_vectors(keys: np.ndarray, is_masked: bool, costs: np.ndarray) -> np.ndarray:
    """Convert query `keys` [B, G, D] and `costs` [B, G] to vectors for `to_entry_vectors`."""
    filled_keys = np.nan_to_num(keys)
    known_mask = (~np.isnan(keys[..., 0])).astype(np.float32)
    if is_masked:
        extra_columns = [-known_mask, costs - np.square(filled_keys).sum(axis=-1)]
    else:
        extra_columns = [-known_mask[:, :1]]
    columns = [2 * filled_keys.reshape(len(keys), -1), *extra_columns]
    return np.concatenate(columns, axis=1, dtype=np.float32)
