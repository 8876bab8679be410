"""Checks, before any stage runs, that clips can be scored and that their banks have examples.

Learnt features are defined in every frame, so only clip lengths matter for them. Given keypoints
are read, and each check stops at the first clips that satisfy it.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.dataset import ClipRecord, Dataset, read_clip
from vpeg_dist.data.splits import MIN_TRAINING_SOURCE_COUNT
from vpeg_dist.data.windows import resample_track
from vpeg_dist.families.selection import ClipSelection
from vpeg_dist.families.video.evaluation.methods import get_baseline_segment_length
from vpeg_dist.families.video.evaluation.metrics import MIN_JOINT_COUNT
from vpeg_dist.families.video.evaluation.windows import extract_windows
from vpeg_dist.families.video.inference.builders import build_inference_predictor
from vpeg_dist.families.video.predictors.base import PredictorDimensions
from vpeg_dist.retrieval.geometry import compute_coordinate_frame, has_enough_joints
from vpeg_dist.utils.errors import VpegError, require

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class BankClips:
    """The clips of a bank, and the shape of the windows that it indexes."""

    settings: TrainSettings
    directory: Path
    records: list[ClipRecord]
    context_length: int
    segment_length: int
    speed: float = 1.0

    @property
    def window_description(self) -> str:
        """A noun phrase for a window that the bank can index."""
        description = f"window of {self.context_length + self.segment_length} frames"
        if self.settings.features.kind == "given":
            description += " with at least half of its joints visible and a defined scale"
        return description

    def find_sources(self, records: Iterable[ClipRecord], max_count: int) -> list[str]:
        """Return up to `max_count` sources of `records` that have a usable window."""
        return list(islice(self._iterate_usable_sources(records), max_count))

    def _iterate_usable_sources(self, records: Iterable[ClipRecord]) -> Iterator[str]:
        found_sources = set()
        for record in records:
            if record.source not in found_sources and self._has_usable_window(record):
                found_sources.add(record.source)
                yield record.source

    def _has_usable_window(self, record: ClipRecord) -> bool:
        frame_count = int((record.length - 1) / self.speed) + 1
        if frame_count < self.context_length + self.segment_length:
            return False
        if self.settings.features.kind != "given":
            return True
        track = resample_track(read_clip(self.directory, record).arrays["keypoints"], self.speed)
        contexts = sliding_window_view(track[: -self.segment_length], self.context_length, axis=0)
        past = np.moveaxis(contexts, -1, 1)
        unit = compute_coordinate_frame(past, self.settings.motion).unit
        return bool((has_enough_joints(past) & ~np.isnan(unit)).any())


def build_bank_clips(
    settings: TrainSettings, directory: Path, records: list[ClipRecord]
) -> BankClips:
    """Describe the bank of `records` that the predictor of `settings` searches."""
    return BankClips(
        settings=settings,
        directory=directory,
        records=records,
        context_length=settings.resolved_protocol.context,
        segment_length=settings.segment_length,
    )


def has_scorable_window(protocol: Protocol, dataset: Dataset, records: list[ClipRecord]) -> bool:
    """Return whether `protocol` scores at least one window of `records`."""
    records = [record for record in records if record.length >= protocol.window_length]
    if protocol.scores_pixels:
        return bool(records)
    return next(extract_windows(map(dataset.read_clip, records), protocol, None), None) is not None


def validate_training_clips(
    settings: TrainSettings, dataset: Dataset, clips: ClipSelection
) -> None:
    """Raise `VpegError` if training or validating a predictor of motion features would fail."""
    build_bank = partial(build_bank_clips, settings, dataset.directory)
    training_bank = replace(build_bank(clips.training), speed=min(settings.augment.speeds))
    require(
        training_bank.find_sources(clips.training, 1),
        f"classes.train: no training clip of {', '.join(clips.classes)} has a "
        f"{training_bank.window_description}.",
    )
    sparse_classes = _find_sparse_classes(training_bank)
    unserved_classes = _find_unserved_classes(
        build_bank(clips.validation_bank),
        protocol=settings.resolved_protocol,
        dataset=dataset,
        queries=clips.validation,
    )
    if not (sparse_classes or unserved_classes) or not _uses_examples(settings, dataset, clips):
        return
    message = (
        f"classes.train: fewer than {MIN_TRAINING_SOURCE_COUNT} training sources of "
        f"{', '.join(sparse_classes)} have a {training_bank.window_description}, and a clip never "
        "retrieves examples from its own source."
    )
    advice = " examples.same_class=false searches all classes." * settings.examples.same_class
    require(sparse_classes != clips.classes, f"{message} Add clips.{advice}")
    if sparse_classes:
        logger.warning("%s These classes contribute no loss to the predictor.", message)
    key = "validation.share" if settings.validation.classes is None else "validation.classes"
    require(
        not unserved_classes,
        f"{key}: the validation clips of {', '.join(unserved_classes)} have no examples, because "
        f"no other source in their bank has a {training_bank.window_description}. Add clips, or "
        f"change {key}.{advice}",
    )


def validate_test_clips(
    bank: BankClips,
    *,
    protocol: Protocol,
    dataset: Dataset,
    records: list[ClipRecord],
    bank_classes: Collection[str] | None,
) -> None:
    """Raise `VpegError` unless the model and the baselines can be scored on `records`.

    Args:
        bank: The model's bank.
        protocol: The protocol of the test.
        dataset: The dataset that holds `records`.
        records: The clips to score.
        bank_classes: The value of `classes.bank`. A test class that it omits searches all of the
            bank. If it is None, the bank must have every test class.
    """
    test_classes = sorted({record.label for record in records})
    require(
        has_scorable_window(protocol, dataset, records),
        f"classes.test: no clip of {', '.join(test_classes)} can be scored under {protocol.name}. "
        f"A window needs {MIN_JOINT_COUNT} visible joints (all, if there are fewer) at more than "
        "one position in its last context frame, and one of them visible in its future.",
    )
    bank_groups = _group_by_class(bank.records)
    empty_classes = [
        name for name in bank_classes or () if not bank.find_sources(bank_groups[name], 1)
    ]
    require(
        not empty_classes,
        f"classes.bank: no training clip of {', '.join(empty_classes)} has a "
        f"{bank.window_description}.",
    )
    searched_classes = test_classes if bank.settings.examples.same_class else []
    baseline_bank = replace(
        bank,
        context_length=protocol.context,
        segment_length=get_baseline_segment_length(bank.records, protocol, searched_classes),
    )
    pooled_classes = set(test_classes) - set(bank_classes or test_classes)
    for searched_bank in (bank, baseline_bank):
        unserved_classes = _find_unserved_classes(
            searched_bank,
            protocol=protocol,
            dataset=dataset,
            queries=records,
            pooled_classes=pooled_classes,
        )
        if unserved_classes:
            raise VpegError(
                f"classes.test: the example bank has no examples for {', '.join(unserved_classes)}"
                f": it needs a {searched_bank.window_description}, in a training clip of that "
                "class from another source than the scored clip. Add clips, or choose other "
                "classes with classes.test or classes.bank."
            )


def _group_by_class(records: list[ClipRecord]) -> defaultdict[str, list[ClipRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.label].append(record)
    return groups


def _find_sparse_classes(bank: BankClips) -> list[str]:
    """Return the classes whose clips cannot retrieve examples from the training `bank`."""
    groups = _group_by_class(bank.records)
    sparse_classes = []
    for name in sorted(groups):
        candidates = groups[name] if bank.settings.examples.same_class else bank.records
        sources = bank.find_sources(candidates, MIN_TRAINING_SOURCE_COUNT)
        if len(sources) < MIN_TRAINING_SOURCE_COUNT:
            sparse_classes.append(name)
    return sparse_classes


def _find_unserved_classes(
    bank: BankClips,
    *,
    protocol: Protocol,
    dataset: Dataset,
    queries: list[ClipRecord],
    pooled_classes: Collection[str] = (),
) -> list[str]:
    """Return the classes of `queries` with a scorable window for which `bank` has no example."""
    bank_groups = _group_by_class(bank.records)
    unserved_classes = []
    for name, class_queries in sorted(_group_by_class(queries).items()):
        is_pooled = name in pooled_classes or not bank.settings.examples.same_class
        # Retrieval excludes the query's source, so any query is served by one of two sources.
        sources = set(bank.find_sources(bank.records if is_pooled else bank_groups[name], 2))
        unserved_queries = [record for record in class_queries if sources <= {record.source}]
        if has_scorable_window(protocol, dataset, unserved_queries):
            unserved_classes.append(name)
    return unserved_classes


def _uses_examples(settings: TrainSettings, dataset: Dataset, clips: ClipSelection) -> bool:
    """Return whether the predictor retrieves examples, which only an instance of it declares."""
    joint_count, coordinate_count = settings.features.points, 2
    if settings.features.kind == "given":
        joint_count, coordinate_count = dataset.shapes["keypoints"]
    dimensions = PredictorDimensions(
        context_length=settings.resolved_protocol.context,
        segment_length=settings.segment_length,
        joint_count=joint_count,
        coordinate_count=coordinate_count,
        example_count=settings.examples.k,
        sample_count=settings.samples.n,
        class_count=len(clips.classes),
    )
    return build_inference_predictor(settings, dimensions).example_count > 0
