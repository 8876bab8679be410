"""Bank catalogs for tests, and a brute-force reference for the search."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from vpeg_dist.config.retrieval import ExampleSettings, MotionSettings
from vpeg_dist.data.clip import Clip
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.retrieval.bank import ShardedBank
from vpeg_dist.retrieval.catalog import BankCatalog, Queries
from vpeg_dist.retrieval.geometry import compute_coordinate_frame
from vpeg_dist.retrieval.keys import compute_keys


class EntryTable(NamedTuple):
    """The canonical window, class label and source name of every entry, in entry order."""

    windows: np.ndarray
    labels: np.ndarray
    sources: np.ndarray


def build_catalog(
    directory,
    tracks,
    *,
    labels=None,
    sources=None,
    context_length=3,
    coordinate_frame="image",
    **example_settings,
):
    """Write `tracks` as a dataset in `directory`, and return the catalog of all of its clips."""
    clips = [
        Clip(
            name=f"c{index}",
            label=labels[index] if labels else "a",
            split="train",
            source=sources[index] if sources else f"c{index}",
            keypoints=track.astype(np.float32),
        )
        for index, track in enumerate(tracks)
    ]
    dataset = write_dataset(directory, clips)
    return BankCatalog(
        directory=dataset.directory,
        records=dataset.records,
        context_length=context_length,
        segment_length=2,
        motion=MotionSettings(coordinate_frame, unit=4),
        examples=ExampleSettings(**example_settings),
    )


def build_long_clip_catalog(directory, offset=0):
    """Build a catalog in which one clip holds most entries, with `offset` added to all joints."""
    rng = np.random.default_rng(0)
    long_track = rng.normal(0, 0.01, (5000, 4, 2))
    tracks = [rng.normal(0, 0.01, (6, 4, 2)), long_track, *rng.normal(0, 1, (200, 12, 4, 2))]
    return build_catalog(directory, [track + offset for track in tracks])


def build_entry_table(catalog):
    """Enumerate the entries of `catalog` without using its window index."""
    window_length = catalog.windows.window_length
    rows = [
        (track[start : start + window_length], record.label, record.source)
        for clip_index, record in enumerate(catalog.records)
        for track in catalog.read_tracks(clip_index)
        for start in range(len(track) - window_length + 1)
    ]
    windows, labels, sources = map(np.array, zip(*rows, strict=True))
    frame = compute_coordinate_frame(windows[:, : catalog.context_length], catalog.motion)
    return EntryTable(frame.to_canonical(windows), labels, sources)


def select_queries(queries, rows):
    """Return the `queries` selected by `rows`."""
    return Queries(queries.past[rows], queries.group[rows], queries.source[rows])


def search_by_brute_force(catalog, table, past, *, label, source, k):
    """Return the top `k` entries of `table` for the context frames `past` [M, J, D]."""
    context_length = catalog.context_length
    joint_count = past.shape[1]
    keys = compute_keys(table.windows[:, :context_length], catalog.motion, catalog.examples)
    query_key = compute_keys(past[None], catalog.motion, catalog.examples)[0].astype(float)
    part_distances = np.square(keys - query_key).sum(-1)
    lag_count = min(context_length - 1, 3)
    is_displacement = np.arange(len(query_key))[::-1] < lag_count * joint_count
    costs = catalog.examples.unknown_cost**2 + np.square(query_key).sum(-1) * is_displacement
    costs = np.where(np.isnan(query_key[:, 0]), 0, costs)
    squared_distances = np.where(np.isnan(part_distances), costs, part_distances).sum(-1).tolist()

    known_counts = (~np.isnan(table.windows[:, context_length - 1, :, 0])).sum(1)
    is_eligible = (known_counts >= max(1, joint_count // 2)) & (table.sources != source)
    is_eligible &= (table.labels == label) | (label is None)
    by_distance = sorted(np.flatnonzero(is_eligible).tolist(), key=squared_distances.__getitem__)
    source_counts = Counter()
    rounds = {}
    for entry in by_distance:
        rounds[entry] = source_counts[table.sources[entry]]
        source_counts[table.sources[entry]] += 1
    top_entries = sorted(by_distance, key=rounds.__getitem__)[:k]
    return [top_entries[rank % len(top_entries)] for rank in range(k)]


def assert_search_is_exact(
    catalog, k, shard_count=1, *, query_count=6, gpu_index=None, uses_labels=True, bank=None
):
    """Compare `bank`, or an in-process bank of `shard_count` shards, with brute force."""
    table = build_entry_table(catalog)
    rows = np.linspace(0, len(table.windows) - 1, query_count).astype(int)
    labels = table.labels[rows].tolist() if uses_labels else [None] * query_count
    sources = table.sources[rows].tolist()
    past = table.windows[rows, : catalog.context_length]
    queries = Queries(past, catalog.get_group_ids(labels), catalog.get_source_ids(sources))
    bank = bank or ShardedBank.load_in_process(catalog, shard_count, gpu_index)
    result = bank.search_examples(queries, k)
    expected = [
        search_by_brute_force(catalog, table, query_past, label=label, source=source, k=k)
        for query_past, label, source in zip(past, labels, sources, strict=True)
    ]
    assert result.entries.tolist() == expected
    assert not (table.sources[result.entries] == table.sources[rows, None]).any()
    np.testing.assert_array_equal(result.windows, table.windows[result.entries])
    unbatched_result = bank.search_examples(select_queries(queries, [0]), k)
    assert unbatched_result.entries[0].tolist() == expected[0]
