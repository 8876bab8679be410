"""The description of retrieved examples that a prediction returns."""

from dataclasses import dataclass

import numpy as np

from vpeg_dist.retrieval.catalog import BankCatalog


@dataclass(kw_only=True)
class RetrievedExamples:
    """The examples retrieved for each clip, nearest first. Every array is [B, K]."""

    clip: np.ndarray
    source: np.ndarray
    label: np.ndarray
    frame: np.ndarray  # The index of the example's first context frame in its clip.
    mirrored: np.ndarray
    distance: np.ndarray


def describe_examples(
    catalog: BankCatalog, entries: np.ndarray, distances: np.ndarray
) -> RetrievedExamples:
    """Resolve the `entries` [B, K] of `catalog` to clips and frames. K is 0 without a bank."""
    location = catalog.windows.locate_windows(entries)
    return RetrievedExamples(
        clip=catalog.record_columns["name"][location.clip],
        source=catalog.record_columns["source"][location.clip],
        label=catalog.record_columns["label"][location.clip],
        frame=location.start,
        mirrored=location.variant % catalog.side_count == 1,
        distance=distances,
    )
