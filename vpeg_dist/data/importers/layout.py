"""Discovery of users' clips in [split/]class/ directories or in a CSV file."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from vpeg_dist.config.importers import UserDataSettings
from vpeg_dist.data.file_listing import list_directory
from vpeg_dist.data.importers.clip_list import read_clip_list
from vpeg_dist.data.importers.clip_paths import find_clip_paths
from vpeg_dist.data.importers.groups import find_configured_group, infer_groups
from vpeg_dist.data.importers.item import SourceItem
from vpeg_dist.data.importers.split_names import SPLIT_ALIASES, SplitDirectories, parse_split_name
from vpeg_dist.utils.errors import require, require_choice

logger = logging.getLogger(__name__)


def find_items(
    source: Path,
    suffixes: tuple[str, ...],
    frame_suffixes: tuple[str, ...] = (),
    *,
    settings: UserDataSettings | None = None,
) -> list[SourceItem]:
    """List the clips in a directory tree or a CSV file.

    Args:
        source: The root directory or the CSV file.
        suffixes: The suffixes of files that contain one clip each.
        frame_suffixes: The suffixes of files that contain one frame each. A directory of such
            files is one clip.
        settings: The importer's settings, which select the groups. None uses the defaults.
    """
    settings = settings or UserDataSettings()
    if source.is_dir():
        paths = find_clip_paths(source, suffixes, frame_suffixes)
        items = list(_build_directory_items(source, paths, settings))
        if settings.test_share and not any(item.split for item in items) and _is_test_root(source):
            logger.info("%s is a split directory, so all its clips are test clips.", source)
            for item in items:
                item.split = "test"
    else:
        items = list(_read_listed_items(source, settings))
    require(
        items,
        f"source: {source} has no clips; expected {' '.join(suffixes + frame_suffixes)} files.",
    )
    # Training selects its own validation clips, so "val" is merged into "train", unless the source
    # has no test split.
    validation_replacement = "train" if any(item.split == "test" for item in items) else "test"
    for item in items:
        if item.split == "val":
            item.split = validation_replacement
    if settings.infer_groups:
        infer_groups([item for item in items if item.source == item.name])
    return items


def _normalize_name(name: str) -> str:
    """Strip `name` and convert it to NFC: macOS file names are NFD, and typed text is NFC."""
    return unicodedata.normalize("NFC", name.strip())


def _is_test_root(root: Path) -> bool:
    """Return whether `root` is named as a held-out split, and has a training split beside it.

    Without that sibling, a name such as `test_videos` usually denotes trial data.
    """
    if parse_split_name(root.name) not in ("test", "val") or not os.access(root.parent, os.R_OK):
        return False
    siblings = list_directory(root.parent)
    return any(parse_split_name(path.name) == "train" and path.is_dir() for path in siblings)


def _build_directory_items(
    root: Path, paths: list[Path], settings: UserDataSettings
) -> Iterator[SourceItem]:
    """Yield the clips at `paths`, with the class, split and group that their paths specify."""
    root_name = _normalize_name(root.name)
    names = {path: tuple(map(_normalize_name, path.relative_to(root).parts)) for path in paths}
    split_directories = SplitDirectories(root, (parts[:-1] for parts in names.values()))
    frame_splits = _find_frame_directory_splits(root, paths)
    for path, parts in names.items():
        name = "/".join(parts) or root_name
        directory_names = split_directories.remove_splits(parts[:-1])
        yield SourceItem(
            name=name,
            label=directory_names[0] if directory_names else root_name,
            split=split_directories.get_split(parts[:-1]) or frame_splits.get(path),
            source=find_configured_group(name, directory_names, settings) or name,
            paths=[path],
        )


def _find_frame_directory_splits(root: Path, paths: list[Path]) -> dict[Path, str]:
    """Return the splits of the frame directories in `paths` that are named after one.

    Such a name is also the clip's, and `test_1` may be a first take, so the names count only if
    they specify more than one split.
    """
    splits = {
        path: split
        for path in paths
        if path != root and (split := parse_split_name(path.name)) and path.is_dir()
    }
    if len(set(splits.values())) > 1:
        return splits
    return {path: split for path, split in splits.items() if path.name.lower() in SPLIT_ALIASES}


def _read_listed_items(list_path: Path, settings: UserDataSettings) -> Iterator[SourceItem]:
    """Yield the clips that the file at `list_path` lists."""
    for clip in read_clip_list(list_path):
        split = parse_split_name(clip.split_name)
        if clip.split_name and split is None:
            location = f"{list_path}, line {clip.line}: split"
            require_choice(location, clip.split_name.lower(), SPLIT_ALIASES)
        name = _normalize_name(clip.name)
        directory_names = [
            part
            for part in name.split("/")[:-1]
            if part not in ("", ".", "..") and not parse_split_name(part)
        ]
        group = _normalize_name(clip.group) or find_configured_group(
            name, directory_names, settings
        )
        yield SourceItem(
            name=name,
            label=_normalize_name(clip.label),
            split=split,
            source=group or name,
            paths=[clip.path],
        )
