"""Assignment of clips to training, validation, the bank and the test, under the no-leak rules."""

from dataclasses import dataclass

from vpeg_dist.config.schema import EvaluationClasses, TrainSettings
from vpeg_dist.data.dataset import ClipRecord, Dataset
from vpeg_dist.data.splits import split_validation
from vpeg_dist.families.base import EvaluationWindows
from vpeg_dist.families.registry import get_family
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.utils.errors import require

SHORTER_WINDOW_ADVICE = "Lower context or horizon."


@dataclass(kw_only=True)
class ClipSelection:
    """The clips of a run. Only `training` affects weights, and only `validation` model choice."""

    classes: list[str]  # The classes of `training`.
    training: list[ClipRecord]
    validation: list[ClipRecord]
    validation_bank: list[ClipRecord]  # Supplies the examples of the validation clips.
    bank: list[ClipRecord]  # Stored with the trained model.
    test: list[ClipRecord]
    validation_window_limit: int | None = None  # Per clip. None if it excludes no window.


def select_clips(
    settings: TrainSettings, dataset: Dataset, holds_out_whole_share: bool = False
) -> ClipSelection:
    """Apply `settings` to `dataset`, raising `VpegError` for whatever would fail a later stage.

    Args:
        holds_out_whole_share: Also exclude from training the sources in `validation.share` that
            `validation.clips` leaves unscored. Runs and studies that release 0.1.0 began need
            this, because their checkpoints were trained without those sources.
    """
    family = get_family(settings)
    family.validate_dataset(settings, dataset)
    train_classes = dataset.resolve_classes("classes.train", settings.classes.train)
    windows = EvaluationWindows(
        family.get_objective(settings).protocol, family.get_window_length(settings)
    )
    if settings.validation.classes is None:
        records = dataset.select_records("train", train_classes)
        training, candidates = split_validation(records, settings.validation.share)
        validation = _select_validation(candidates, windows, settings.validation.clips)
        if len(candidates) > settings.validation.clips and not holds_out_whole_share:
            validation_sources = {record.source for record in validation}
            training = [record for record in records if record.source not in validation_sources]
        validation_bank = training
    else:
        held_out = dataset.resolve_classes("validation.classes", settings.validation.classes)
        require(
            set(held_out) < set(train_classes),
            f"validation.classes: must be some, but not all, of {', '.join(train_classes)}.",
        )
        remaining = [name for name in train_classes if name not in held_out]
        training = dataset.select_records("train", remaining)
        validation_bank = dataset.select_records("train", held_out)
        validation = _select_validation(validation_bank, windows, settings.validation.clips)
    require(
        training, f"classes.train: {', '.join(train_classes)} have no clips in the training split."
    )
    require_clip_length(
        "training", training, family.get_training_window_length(settings), SHORTER_WINDOW_ADVICE
    )
    test, bank = select_test_and_bank(
        dataset, settings.classes, default_classes=train_classes, windows=windows
    )
    clips = ClipSelection(
        classes=sorted({record.label for record in training}),
        training=training,
        validation=validation,
        validation_bank=validation_bank,
        bank=bank,
        test=test,
        validation_window_limit=family.get_validation_window_limit(settings, validation),
    )
    family.validate_clips(settings, dataset, clips)
    return clips


def _select_validation(
    candidates: list[ClipRecord], windows: EvaluationWindows, max_count: int
) -> list[ClipRecord]:
    """Return up to `max_count` of `candidates` that hold a whole window, by the hash of a name."""
    records = [record for record in candidates if record.length >= windows.window_length]
    return sorted(records, key=lambda record: compute_digest(record.name))[:max_count]


def select_test_and_bank(
    dataset: Dataset,
    classes: EvaluationClasses,
    *,
    default_classes: list[str],
    windows: EvaluationWindows,
) -> tuple[list[ClipRecord], list[ClipRecord]]:
    """Return the test clips that hold a whole window, and the training clips that guide them."""
    test_classes = dataset.resolve_classes(
        "classes.test", default_classes if classes.test is None else classes.test
    )
    bank_classes = dataset.resolve_classes(
        "classes.bank", test_classes if classes.bank is None else classes.bank
    )
    test = dataset.select_records("test", test_classes)
    require(test, f"classes.test: {', '.join(test_classes)} have no clips in the test split.")
    advice = f"They cannot be scored under {windows.protocol_name}."
    require_clip_length("test", test, windows.window_length, advice)
    scorable = [record for record in test if record.length >= windows.window_length]
    return scorable, dataset.select_records("train", bank_classes)


def require_clip_length(
    role: str, records: list[ClipRecord], window_length: int, advice: str
) -> None:
    """Raise `VpegError`, ending with `advice`, unless some clip has `window_length` frames."""
    max_length = max(record.length for record in records)
    require(
        max_length >= window_length,
        f"The {role} clips are all too short: a window needs {window_length} frames, and the "
        f"longest has {max_length}. {advice}",
    )
