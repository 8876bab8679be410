"""Importer for Penn Action (Zhang, Zhu and Derpanis, ICCV 2013), in its published layout."""

import re
import zlib
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from vpeg_dist.config.importers import PennActionSettings
from vpeg_dist.data.clip import Clip, Skeleton
from vpeg_dist.data.file_listing import list_files
from vpeg_dist.data.importers.base import FileImporter
from vpeg_dist.data.importers.item import ClipContent, SourceItem
from vpeg_dist.data.media.decoding import VIDEO_SUFFIXES
from vpeg_dist.data.media.frames import read_frames
from vpeg_dist.data.media.timing import find_common_frame_rate
from vpeg_dist.utils.errors import VpegError, require

_PAIRED_JOINTS = ("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
SKELETON = Skeleton(
    joints=["head", *(f"{side}_{joint}" for joint in _PAIRED_JOINTS for side in ("left", "right"))],
    bones=[
        *([0, 1], [0, 2], [1, 2], [1, 3], [3, 5], [2, 4], [4, 6]),
        *([1, 7], [2, 8], [7, 8], [7, 9], [9, 11], [8, 10], [10, 12]),
    ],
    mirror=[0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11],
)


class PennActionImporter(FileImporter[PennActionSettings]):
    """Import each annotated video, with the official split or that of Kim et al.

    An item's `paths` are its annotation file and, if frames are imported, its video or images.
    """

    def list_items(self) -> list[SourceItem]:
        root = self.source_path.parent if self.source_path.name == "labels" else self.source_path
        labels_directory = root / "labels"
        frames_directory = root / "frames"
        annotation_paths = list_files(labels_directory, (".mat",))
        require(annotation_paths, f"source: {labels_directory} has no .mat files.")
        split_lists = self.settings.split_lists
        listed_splits = _read_split_lists(Path(split_lists)) if split_lists else None
        include_frames = self.settings.frames and frames_directory.is_dir()
        video_paths = {path.stem: path for path in list_files(frames_directory, VIDEO_SUFFIXES)}
        items = []
        for annotation_path in annotation_paths:
            name = annotation_path.stem
            if listed_splits is not None and name not in listed_splits:
                continue
            clip = _read_annotation(annotation_path)
            paths = [annotation_path]
            if include_frames:
                paths.append(video_paths.get(name, frames_directory / name))
            split = listed_splits[name] if listed_splits else clip.split
            items.append(
                SourceItem(name=name, label=clip.label, split=split, source=name, paths=paths)
            )
        missing_names = sorted(set(listed_splits or ()) - {item.name for item in items})
        require(
            not missing_names,
            f"split_lists: {labels_directory} is missing the listed clips {missing_names[:5]}.",
        )
        return items

    def resolve_frame_rate(self, items: list[SourceItem]) -> float | None:
        return find_common_frame_rate(path for item in items for path in item.paths[1:])

    def read_item(self, item: SourceItem) -> ClipContent:
        frames = read_frames(item.paths[1], self.settings) if len(item.paths) > 1 else None
        return ClipContent(frames=frames, keypoints=_read_annotation(item.paths[0]).keypoints)

    def build_skeleton(self, joint_count: int) -> Skeleton:
        return SKELETON


def _read_split_lists(directory: Path) -> dict[str, str]:
    """Return the split of each clip name in the two split lists in `directory`.

    Lines have the form `frames/0001 4`. The class number is ignored: annotations give the class.
    """
    split_by_name: dict[str, str] = {}
    for split in ("train", "test"):
        list_paths = [
            path for path in list_files(directory, (".txt",)) if path.stem.endswith(f"{split}_set")
        ]
        require(
            len(list_paths) == 1,
            f"split_lists: {directory} has {len(list_paths)} *{split}_set.txt files; expected 1.",
        )
        text = list_paths[0].read_text(encoding="utf-8-sig", errors="replace")
        for name in re.findall(r"frames[/\\](\w+)", text):
            require(
                split_by_name.setdefault(name, split) == split,
                f"split_lists: the clip {name} is in both the train and the test list.",
            )
    require(split_by_name, f"split_lists: the lists in {directory} contain no clips.")
    return split_by_name


def _read_annotation(path: Path) -> Clip:
    """Return the class, official split and keypoints [T, 13, 2] in the .mat file at `path`."""
    try:
        fields = loadmat(path)
        # Some files store unsigned integers, and invisible joints have placeholder coordinates.
        keypoints = np.stack([fields["x"], fields["y"]], axis=-1).astype(np.float32)
        require(
            keypoints.shape[1:] == (13, 2),
            f"x and y have shape {keypoints.shape[:2]}; expected [T, 13]",
        )
        keypoints[fields["visibility"] != 1] = np.nan
        require(not np.isinf(keypoints).any(), "a visible joint has an infinite coordinate")
        split = "train" if fields["train"].item() == 1 else "test"
        label = str(fields["action"].item())
        return Clip(name=path.stem, label=label, split=split, source=path.stem, keypoints=keypoints)
    except KeyError as error:
        raise VpegError(f"{path} is missing the field {error}.") from None
    except (OSError, ValueError, IndexError, TypeError, MatReadError, zlib.error) as error:
        raise VpegError(f"{path} is not a Penn Action annotation: {error}") from None
