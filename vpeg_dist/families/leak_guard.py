"""The guard against scoring a model on clips that it trained on, or holds in its bank."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vpeg_dist.data.dataset import ClipRecord, Dataset
from vpeg_dist.data.provenance import get_provenance
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.utils.errors import VpegError

if TYPE_CHECKING:
    from vpeg_dist.families.model import TrainedModel


class SeenClip(NamedTuple):
    """A row of a card's `provenance["clips"]`. The field order is part of the model format."""

    content_hash: str
    identity_hash: str  # Finds the clip in a bank, whose content hashes are those of features.
    file_hash: str
    group: str


def collect_provenance(dataset: Dataset, records: list[ClipRecord]) -> dict[str, Any]:
    """Return what identifies `records` under any import settings, for a model's card."""
    clips = _describe_clips(dataset, list(dict.fromkeys(records)), read_sources=False)
    return {"clips": [list(clip) for clip in clips]}


def require_unseen_clips(
    model: TrainedModel, dataset: Dataset, test_records: list[ClipRecord]
) -> None:
    """Raise `VpegError` if `model` has seen any of the `test_records` of `dataset`.

    A clip counts as seen if it shares its content, source file or group with a clip that the model
    trained on or has in its current bank.
    """
    # The splits of the training dataset are disjoint, so its source files need not be read.
    read_sources = dataset.fingerprint != model.card.data_fingerprint
    seen_clips = _list_seen_clips(model, read_sources)
    content_hashes = {
        *model.card.seen,
        *(record.content for record in model.bank_records),
        *(clip.content_hash for clip in seen_clips),
    }
    _reject_leaks(
        [record.name for record in test_records if record.content in content_hashes],
        "are identical to",
    )
    file_hashes = {clip.file_hash for clip in seen_clips} - {""}
    groups = {clip.group for clip in seen_clips} - {""}
    provenance = get_provenance(
        dataset, test_records, read_sources=read_sources and bool(file_hashes)
    )
    test_clips = dict(zip((record.name for record in test_records), provenance, strict=True))
    _reject_leaks(
        [name for name, clip in test_clips.items() if clip.file_hash in file_hashes],
        "come from the same files as",
    )
    if names := [name for name, clip in test_clips.items() if clip.group in groups]:
        _reject_leaks(
            names,
            f"share a group ('{test_clips[names[0]].group}') with",
            " If the groups are unrelated, give them different names.",
        )


def _reject_leaks(names: list[str], relation: str, advice: str = "") -> None:
    """Raise `VpegError` if there are `names` of test clips that have `relation` to seen clips."""
    if names:
        raise VpegError(
            f"{len(names)} test clip(s), such as '{names[0]}', {relation} clips that the model "
            f"trained on or has in its bank. A score on them would be a leak.{advice}"
        )


def _describe_clips(
    dataset: Dataset, records: list[ClipRecord], read_sources: bool
) -> list[SeenClip]:
    provenance = get_provenance(dataset, records, read_sources=read_sources)
    return [
        SeenClip(
            content_hash=record.content,
            identity_hash=compute_digest(record.identity),
            file_hash=clip.file_hash,
            group=clip.group,
        )
        for record, clip in zip(records, provenance, strict=True)
    ]


def _list_seen_clips(model: TrainedModel, read_sources: bool) -> list[SeenClip]:
    """Return the training clips of `model`, and the clips of its stored bank that it still uses."""
    content_hashes = set(model.card.seen)
    bank_identities = {compute_digest(record.identity) for record in model.bank_records}

    def is_seen(content_hash: str, identity_hash: str) -> bool:
        return content_hash in content_hashes or identity_hash in bank_identities

    clips = [SeenClip._make(row) for row in model.card.provenance.get("clips", ())]
    clips = [clip for clip in clips if is_seen(clip.content_hash, clip.identity_hash)]
    # Models and datasets of release 0.1.0 have no file hashes.
    needs_sources = read_sources and not any(clip.file_hash for clip in clips)
    if needs_sources and (dataset := _open_training_dataset(model)) is not None:
        records = [
            record
            for record in dataset.records
            if is_seen(record.content, compute_digest(record.identity))
        ]
        clips += _describe_clips(dataset, records, read_sources=True)
    return clips


def _open_training_dataset(model: TrainedModel) -> Dataset | None:
    """Return the dataset at the model's `data` setting, if that is a readable local directory."""
    directory = model.settings.data
    try:
        return Dataset(directory) if directory and Path(directory).expanduser().is_dir() else None
    except VpegError, OSError:
        return None
