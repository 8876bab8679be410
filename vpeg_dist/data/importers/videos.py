"""Importer for users' video files and image sequences."""

from dataclasses import replace

from vpeg_dist.config.importers import VideoSettings
from vpeg_dist.data.importers.base import UserDataImporter
from vpeg_dist.data.importers.item import ClipContent, SourceItem
from vpeg_dist.data.importers.layout import find_items
from vpeg_dist.data.media.decoding import VIDEO_SUFFIXES
from vpeg_dist.data.media.frames import read_frames
from vpeg_dist.data.media.image_sequences import IMAGE_SUFFIXES
from vpeg_dist.data.media.timing import find_common_frame_rate


class VideoImporter(UserDataImporter[VideoSettings]):
    """Import each video file, and each directory of images, as one clip."""

    def list_items(self) -> list[SourceItem]:
        return find_items(self.source_path, VIDEO_SUFFIXES, IMAGE_SUFFIXES, settings=self.settings)

    def resolve_frame_rate(self, items: list[SourceItem]) -> float | None:
        return self.settings.fps or find_common_frame_rate(item.paths[0] for item in items)

    def read_item(self, item: SourceItem) -> ClipContent:
        framing = replace(self.settings, fps=self.settings.fps or self.frame_rate)
        return ClipContent(frames=read_frames(item.paths[0], framing))
