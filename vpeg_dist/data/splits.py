"""Selection of clips by source, in a hash order that is independent of the other clips."""

import math
from collections import defaultdict
from collections.abc import Sequence

from vpeg_dist.data.dataset import ClipRecord
from vpeg_dist.storage.hashing import compute_digest

# Changing the salt changes the validation clips of every dataset.
VALIDATION_SALT = "validation"
# A clip never retrieves examples from its own source, so a class needs two sources to train.
MIN_TRAINING_SOURCE_COUNT = 2


def shuffle_sources(records: Sequence[ClipRecord], salt: object) -> dict[str, list[str]]:
    """Return the sources of each class in `records`, sorted by the hash of `salt` and name."""
    sources_by_label = defaultdict(set)
    for record in records:
        sources_by_label[record.label].add(record.source)
    return {
        label: sorted(sources, key=lambda source: compute_digest(salt, source))
        for label, sources in sources_by_label.items()
    }


def split_validation(
    records: Sequence[ClipRecord], fraction: float
) -> tuple[list[ClipRecord], list[ClipRecord]]:
    """Split `records` by source, holding out `fraction` of each class's sources for validation.

    The split is independent of the run's seed, so all runs on one dataset are comparable. Each
    class keeps `MIN_TRAINING_SOURCE_COUNT` sources for training.

    Returns:
        The training records and the validation records.
    """
    validation_sources: set[str] = set()
    for sources in shuffle_sources(records, VALIDATION_SALT).values():
        max_count = max(0, len(sources) - MIN_TRAINING_SOURCE_COUNT)
        validation_count = min(math.ceil(fraction * len(sources)), max_count)
        validation_sources.update(sources[:validation_count])
    training_records = [record for record in records if record.source not in validation_sources]
    validation_records = [record for record in records if record.source in validation_sources]
    return training_records, validation_records


def select_first_sources(
    records: Sequence[ClipRecord], source_count: int, seed: int
) -> list[ClipRecord]:
    """Return the `records` of `source_count` random sources per class.

    For one `seed`, a larger `source_count` selects a superset.
    """
    selected_sources = {
        source
        for sources in shuffle_sources(records, seed).values()
        for source in sources[:source_count]
    }
    return [record for record in records if record.source in selected_sources]
