"""The importer interface.

To add a source format, subclass `GeneratedImporter`, `FileImporter` or `UserDataImporter`, and add
an `ImporterSpec` to `IMPORTERS`.
"""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from vpeg_dist.config.importers import FileImportSettings, UserDataSettings
from vpeg_dist.data.clip import Clip, EncodedClip, Skeleton
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.duplicates import find_near_duplicates
from vpeg_dist.data.importers.item import ClipContent, SourceItem
from vpeg_dist.data.importers.staging import ItemStager, MapperFactory
from vpeg_dist.data.previous_import import PreviousImport, read_previous_import
from vpeg_dist.data.split_assignment import assign_splits
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.versions import IMPORT_VERSION
from vpeg_dist.storage.workspace import create_lock, get_local_directory
from vpeg_dist.utils.errors import require

logger = logging.getLogger(__name__)


class SourceSettings(Protocol):
    """The field that the settings of every importer have."""

    source: str | None


class Importer[SettingsT: SourceSettings](ABC):
    """Convert the source that `settings` specifies to a dataset."""

    requires_source: ClassVar[bool] = True

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings

    @property
    def source_path(self) -> Path:
        """The `source` setting as a path."""
        return Path(str(self.settings.source))

    def validate_source(self) -> None:
        """Raise `VpegError` if `source` is required but unset, or does not exist."""
        source = self.settings.source
        require(source or not self.requires_source, "source is required. Set source=PATH.")
        if source is not None:
            require(self.source_path.exists(), f"source: {source} does not exist.")

    @abstractmethod
    def import_clips(
        self, output_directory: Path, origin: dict[str, Any], open_mapper: MapperFactory
    ) -> Dataset:
        """Write the source's clips as a dataset.

        Args:
            output_directory: The dataset directory, which is replaced.
            origin: The importer's name and settings, for the manifest.
            open_mapper: Provides the mapper for importers that decode clips independently.
        """


class GeneratedImporter[SettingsT: SourceSettings](Importer[SettingsT]):
    """An importer that computes all clips in one pass, in the calling process."""

    @abstractmethod
    def generate_clips(self) -> Iterator[Clip]:
        """Yield every clip, with its split. A source that was imported before keeps its own."""

    def import_clips(
        self, output_directory: Path, origin: dict[str, Any], open_mapper: MapperFactory
    ) -> Dataset:
        logger.info("Preparing %s.", origin["kind"])
        previous = read_previous_import(output_directory)
        previous_splits = previous.split_by_source if previous else {}
        clips = (
            replace(clip, split=previous_splits.get(clip.source, clip.split))
            for clip in self.generate_clips()
        )
        return write_dataset(output_directory, clips, origin=origin)


class FileImporter[SettingsT: FileImportSettings](Importer[SettingsT]):
    """An importer that decodes each clip independently, so imports are parallel and resumable.

    Instances are pickled and sent to the workers.
    """

    frame_rate: float | None = None  # The result of `resolve_frame_rate`, set before any decoding.

    @abstractmethod
    def list_items(self) -> list[SourceItem]:
        """List the source's clips without decoding their frames."""

    @abstractmethod
    def read_item(self, item: SourceItem) -> ClipContent:
        """Decode `item`, on any worker. Raise `VpegError` if it is unreadable."""

    def resolve_frame_rate(self, items: list[SourceItem]) -> float | None:
        """Return the frame rate of the clips of `items`, or None if they have none."""
        return getattr(self.settings, "fps", None)

    def build_skeleton(self, joint_count: int) -> Skeleton:
        """Return the joint metadata of clips with `joint_count` keypoints. The default is empty."""
        return Skeleton()

    def resolve_splits(self, clips: list[EncodedClip], previous: PreviousImport | None) -> None:
        """Complete and check the splits of `clips`, which replace `previous`, in place.

        By default `list_items` has assigned a published split. It is kept, so that scores compare
        with published ones, and its near-duplicates are logged.
        """
        pairs = [
            f"'{clips[first].name}' and '{clips[second].name}'"
            for first, second in find_near_duplicates(clips)
            if clips[first].split != clips[second].split
        ]
        if pairs:
            logger.warning(
                "The published split has %d pair(s) of near-duplicates in different splits: %s.",
                len(pairs),
                "; ".join(pairs),
            )

    def import_clips(
        self, output_directory: Path, origin: dict[str, Any], open_mapper: MapperFactory
    ) -> Dataset:
        items = self.list_items()
        self.frame_rate = self.resolve_frame_rate(items)
        staging_name = f".{output_directory.name}.work"
        staging_directory = get_local_directory(output_directory).with_name(staging_name)
        stager = ItemStager(
            directory=staging_directory,
            read_item=self.read_item,
            import_key=compute_digest(origin, self.frame_rate, IMPORT_VERSION.key),
        )
        staging_directory.mkdir(parents=True, exist_ok=True)
        with create_lock(staging_directory / "import"):
            previous = read_previous_import(output_directory)
            with open_mapper(items) as mapper:
                clips, skipped = stager.stage_items(items, mapper, self.settings.skip_unreadable)
            self.resolve_splits(clips, previous)
            keypoint_shape = clips[0].shapes.get("keypoints")
            skeleton = self.build_skeleton(keypoint_shape[0]) if keypoint_shape else None
            dataset = write_dataset(
                output_directory,
                clips,
                origin=origin,
                skeleton=skeleton,
                skipped=skipped,
                frame_rate=self.frame_rate,
            )
            shutil.rmtree(staging_directory)
        return dataset


class UserDataImporter[SettingsT: UserDataSettings](FileImporter[SettingsT]):
    """A `FileImporter` whose items without a split get one from `test_share` and `seed`."""

    def resolve_splits(self, clips: list[EncodedClip], previous: PreviousImport | None) -> None:
        assign_splits(
            clips,
            self.settings.test_share,
            self.settings.seed,
            near_duplicates=find_near_duplicates(clips),
            previous=previous,
        )
