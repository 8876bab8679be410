"""The `out` directory, which holds the outputs of one command beside the user's own files.

A manifest lists the SHA-256 of each file that a command wrote. Only a file that is listed and
unmodified is ever replaced or deleted.
"""

import itertools
import logging
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from vpeg_dist.storage.files import (
    is_remote,
    list_files,
    make_directory,
    open_atomically,
    read_json,
    write_atomically,
    write_json,
)
from vpeg_dist.storage.hashing import compute_file_digest
from vpeg_dist.utils.errors import VpegError, require

logger = logging.getLogger(__name__)

MANIFEST_NAME = ".vpeg-outputs.json"
RESULT_NAME = "result.json"
REPORT_NAME = "report.html"
IMAGE_DIRECTORY_NAME = "pictures"
# Release 0.1.0 wrote no manifest, so its files are recognized by name and modification time.
LEGACY_IMAGE_PATTERN = re.compile(
    r"(random_examples/)?"
    r"(predictions\.gif|"
    r"(filmstrip-\d+|trajectories|predictions|toy_scenes|generated|reconstructed|parts)\.png)"
)
LEGACY_COPY_DURATION_SECONDS = 60


def prepare_output_directory(directory: Path, required_names: Iterable[str]) -> None:
    """Create `directory`, and check that it is writable and `required_names` are replaceable."""
    image_directory = directory / IMAGE_DIRECTORY_NAME
    for path in (directory, image_directory):
        require(not path.is_file(), f"out: {path} is a file, not a directory.")
    try:
        make_directory(directory)
        for path in (directory, image_directory) if image_directory.is_dir() else (directory,):
            probe_path = path / f".vpeg-probe-{uuid.uuid4().hex[:8]}"
            write_atomically(probe_path, b"probe", durable=False)
            probe_path.unlink()
    except OSError as error:
        raise VpegError(f"out: {directory} is not writable: {error.strerror or error}.") from None
    require(
        (directory / MANIFEST_NAME).exists()
        or not all((directory / name).exists() for name in (RESULT_NAME, "model/MLmodel")),
        f"out: {directory} is the directory of a training run. Choose another directory.",
    )
    owned_digests = _find_owned_files(directory)
    for name in required_names:
        require(
            name in owned_digests or not _is_occupied(directory / name),
            f"out: {directory / name} was not written by vpeg, or has been edited, so it cannot be "
            "replaced. Move it, or choose another directory.",
        )


def replace_owned_files(directory: Path, source_paths: dict[str, Path]) -> None:
    """Replace the earlier outputs in `directory` by `source_paths`, keyed by relative name.

    Every file is written in full before any is renamed, so a full disk changes no output.
    """
    make_directory(directory)
    old_digests = _find_owned_files(directory)
    sources = {
        _choose_name(directory, name, old_digests): path for name, path in source_paths.items()
    }
    new_digests = {name: compute_file_digest(path) for name, path in sources.items()}
    # An interruption can leave either version of a file, and both must be recognized.
    write_json(directory / MANIFEST_NAME, {"files": [*old_digests.items(), *new_digests.items()]})
    with ExitStack() as stack:
        # The stack unwinds in reverse order, so result.json is renamed last.
        for name in sorted(sources, key=lambda name: name != RESULT_NAME):
            make_directory((directory / name).parent)
            writer = stack.enter_context(open_atomically(directory / name))
            with sources[name].open("rb") as reader:
                shutil.copyfileobj(reader, writer)
            writer.flush()
    for name in old_digests.keys() - new_digests.keys():
        _remove_output(directory, name)
    write_json(directory / MANIFEST_NAME, {"files": list(new_digests.items())})


def read_result(directory: Path) -> dict[str, Any]:
    """Return the result.json in `directory`, or {} if there is none that a command wrote."""
    try:
        result = read_json(directory / RESULT_NAME)
    except ValueError, IsADirectoryError:
        return {}
    is_result = isinstance(result, dict) and {"data_fingerprint", "metrics"} <= result.keys()
    return result if is_result else {}


def _find_owned_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each unmodified output in `directory`, by relative name."""
    manifest_path = directory / MANIFEST_NAME
    if not manifest_path.exists():
        names = _list_legacy_outputs(directory)
        return {name: compute_file_digest(directory / name) for name in names}
    try:
        entries = [(PurePosixPath(name), sha) for name, sha in read_json(manifest_path)["files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise VpegError(f"out: {manifest_path} is corrupt ({error}). Delete it.") from None
    return {
        str(path): digest
        for path, digest in entries
        if not path.is_absolute()
        and ".." not in path.parts
        and (directory / str(path)).is_file()
        and compute_file_digest(directory / str(path)) == digest
    }


def _list_legacy_outputs(directory: Path) -> list[str]:
    """Return the relative names of the files that release 0.1.0 wrote to `directory`."""
    result = read_result(directory)
    if not result:
        return []
    names = [RESULT_NAME, REPORT_NAME]
    if "search_folder" in result:
        names += ["results.csv", "best.yaml"]
    elif "verdict" in result:
        names.append("results.csv")
    image_directory = directory / IMAGE_DIRECTORY_NAME
    if image_directory.is_dir():
        image_names = filter(LEGACY_IMAGE_PATTERN.fullmatch, list_files(image_directory))
        names += [f"{IMAGE_DIRECTORY_NAME}/{name}" for name in image_names]
    end_time = (directory / RESULT_NAME).stat().st_mtime + LEGACY_COPY_DURATION_SECONDS
    return [
        name
        for name in names
        if (directory / name).is_file() and (directory / name).stat().st_mtime <= end_time
    ]


def _is_occupied(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _choose_name(directory: Path, name: str, owned_digests: dict[str, str]) -> str:
    """Return `name`, or if a user's file has it, the first available name such as `run.1.log`."""
    path = PurePosixPath(name)
    numbered_names = (str(path.with_stem(f"{path.stem}.{index}")) for index in itertools.count(1))
    available_name = next(
        candidate
        for candidate in itertools.chain([name], numbered_names)
        if candidate in owned_digests or not _is_occupied(directory / candidate)
    )
    if available_name != name:
        logger.warning(
            "out: %s was not written by vpeg, or has been edited. The output is %s instead.",
            directory / name,
            available_name,
        )
    return available_name


def _remove_output(directory: Path, name: str) -> None:
    """Delete the file `name`, and the subdirectories of `directory` that this leaves empty."""
    (directory / name).unlink(missing_ok=True)
    if not is_remote(directory):
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (directory / parent).rmdir()
