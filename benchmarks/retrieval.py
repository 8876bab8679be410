"""Exact search with source exclusion, compared with FAISS calls that provide neither."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import faiss
import numpy as np

from benchmarks.synthetic import write_pose_dataset
from benchmarks.timing import BenchmarkRow, measure_seconds
from vpeg_dist.config.retrieval import ExampleSettings, MotionSettings
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.distributed.plan import plan_resources
from vpeg_dist.retrieval.bank import ShardedBank
from vpeg_dist.retrieval.catalog import BankCatalog, Queries
from vpeg_dist.retrieval.keys import compute_keys

QUERY_COUNT = 64
DEFAULT_BLAS_THRESHOLD = 128_000  # The default of FAISS's distance_compute_blas_threshold.
PAPER_EXAMPLE_SETTINGS = ExampleSettings(k=5, key="differences")


def build_catalog(
    dataset: Dataset,
    examples: ExampleSettings,
    *,
    context_length: int = 5,
    coordinate_frame: str = "body",
) -> BankCatalog:
    """Return the catalog of the training clips of `dataset`, with one future frame per window."""
    return BankCatalog(
        directory=dataset.directory,
        records=dataset.select_records("train"),
        context_length=context_length,
        segment_length=1,
        motion=MotionSettings(frame=coordinate_frame),
        examples=examples,
    )


def build_queries(bank: ShardedBank, query_count: int) -> Queries:
    """Return `query_count` evenly spaced windows of `bank`, each excluding its source."""
    catalog = bank.catalog
    entries = np.linspace(0, len(catalog.windows) - 1, query_count).astype(int)
    return Queries(
        past=bank.gather_windows(entries)[:, : catalog.context_length],
        group=np.zeros(query_count, int),
        source=catalog.clip_sources[catalog.windows.locate_windows(entries).clip],
    )


def compute_flat_keys(catalog: BankCatalog, past: np.ndarray) -> np.ndarray:
    return compute_keys(past, catalog.motion, catalog.examples).reshape(len(past), -1)


def search_flat_index(index: faiss.Index, keys: np.ndarray, *, k: int, blas_threshold: int) -> None:
    faiss.cvar.distance_compute_blas_threshold = blas_threshold
    index.search(keys, k)


def benchmark_index_actor(
    name: str, catalog: BankCatalog, executor: RayExecutor
) -> Iterator[BenchmarkRow]:
    local_bank = ShardedBank.load_in_process(catalog)
    entry_keys = compute_flat_keys(catalog, build_queries(local_bank, len(catalog.windows)).past)
    index = faiss.IndexFlatL2(entry_keys.shape[1])
    index.add(entry_keys)
    queries = build_queries(local_bank, QUERY_COUNT)
    query_keys = compute_flat_keys(catalog, queries.past)
    search_reference = partial(search_flat_index, index, query_keys, k=catalog.examples.k)
    actor_seconds, default_seconds, tuned_seconds = measure_seconds(
        partial(executor.open_bank(catalog).search_examples, queries, catalog.examples.k),
        partial(search_reference, blas_threshold=DEFAULT_BLAS_THRESHOLD),
        partial(search_reference, blas_threshold=1),
        repeat_count=9,
    )
    references = {"stock IndexFlatL2": default_seconds, "tuned IndexFlatL2": tuned_seconds}
    for reference_name, reference_seconds in references.items():
        yield BenchmarkRow(
            name=f"{QUERY_COUNT} queries by actor, {name}",
            seconds=actor_seconds,
            reference_name=reference_name,
            reference_seconds=reference_seconds,
        )


def scan_in_python(tracks: list[np.ndarray], query_pose: np.ndarray) -> list[tuple[float, int]]:
    """Rank `tracks` by their nearest centered pose and keep five, as the authors' code does."""
    distances = [
        min(np.abs(pose - pose.mean(0) - query_pose).mean() for pose in track) for track in tracks
    ]
    return sorted(zip(distances, range(len(tracks)), strict=True))[:5]


def benchmark_single_query(directory: Path) -> BenchmarkRow:
    clip_count = 104
    call_count = 20
    dataset = write_pose_dataset(directory, clip_count, frame_count=135)
    catalog = build_catalog(dataset, ExampleSettings())
    bank = ShardedBank.load_in_process(catalog)
    tracks = [np.nan_to_num(catalog.read_tracks(index)[0]) for index in range(clip_count)]
    first_track = tracks[0]
    query = build_queries(bank, 1)
    total_seconds, scan_seconds = measure_seconds(
        lambda: [bank.search_examples(query, 5) for _ in range(call_count)],
        partial(scan_in_python, tracks, query_pose=first_track[0]),
    )
    return BenchmarkRow(
        name=f"one query in process, {len(catalog.windows):,} poses",
        seconds=total_seconds / call_count,
        reference_name="Python scan",
        reference_seconds=scan_seconds,
    )


def benchmark_approximate_search(catalog: BankCatalog) -> BenchmarkRow:
    """Compare search at `examples.recall=0.95` with exact search, on the bank of `catalog`."""
    k = 20
    query_count = 4 * QUERY_COUNT
    approximate_catalog = replace(catalog, examples=replace(catalog.examples, recall=0.95))
    approximate_bank = ShardedBank.load_in_process(approximate_catalog)
    exact_bank = ShardedBank.load_in_process(catalog)
    queries = build_queries(approximate_bank, query_count)
    search_approximately = partial(approximate_bank.search_examples, queries, k)
    search_exactly = partial(exact_bank.search_examples, queries, k)
    approximate_seconds, exact_seconds = measure_seconds(
        search_approximately, search_exactly, repeat_count=3
    )
    entry_pairs = zip(search_exactly().entries, search_approximately().entries, strict=True)
    recall = np.mean([np.isin(expected, actual) for expected, actual in entry_pairs])
    return BenchmarkRow(
        name=f"{query_count} approximate queries, {len(catalog.windows):,} x 128, K={k}",
        seconds=approximate_seconds,
        reference_name="exact",
        reference_seconds=exact_seconds,
        note=f"recall {recall:.3f}",
    )


def run_suite(directory: Path) -> Iterator[BenchmarkRow]:
    faiss.omp_set_num_threads(1)  # As in an index actor.
    planner = partial(plan_resources, worker_count=1, batch_size=1, bank_bytes=0)
    with RayExecutor(planner) as executor:
        dataset = write_pose_dataset(
            directory / "wide_keys", 1352, frame_count=38, joint_count=64, unknown_fraction=0
        )
        catalog = build_catalog(dataset, PAPER_EXAMPLE_SETTINGS, context_length=6)
        yield from benchmark_index_actor("43,264 x 640, K=5", catalog, executor)

        dataset = write_pose_dataset(
            directory / "narrow_keys", 2400, frame_count=60, joint_count=1, unknown_fraction=0
        )
        examples = ExampleSettings(k=48, key="state", lags=[1], lag_weights=[6])
        catalog = build_catalog(dataset, examples, coordinate_frame="image")
        yield from benchmark_index_actor("132,000 x 4, K=48", catalog, executor)

    yield benchmark_single_query(directory / "single_class")

    dataset = write_pose_dataset(
        directory / "million", 5000, frame_count=205, joint_count=16, unknown_fraction=0
    )
    yield benchmark_approximate_search(build_catalog(dataset, PAPER_EXAMPLE_SETTINGS))
