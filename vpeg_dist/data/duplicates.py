"""Detection of clips that are re-encoded, rescaled, rounded or trimmed copies of one another.

Signatures propose a bounded number of candidates for each clip, and a comparison of the aligned
frames decides. The time is therefore about linear in the number of clips.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
from isal import igzip

from vpeg_dist.data.clip import EncodedClip
from vpeg_dist.data.signatures import (
    ANCHOR_DTYPE,
    HASH_BYTES,
    compute_deviations,
    to_thumbnail_array,
)

MAX_HASH_DISTANCE = 40  # Of 256 bits, which corresponds to a cosine similarity of 0.88.
NEIGHBOR_COUNT = 4
MAX_CANDIDATE_COUNT = 8
MAX_COMPARED_FRAME_COUNT = 64
MAX_MOTION_ERROR = 0.1
MAX_PIXEL_ERROR = 0.15  # A fraction of the contrast.
# Two takes of one action before a fixed camera can approach both limits at once.
MAX_ERROR_PRODUCT = 0.004


def find_near_duplicates(clips: Sequence[EncodedClip]) -> list[tuple[int, int]]:
    """Return index pairs of `clips`, of different sources, of which one is a copy of the other.

    The shorter clip of a pair matches consecutive frames of the longer over its whole length.
    """

    @lru_cache(maxsize=16)
    def read_features(index: int) -> np.ndarray:
        clip = clips[index]
        if clip.thumbnail_path is not None:
            return to_thumbnail_array(clip.thumbnail_path.read_bytes())
        with clip.open_array("keypoints") as file, igzip.open(file) as stream:
            return np.asarray(np.load(stream)).reshape(clip.length, -1)

    pairs: dict[tuple[int, int], None] = {}
    for shorter, longer, offset in _find_candidates(clips):
        pair = (min(shorter, longer), max(shorter, longer))
        if pair in pairs:
            continue
        copy = read_features(shorter)
        original = read_features(longer)
        is_match: Callable[[np.ndarray, np.ndarray], bool] = _is_same_video
        if clips[shorter].thumbnail_path is None:
            anchors = np.frombuffer(
                clips[shorter].signature + clips[longer].signature, ANCHOR_DTYPE
            )
            is_match = partial(_is_same_track, tolerance=anchors["tolerance"].max())
        # Noise can move a peak of motion by one frame.
        max_offset = clips[longer].length - clips[shorter].length
        for start in range(max(offset - 1, 0), min(offset + 1, max_offset) + 1):
            frame_count = min(len(copy), len(original) - start)
            if frame_count > 1 and is_match(copy[:frame_count], original[start:][:frame_count]):
                pairs[pair] = None
                break
    return sorted(pairs)


def _find_candidates(clips: Sequence[EncodedClip]) -> list[list[int]]:
    """Return rows of a clip's index, the index of one at least as long, and the offset into it."""
    anchors = np.frombuffer(b"".join(clip.signature for clip in clips), ANCHOR_DTYPE)
    anchor_counts = [len(clip.signature) // ANCHOR_DTYPE.itemsize for clip in clips]
    clip_indices = np.repeat(np.arange(len(clips)), anchor_counts)
    lengths = np.array([clip.length for clip in clips])[clip_indices]
    sources = np.unique([clip.source for clip in clips], return_inverse=True)[1][clip_indices]
    shapes = np.unique([str(clip.shapes) for clip in clips], return_inverse=True)[1][clip_indices]
    candidates = np.empty((0, 4), int)
    for first, second, distances in _find_similar_hashes(anchors["hash"]):
        # Clips of equal length are ordered by index, so that each pair has one orientation.
        is_ordered = np.where(
            lengths[first] == lengths[second], first < second, lengths[first] < lengths[second]
        )
        shorter = np.where(is_ordered, first, second)
        longer = np.where(is_ordered, second, first)
        offsets = anchors["frame"][longer] - anchors["frame"][shorter]
        tolerances = np.maximum(anchors["tolerance"][first], anchors["tolerance"][second])
        is_eligible = (
            (sources[first] != sources[second])
            & (shapes[first] == shapes[second])
            & (np.abs(anchors["position"][first] - anchors["position"][second]) <= tolerances)
            & (offsets >= -1)
            & (offsets <= lengths[longer] - lengths[shorter] + 1)
        )
        rows = np.column_stack([clip_indices[shorter], clip_indices[longer], offsets, distances])
        candidates = _select_nearest(np.vstack([candidates, rows[is_eligible]]))
    return list(candidates[:, :3].tolist())


def _find_similar_hashes(hashes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield arrays [3, pairs]: two row indices of `hashes`, and their Hamming distance.

    Each pass sorts by other bytes of the hash and compares adjacent rows (Charikar, 2002).
    """
    words = np.ascontiguousarray(hashes).view(np.uint64).T.copy()
    for first_byte in range(HASH_BYTES):
        key_bytes = hashes.take(range(first_byte, first_byte + 8), axis=1, mode="wrap")
        order = np.argsort(key_bytes.view(">u8")[:, 0].astype(np.uint64), kind="stable")
        sorted_words = words.take(order, axis=1)
        matches = []
        for gap in range(1, NEIGHBOR_COUNT + 1):
            bit_counts = np.bitwise_count(sorted_words[:, gap:] ^ sorted_words[:, :-gap])
            distances = bit_counts.sum(axis=0, dtype=np.int16)
            rows = np.flatnonzero(distances <= MAX_HASH_DISTANCE)
            matches.append(np.stack([order[rows], order[rows + gap], distances[rows]]))
        yield np.hstack(matches)


def _select_nearest(candidates: np.ndarray) -> np.ndarray:
    """Keep each clip's nearest distinct `candidates`, rows of (clip, other, offset, distance)."""
    candidates = candidates[np.lexsort(candidates.T[::-1])]
    candidates = candidates[np.diff(candidates[:, :3], axis=0, prepend=-1).any(axis=1)]
    candidates = candidates[np.lexsort((candidates[:, 3], candidates[:, 0]))]
    ranks = np.arange(len(candidates)) - np.searchsorted(candidates[:, 0], candidates[:, 0])
    return np.asarray(candidates[ranks < MAX_CANDIDATE_COUNT])


def _is_same_video(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the thumbnails [T, pixels] have the same appearance and the same motion."""
    stride = -(-len(first) // MAX_COMPARED_FRAME_COUNT)
    videos = np.stack([first[::stride], second[::stride]]).astype(np.float32)
    videos -= videos.mean(axis=2, keepdims=True)
    # Compression spreads a small error over the frame; a displaced object gives a large local one.
    pixel_error = np.abs(videos[0] - videos[1]).max(axis=1).mean() / max(np.ptp(videos), 1)
    if pixel_error > MAX_PIXEL_ERROR:
        return False
    motion_error = _compute_motion_error(videos - videos.mean(axis=1, keepdims=True))
    return bool(motion_error < MAX_MOTION_ERROR and motion_error * pixel_error < MAX_ERROR_PRODUCT)


def _is_same_track(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    """Return whether the coordinates [T, F] differ by less than `tolerance`, and move alike."""
    if (np.abs(first - second) >= tolerance).any() or (np.isnan(first) != np.isnan(second)).any():
        return False
    motions = np.stack([compute_deviations(first), compute_deviations(second)])
    return _compute_motion_error(motions) < MAX_MOTION_ERROR


def _compute_motion_error(motions: np.ndarray) -> float:
    """Compare two clips' deviations [2, ...] from their temporal means.

    The result is 0 for equal motion, and 1 for uncorrelated motion or none.
    """
    energy = np.square(motions).sum()
    return float(np.square(motions[0] - motions[1]).sum() / energy) if energy else 1
