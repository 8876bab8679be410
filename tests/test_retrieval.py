"""Example retrieval, compared with a brute-force reference."""

import tempfile
from dataclasses import replace
from pathlib import Path

import faiss
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import generate_pose_track
from support.retrieval import (
    assert_search_is_exact,
    build_catalog,
    build_entry_table,
    build_long_clip_catalog,
    select_queries,
)

from vpeg_dist import VpegError
from vpeg_dist.retrieval.bank import ShardedBank
from vpeg_dist.retrieval.catalog import ANY_ID, Queries
from vpeg_dist.retrieval.geometry import compute_coordinate_frame


@given(
    seed=st.integers(0, 10**6),
    clip_count=st.integers(8, 40),
    k=st.integers(1, 25),
    shard_count=st.integers(1, 5),
    has_unknown_joints=st.booleans(),
    uses_labels=st.booleans(),
    key=st.sampled_from(["state", "differences"]),
)
def test_sharded_search_equals_brute_force_with_ties(
    seed, clip_count, k, shard_count, has_unknown_joints, uses_labels, key
):
    rng = np.random.default_rng(seed)
    tracks = [
        rng.integers(0, 2, (rng.integers(6, 25), 3, 2)).astype(float) for _ in range(clip_count)
    ]
    for track in tracks:
        track[:, 1:][rng.random((len(track), 2)) < 0.2 * has_unknown_joints] = np.nan
    labels = ["ab"[index % 2] for index in range(clip_count)]
    sources = [f"person{index // 3}" for index in range(clip_count)]  # Each spans both classes.
    with tempfile.TemporaryDirectory() as directory:
        catalog = build_catalog(
            Path(directory) / "bank", tracks, labels=labels, sources=sources, key=key
        )
        assert_search_is_exact(catalog, k=k, shard_count=shard_count, uses_labels=uses_labels)


@pytest.mark.parametrize(("shard_count", "offset"), [(1, 0), (3, 0), (2, 4000)])
def test_search_is_exact_when_one_clip_holds_most_entries(tmp_path, shard_count, offset):
    catalog = build_long_clip_catalog(tmp_path / "bank", offset)
    assert_search_is_exact(catalog, k=5, shard_count=shard_count)


@pytest.mark.gpu
@pytest.mark.parametrize("shard_count", [1, 2])
def test_gpu_shards_equal_brute_force(tmp_path, shard_count):
    if not faiss.get_num_gpus():
        pytest.skip("needs the faiss-gpu wheel")
    catalog = build_long_clip_catalog(tmp_path / "bank")
    assert_search_is_exact(catalog, k=5, shard_count=shard_count, gpu_index=0)


@pytest.mark.parametrize("has_integer_coordinates", [True, False])
def test_search_is_exact_for_large_bank_of_low_dimensional_keys(tmp_path, has_integer_coordinates):
    tracks = np.random.default_rng(0).normal(0, 3, (300, 80, 1, 2))
    if has_integer_coordinates:
        tracks = tracks.round()
    catalog = build_catalog(tmp_path / "bank", tracks, lags=[1], lag_weights=[2])
    assert_search_is_exact(catalog, k=20, query_count=30)


def test_search_is_exact_for_mirrored_poses_with_unknown_joints(tmp_path):
    rng = np.random.default_rng(0)
    tracks = [generate_pose_track("kick", rng) for _ in range(60)]
    catalog = build_catalog(
        tmp_path / "bank", tracks, context_length=5, coordinate_frame="body", mirror=True
    )
    assert_search_is_exact(catalog, k=8, shard_count=2)


def test_body_frame_search_is_invariant_to_translation_and_scale(tmp_path):
    tracks = np.random.default_rng(0).normal(0, 20, (9, 10, 13, 2))
    catalog = build_catalog(tmp_path / "bank", tracks, coordinate_frame="body")
    past = (tracks[4:5, 2:5] * 3 + 500).astype(np.float32)
    canonical_past = compute_coordinate_frame(past, catalog.motion).to_canonical(past)
    queries = Queries(canonical_past, group=np.array([ANY_ID]), source=np.array([ANY_ID]))
    result = ShardedBank.load_in_process(catalog).search_examples(queries, 1)
    location = catalog.windows.locate_windows(result.entries[0])
    assert (location.clip, location.start) == (4, 2)
    assert result.distances[0, 0] < 1e-4


