"""Assignment of imported clips to the training and test splits, one source at a time."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from vpeg_dist.data.clip import EncodedClip
from vpeg_dist.data.previous_import import PreviousImport
from vpeg_dist.data.splits import MIN_TRAINING_SOURCE_COUNT
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.utils.errors import VpegError

logger = logging.getLogger(__name__)

MAX_LISTED_COUNT = 10


def assign_splits(
    clips: list[EncodedClip],
    test_fraction: float,
    seed: int,
    *,
    near_duplicates: Sequence[tuple[int, int]] = (),
    previous: PreviousImport | None = None,
) -> None:
    """Assign a split, by source and in place, to each of `clips` whose split is empty.

    The sources of identical clips and of near-duplicates are merged, so that copies share a split
    and are never each other's examples. A source with clips in both splits raises `VpegError`.

    Args:
        clips: The clips of the whole dataset.
        test_fraction: The probability that a source is in the test split.
        seed: The seed of the sources' hashes.
        near_duplicates: Index pairs of clips that are copies of one another.
        previous: The import that `clips` replace, whose splits are kept.
    """
    advice = "Remove one clip of each pair, or put both in one split."
    if previous is not None:
        previous.restore_splits(clips)
        advice = (
            f"The clips already in {previous.directory} keep their splits. Remove the clips that "
            "connect the splits, or correct the splits and import into a new directory."
        )
    links = [
        *((*pair, "are identical") for pair in _pair_equal_keys(c.content_hash for c in clips)),
        *((*pair, "are near-duplicates") for pair in near_duplicates),
        *(
            (first, second, f"share the source '{clips[first].source}'")
            for first, second in _pair_equal_keys(clip.source for clip in clips)
        ),
    ]
    _reject_linked_splits(clips, links, advice)
    _merge_sources(clips, links)
    fixed_splits = _collect_fixed_splits(clips, advice)
    if previous is not None:
        fixed_splits = previous.split_by_source | fixed_splits
    split_by_source = _draw_splits(clips, fixed_splits, test_fraction, seed)
    for clip in clips:
        clip.split = split_by_source[clip.source]
    if near_duplicates:
        logger.info("%d pair(s) of near-duplicate clips share a source.", len(near_duplicates))


def _pair_equal_keys(keys: Iterable[str]) -> list[tuple[int, int]]:
    """Pair the index of the first occurrence of each of `keys` with that of each repetition."""
    first_indices: dict[str, int] = {}
    pairs = ((first_indices.setdefault(key, index), index) for index, key in enumerate(keys))
    return [(first, second) for first, second in pairs if first != second]


def _reject_linked_splits(
    clips: list[EncodedClip], links: list[tuple[int, int, str]], advice: str
) -> None:
    """Raise `VpegError` if any of `links`, two indices and a relation, joins the two splits."""
    conflicts: dict[tuple[int, int], str] = {}
    for first_index, second_index, relation in links:
        first = clips[first_index]
        second = clips[second_index]
        if {first.split, second.split} == {"train", "test"}:
            conflicts.setdefault(
                (first_index, second_index),
                f"'{first.name}' ({first.split}) and '{second.name}' ({second.split}) {relation}",
            )
    if conflicts:
        raise VpegError(
            f"{len(conflicts)} pair(s) of related clips are in different splits, which would leak "
            f"test data into training: {_join_first(list(conflicts.values()), '; ')}. {advice}"
        )


def _merge_sources(clips: list[EncodedClip], links: list[tuple[int, int, str]]) -> None:
    """Give linked `clips` the source of the first of them, in place, by union-find."""
    parents = list(range(len(clips)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second, _ in links:
        roots = (find_root(first), find_root(second))
        parents[max(roots)] = min(roots)
    for index, clip in enumerate(clips):
        clip.source = clips[find_root(index)].source


def _collect_fixed_splits(clips: list[EncodedClip], advice: str) -> dict[str, str]:
    """Return the split of each source that has a clip with one. Its clips must agree."""
    first_clips: dict[str, EncodedClip] = {}
    for clip in clips:
        if clip.split and (first := first_clips.setdefault(clip.source, clip)).split != clip.split:
            others = [
                other
                for other in clips
                if other.source == clip.source and other.name not in (first.name, clip.name)
            ]
            others.sort(key=lambda other: bool(other.split))  # New clips are the likely cause.
            names = _join_first([f"'{other.name}'" for other in others], ", ")
            raise VpegError(
                f"'{first.name}' ({first.split}) and '{clip.name}' ({clip.split}) are in different "
                f"splits, but share the source '{clip.source}' through the groups or duplicates "
                f"of {names}, which would leak test data into training. {advice}"
            )
    return {source: clip.split for source, clip in first_clips.items()}


def _join_first(texts: list[str], separator: str) -> str:
    """Join the first `MAX_LISTED_COUNT` of `texts`, and count the rest."""
    omitted_count = len(texts) - MAX_LISTED_COUNT
    suffix = f"{separator}and {omitted_count} more" if omitted_count > 0 else ""
    return separator.join(texts[:MAX_LISTED_COUNT]) + suffix


def _draw_splits(
    clips: list[EncodedClip], fixed_splits: dict[str, str], test_fraction: float, seed: int
) -> dict[str, str]:
    """Return each source's split: its fixed one, or `test` if its hash is below `test_fraction`.

    A class that lacks a test source, or has too few training sources, gets the sources whose hashes
    are nearest to the threshold.
    """
    labels_by_source = defaultdict(set)
    for clip in clips:
        labels_by_source[clip.source].add(clip.label)
    hashes = {source: int(compute_digest(seed, source), 16) for source in labels_by_source}
    splits = {
        source: fixed_splits.get(source, "test" if value < test_fraction * 2**64 else "train")
        for source, value in hashes.items()
    }
    if test_fraction in (0, 1):
        return splits

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    movable_sources = defaultdict(list)
    for source in sorted(hashes, key=hashes.__getitem__):
        for label in labels_by_source[source]:
            counts[label][splits[source]] += 1
            if source not in fixed_splits:
                movable_sources[label].append(source)

    def count_spare_training_sources(label: str) -> int:
        min_count = min(MIN_TRAINING_SOURCE_COUNT, max(1, counts[label].total() - 1))
        return counts[label]["train"] - min_count

    def move_source(source: str, split: str) -> None:
        for label in labels_by_source[source]:
            counts[label][splits[source]] -= 1
            counts[label][split] += 1
        splits[source] = split

    for label, sources in sorted(movable_sources.items()):
        for source in reversed(sources):
            if splits[source] == "test" and count_spare_training_sources(label) < 0:
                move_source(source, "train")
    for label, sources in sorted(movable_sources.items()):
        for source in sources:
            if counts[label]["test"]:
                break
            # A source can have clips in several classes, all of which must remain trainable.
            if min(map(count_spare_training_sources, labels_by_source[source])) > 0:
                move_source(source, "test")
    return splits
