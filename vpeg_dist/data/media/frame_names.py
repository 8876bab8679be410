"""Selection and ordering of the images in a directory that are the frames of one clip."""

import re
from collections import Counter
from decimal import Decimal
from pathlib import Path

from PIL import Image

from vpeg_dist.utils.errors import VpegError, require

INTEGER_PATTERN = re.compile(r"([0-9]+)")
DECIMAL_PATTERN = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
FRACTION_PATTERN = re.compile(r"[0-9]\.([0-9]+)")
# Times that span several numbers: 23-59-59, a Unix time with a fraction, and 20240131_235959.
TIME_PATTERN = re.compile(
    r"(?<![0-9])([0-9]{1,2}[-_.:h][0-9]{2}[-_.:m][0-9]{2}(?![0-9])|[0-9]{10}[-_.][0-9])"
    r"|[0-9]{8}[-_Tt][0-9]{6}(?![0-9])"
)


def select_frames(paths: list[Path]) -> list[Path]:
    """Return those of the images `paths`, which are in natural order, that are frames, in order.

    Numbered images are the frames, and must form one sequence. An unnumbered image among them,
    such as Folder.jpg, is ignored. Without a numbered sequence, the frames are the images in the
    most common format.
    """
    numbered_paths = [path for path in paths if INTEGER_PATTERN.search(path.stem)]
    if len(numbered_paths) < 2 or 2 * len(numbered_paths) < len(paths):
        formats = {path: Image.registered_extensions()[path.suffix.lower()] for path in paths}
        common_format = Counter(formats.values()).most_common(1)[0][0]
        return [path for path in paths if formats[path] == common_format or path in numbered_paths]
    first_path = numbered_paths[0]
    for path in sorted(set(paths) - set(numbered_paths)):
        # Programs that avoid overwriting write "frame.png", "frame (1).png" and so on.
        require(
            path.suffix != first_path.suffix or not first_path.stem.startswith(path.stem),
            f"{path} is named like the frame {first_path.name}, but has no number. Number it or "
            "remove it.",
        )
    path_by_numbers: dict[tuple[Decimal, ...], Path] = {}
    for path, numbers in zip(numbered_paths, _parse_numbers(numbered_paths), strict=True):
        if path_by_numbers.setdefault(numbers, path) != path:
            raise _build_sequence_error(path_by_numbers[numbers], path)
    _require_single_counter(path_by_numbers)
    return [path_by_numbers[numbers] for numbers in sorted(path_by_numbers)]


def _parse_numbers(paths: list[Path]) -> list[tuple[Decimal, ...]]:
    """Return the numbers in each name of `paths`, up to the first text in which names differ."""
    fractions = [digits for path in paths for digits in FRACTION_PATTERN.findall(path.stem)]
    # Decimals have a fixed width or no trailing zero, so "1.9" and "1.10" are pairs of integers.
    has_integer_pairs = len(set(map(len, fractions))) > 1 and any(
        len(digits) > 1 and digits.endswith("0") for digits in fractions
    )
    pattern = INTEGER_PATTERN if has_integer_pairs else DECIMAL_PATTERN
    # Texts are at the even indices of each list, and numbers at the odd indices.
    token_lists = [pattern.split(path.stem.casefold()) for path in paths]
    for path, tokens in zip(paths, token_lists, strict=True):
        if tokens[0] != token_lists[0][0]:
            raise _build_sequence_error(paths[0], path)
    number_count = 0
    for texts in zip(*(tokens[:-1:2] for tokens in token_lists), strict=False):
        if len(set(texts)) > 1:
            break
        number_count += 1
    return [tuple(map(Decimal, tokens[1::2][:number_count])) for tokens in token_lists]


def _require_single_counter(path_by_numbers: dict[tuple[Decimal, ...], Path]) -> None:
    """Raise `VpegError` unless one number or a time identifies each frame.

    In "cam1_001", "cam1_002", "cam2_001" and "cam2_002", neither number does.
    """
    paths = list(path_by_numbers.values())
    columns = list(zip(*path_by_numbers, strict=True))
    if any(len(set(column)) == len(paths) for column in columns):
        return
    if all(TIME_PATTERN.search(path.stem) for path in paths):
        return
    sequence_ids = min((column for column in columns if len(set(column)) > 1), key=_count_distinct)
    other_index = next(
        index for index, value in enumerate(sequence_ids) if value != sequence_ids[0]
    )
    raise _build_sequence_error(paths[0], paths[other_index])


def _count_distinct(values: tuple[Decimal, ...]) -> int:
    return len(set(values))


def _build_sequence_error(first_path: Path, second_path: Path) -> VpegError:
    return VpegError(
        f"{first_path.parent} has images of more than one sequence, such as {first_path.name} and "
        f"{second_path.name}; expected one sequence per directory."
    )
