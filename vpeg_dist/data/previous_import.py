"""The splits of the dataset that an import replaces, which the new dataset keeps."""

import logging
from dataclasses import dataclass
from pathlib import Path

from vpeg_dist.data.clip import EncodedClip
from vpeg_dist.data.dataset import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    ClipRecord,
    read_clip_table,
    read_provenance_table,
)
from vpeg_dist.storage.files import read_versioned_json
from vpeg_dist.utils.errors import VpegError

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class PreviousImport:
    """The clip table of the dataset in `directory`."""

    directory: Path
    records: list[ClipRecord]
    file_hashes: dict[str, str]  # By clip name. Empty if the dataset stores no provenance.

    @property
    def split_by_source(self) -> dict[str, str]:
        """The split of each source."""
        return {record.source: record.split for record in self.records}

    def restore_splits(self, clips: list[EncodedClip]) -> None:
        """Give each of `clips` that was imported before, and has no split, its previous split.

        A split that the source states takes precedence, unless clips are also added: an addition
        can change the meaning of the other splits, as a `test` directory does for `val`.
        """
        previous_splits = self._find_splits(clips)
        moved_clips = [
            clip
            for clip, split in zip(clips, previous_splits, strict=True)
            if split and clip.split and split != clip.split
        ]
        if moved_clips:
            description = (
                f"{len(moved_clips)} clip(s) of {self.directory} to the other split, such as "
                f"'{moved_clips[0].name}' to {moved_clips[0].split}"
            )
            if not all(previous_splits):
                raise VpegError(
                    f"out: the source adds clips, and would also move {description}. Restore "
                    "their splits, or import into a new directory."
                )
            logger.warning("The source moves %s.", description)
        for clip, split in zip(clips, previous_splits, strict=True):
            clip.split = clip.split or split

    def _find_splits(self, clips: list[EncodedClip]) -> list[str]:
        """Return the previous split of each of `clips`, or "" for a new clip."""
        by_name = {record.name: record.split for record in self.records}
        by_content = {record.content: record.split for record in self.records}
        by_file = {value: by_name[name] for name, value in self.file_hashes.items() if value}
        # Content precedes the name, because an inserted file can renumber the others.
        return [
            by_content.get(clip.content_hash)
            or by_file.get(clip.provenance.file_hash if clip.provenance else "")
            or by_name.get(clip.name, "")
            for clip in clips
        ]


def read_previous_import(directory: Path) -> PreviousImport | None:
    """Read the tables in `directory`, if it has a dataset. Its shards may be damaged."""
    if not (directory / MANIFEST_NAME).is_file():
        return None
    manifest = read_versioned_json(directory / MANIFEST_NAME, FORMAT_VERSION)
    try:
        records = read_clip_table(directory, manifest)
        provenance = read_provenance_table(directory, manifest) or {}
    except VpegError as error:
        raise VpegError(
            f"out: {error} The splits of its clips cannot be kept. Choose an empty directory."
        ) from None
    file_hashes = {name: clip.file_hash for name, clip in provenance.items()}
    return PreviousImport(directory=directory, records=records, file_hashes=file_hashes)
