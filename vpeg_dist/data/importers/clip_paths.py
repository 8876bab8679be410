"""Search of a directory tree for clip files and directories of frames."""

import re
from pathlib import Path

from PIL import Image

from vpeg_dist.data.file_listing import list_directory, list_files
from vpeg_dist.utils.errors import VpegError

MAX_THUMBNAIL_COUNT = 2  # Per directory, or one per clip if that is more.


def find_clip_paths(
    directory: Path,
    suffixes: tuple[str, ...],
    frame_suffixes: tuple[str, ...],
    *,
    ancestors: tuple[Path, ...] = (),
) -> list[Path]:
    """Recursively list the clip files and frame directories under `directory`.

    `ancestors` holds the resolved directories above it, to detect symbolic link cycles.
    """
    if directory.resolve() in ancestors:
        return []
    clip_paths = list_files(directory, suffixes)
    for child in filter(Path.is_dir, list_directory(directory)):
        clip_paths += find_clip_paths(
            child, suffixes, frame_suffixes, ancestors=(*ancestors, directory.resolve())
        )
    image_paths = list_files(directory, frame_suffixes)
    if clip_paths:
        _require_thumbnails(image_paths, clip_paths)
        return clip_paths
    # A multi-page image is listed so that decoding rejects it by name.
    return [directory] if len(image_paths) > 1 or any(map(_is_multi_page, image_paths)) else []


def _require_thumbnails(image_paths: list[Path], clip_paths: list[Path]) -> None:
    """Raise `VpegError` if `image_paths`, which are beside or above `clip_paths`, are frames."""
    clip_names = {name for path in clip_paths for name in (path.stem, path.name)}
    numbered_paths = [
        path for path in image_paths if path.stem not in clip_names and re.search(r"\d", path.stem)
    ]
    if len(numbered_paths) > max(MAX_THUMBNAIL_COUNT, len(clip_paths)):
        directory = numbered_paths[0].parent
        raise VpegError(
            f"source: {directory} contains both {len(numbered_paths)} numbered images, such as "
            f"{numbered_paths[0].name}, and the clip {clip_paths[0].relative_to(directory)}. Move "
            "either out of the directory, or list the clips in a CSV."
        )


def _is_multi_page(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.format != "MPO" and getattr(image, "is_animated", False)
    except OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError:
        return False
