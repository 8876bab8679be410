"""Listing of source directories in natural sort order."""

import os
import re
from pathlib import Path


def to_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a case-insensitive key for `name` under which "frame2" precedes "frame10"."""
    tokens = re.split(r"([0-9]+)", name.casefold())  # Digit runs are at the odd indices.
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def list_directory(directory: Path) -> list[Path]:
    """List `directory` in natural order, without hidden entries and macOS archive metadata.

    The result is empty if `directory` is not a directory.
    """
    names = os.listdir(directory) if directory.is_dir() else []
    visible_names = (name for name in names if not name.startswith(".") and name != "__MACOSX")
    return [directory / name for name in sorted(visible_names, key=to_natural_sort_key)]


def list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the files in `directory` whose lowercased suffix is in `suffixes`."""
    return [
        path
        for path in list_directory(directory)
        if path.suffix.lower() in suffixes and not path.is_dir()
    ]
