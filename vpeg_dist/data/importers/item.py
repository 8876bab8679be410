"""The input and the output of decoding one clip from source files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpeg_dist.data.file_listing import list_directory


@dataclass(kw_only=True)
class SourceItem:
    """The metadata and location of a clip that has not been decoded."""

    name: str
    label: str
    split: str | None  # None selects the seeded split of `UserDataImporter`.
    source: str
    paths: list[Path]  # The files or directories that contain the clip.
    subrange: tuple[int, int] | None = None  # Its frames or bytes, as the importer defines them.


class ClipContent(NamedTuple):
    """The arrays of a clip. `frames` is an iterator, so memory is independent of clip length."""

    frames: Iterator[np.ndarray] | None = None  # Each is uint8 [H, W, C].
    keypoints: np.ndarray | None = None  # float32 [T, J, D]


def list_source_files(path: Path) -> list[Path]:
    """Return the existing entries of the directory `path`, or else `path` itself if it exists."""
    return [file for file in list_directory(path) or [path] if file.exists()]
