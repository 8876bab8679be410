"""Importer for KTH actions (Schüldt, Laptev and Caputo, ICPR 2004)."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vpeg_dist.config.importers import KthSettings
from vpeg_dist.data.importers.base import FileImporter
from vpeg_dist.data.importers.item import ClipContent, SourceItem
from vpeg_dist.data.importers.layout import find_items
from vpeg_dist.data.media.frames import read_frames
from vpeg_dist.data.media.timing import find_common_frame_rate
from vpeg_dist.utils.errors import VpegError, require

VIDEO_NAME_PATTERN = re.compile(r"person(?P<person>[0-9]+)_(?P<action>[a-z]+)_d[0-9]")
# The last frame to read, by item name. As published, this video is corrupt from about frame 305.
LAST_FRAME_OVERRIDES = {"person01_boxing_d4/246-370": 300}


class KthImporter(FileImporter[KthSettings]):
    """Import each listed segment as one clip, with its person as the source.

    An item's `subrange` is its first and last frame, one-based and inclusive.
    """

    def list_items(self) -> list[SourceItem]:
        segments_path = self.source_path / "00sequences.txt"
        require(segments_path.is_file(), f"source: KTH's segment list {segments_path} is missing.")
        segments_by_video = _read_segments(segments_path)
        items = []
        for video in find_items(self.source_path, (".avi",)):
            match = VIDEO_NAME_PATTERN.match(video.paths[0].name.lower())
            if match is None or not segments_by_video.get(match.group()):
                raise VpegError(f"{video.paths[0]} has no segments in {segments_path}.")
            video_name = match.group()
            items += [
                SourceItem(
                    name=f"{video_name}/{first_frame}-{last_frame}",
                    label=match["action"],
                    split="test" if int(match["person"]) in self.settings.test_persons else "train",
                    source=f"person{match['person']}",
                    paths=video.paths,
                    subrange=(first_frame, last_frame),
                )
                for first_frame, last_frame in segments_by_video[video_name]
            ]
        return items

    def resolve_frame_rate(self, items: list[SourceItem]) -> float | None:
        return find_common_frame_rate(item.paths[0] for item in items)

    def read_item(self, item: SourceItem) -> ClipContent:
        return ClipContent(frames=self._read_segment_frames(item))

    def _read_segment_frames(self, item: SourceItem) -> Iterator[np.ndarray]:
        """Yield the frames of the segment `item`, and raise `VpegError` if the video ends first."""
        assert item.subrange is not None
        first_frame, last_frame = item.subrange
        last_frame = LAST_FRAME_OVERRIDES.get(item.name, last_frame)
        frames = itertools.islice(read_frames(item.paths[0], self.settings), last_frame)
        frame_number = 0
        for frame_number, frame in enumerate(frames, 1):
            if frame_number >= first_frame:
                yield frame
        require(
            frame_number == last_frame,
            f"{item.paths[0]} has {frame_number} frames, but 00sequences.txt lists the segment "
            f"{first_frame}-{last_frame}.",
        )


def _read_segments(path: Path) -> dict[str, list[tuple[int, int]]]:
    """Return the frame ranges that the segment list at `path` specifies, by video name."""
    return {
        match.group(): [
            (int(first_frame), int(last_frame))
            for first_frame, last_frame in re.findall(r"([0-9]+)-([0-9]+)", line)
        ]
        for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        if (match := VIDEO_NAME_PATTERN.match(line.strip()))
    }