@pytest.fixture
def small_catalog(tmp_path):
    return build_catalog(tmp_path / "bank", np.random.default_rng(0).normal(size=(5, 9, 2, 2)))


def build_queries_for_all_entries(catalog):
    table = build_entry_table(catalog)
    return Queries(
        past=table.windows[:, : catalog.context_length],
        group=np.zeros(len(table.windows), int),
        source=catalog.get_source_ids(table.sources.tolist()),
    )


def test_cached_search_equals_uncached_search_as_k_changes(small_catalog):
    queries = build_queries_for_all_entries(small_catalog)
    bank = ShardedBank.load_in_process(small_catalog, shard_count=2)
    for k in (3, 7, 2):
        cached_entries = bank.search_examples(queries, k, training=True).entries
        assert cached_entries.tolist() == bank.search_examples(queries, k).entries.tolist()


def test_random_examples_exclude_query_source_and_ignore_shard_count(small_catalog):
    queries = build_queries_for_all_entries(small_catalog)
    sources = build_entry_table(small_catalog).sources
    bank = ShardedBank.load_in_process(small_catalog, shard_count=2)
    entries = bank.draw_random_examples(queries, 30, seed=0).entries
    assert not (sources[entries] == sources[:, None]).any()
    assert len(np.unique(entries)) == len(sources)
    single_shard_bank = ShardedBank.load_in_process(small_catalog)
    expected = single_shard_bank.draw_random_examples(queries, 30, seed=0).entries
    assert entries.tolist() == expected.tolist()


def test_catalog_rejects_clips_shorter_than_window(tmp_path):
    with pytest.raises(VpegError, match="needs 5 frames, and its longest clip has 4"):
        build_catalog(tmp_path / "bank", np.zeros((2, 4, 1, 2)))


def test_search_fails_when_bank_holds_only_query_source(tmp_path):
    catalog = build_catalog(tmp_path / "bank", np.ones((1, 9, 1, 2)))
    queries = Queries(np.ones((1, 3, 1, 2), np.float32), np.zeros(1, int), np.zeros(1, int))
    with pytest.raises(VpegError, match="own source"):
        ShardedBank.load_in_process(catalog).search_examples(queries, 2)


@pytest.mark.parametrize(
    ("unknown_fraction", "has_varying_scale"), [(0, False), (0.05, False), (0, True)]
)
def test_approximate_index_attains_reported_recall(tmp_path, unknown_fraction, has_varying_scale):
    rng = np.random.default_rng(0)
    tracks = np.sin(rng.uniform(0, 50, (220, 100, 3))) @ rng.normal(size=(3, 12))
    tracks = tracks.reshape(220, 100, 6, 2)
    if has_varying_scale:  # Product quantization cannot distinguish the many near-static clips.
        scales = np.geomspace(0.002, 1, 220)[:, None, None, None]
        tracks = scales * rng.normal(size=(220, 100, 12, 2))
    tracks[rng.random(tracks.shape[:3]) < unknown_fraction] = np.nan
    catalog = build_catalog(tmp_path / "bank", tracks, lags=[1], lag_weights=[0.3], recall=0.9)
    approximate_bank = ShardedBank.load_in_process(catalog)
    exact_catalog = replace(catalog, examples=replace(catalog.examples, recall=1))
    exact_bank = ShardedBank.load_in_process(exact_catalog)
    queries = Queries(
        past=(tracks[:60, 7:10].astype(np.float32) - 4) / 4,
        group=np.zeros(60, int),
        source=catalog.get_source_ids([f"c{index}" for index in range(60)]),
    )
    entries = approximate_bank.search_examples(queries, 20).entries
    exact_entries = exact_bank.search_examples(queries, 20).entries
    recall = np.mean(list(map(np.isin, exact_entries, entries, strict=True)))
    assert 0.88 < approximate_bank.measure_recall() < 1 == exact_bank.measure_recall()
    assert recall == pytest.approx(approximate_bank.measure_recall(), abs=0.06)
    assert (catalog.windows.locate_windows(entries).clip != np.arange(60)[:, None]).all()
    unbatched_result = approximate_bank.search_examples(select_queries(queries, [5]), 20)
    np.testing.assert_array_equal(unbatched_result.entries, entries[5:6])
