"""Atomic file and directory operations on a local disk or S3."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vpeg_dist.storage.s3 import get_filesystem, open_s3_path
from vpeg_dist.utils.errors import VpegError, require

COMPLETION_MARKER = ".complete"  # S3 cannot rename a directory, so this object is written last.
COPY_BUFFER_BYTES = 1 << 20


def resolve_path(location: str | Path) -> Path:
    """Convert `location`, a local path or an s3:// URL, to an absolute `pathlib`-style path."""
    text = str(location)
    return open_s3_path(text) if "://" in text else Path(text).expanduser().absolute()


def is_remote(path: Path) -> bool:
    """Return whether `path`, a result of `resolve_path`, is on S3."""
    return "://" in str(path)


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents. On S3 a directory is a key prefix, so this is a no-op."""
    if not is_remote(directory):
        directory.mkdir(parents=True, exist_ok=True)


def remove_directory(directory: Path) -> None:
    """Remove `directory` recursively."""
    if is_remote(directory):
        get_filesystem(directory).rm(str(directory), recursive=True)
    else:
        shutil.rmtree(directory)


def get_file_metadata(directory: Path) -> dict[str, tuple[int, str]]:
    """Map each file name in `directory` to its size in bytes and its version token.

    The token, an ETag on S3 and the ctime on a disk, changes whenever the file is rewritten.
    """
    if is_remote(directory):
        entries = get_filesystem(directory).ls(str(directory), detail=True)
        return {
            entry["name"].rpartition("/")[2]: (entry["size"], entry.get("ETag", ""))
            for entry in entries
        }
    stats = {path.name: path.stat() for path in directory.iterdir() if path.is_file()}
    return {name: (stat.st_size, str(stat.st_ctime_ns)) for name, stat in stats.items()}


def list_files(directory: Path, excluded_names: tuple[str, ...] = ()) -> dict[str, Path]:
    """Return the files under `directory` by relative name.

    Hidden entries, such as staging files, and top-level entries in `excluded_names` are omitted.
    """
    paths: dict[str, Path] = {}
    for path in sorted(directory.iterdir(), key=str):
        if path.name.startswith(".") or path.name in excluded_names:
            continue
        if path.is_dir():
            paths |= {f"{path.name}/{name}": child for name, child in list_files(path).items()}
        else:
            paths[path.name] = path
    return paths


def is_published(directory: Path) -> bool:
    """Return whether `publish_directory` has completed `directory`."""
    return (directory / COMPLETION_MARKER if is_remote(directory) else directory).exists()


@contextmanager
def publish_directory(directory: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a local staging directory that replaces `directory` only if the block succeeds.

    With `durable`, local files are flushed to the disk before the rename. Otherwise a power
    failure could persist the name and lose the data.
    """
    if is_remote(directory):
        with tempfile.TemporaryDirectory(prefix="vpeg-staging-") as temporary_directory:
            staging_directory = Path(temporary_directory) / "staging"
            staging_directory.mkdir()
            yield staging_directory
            (directory / COMPLETION_MARKER).unlink(missing_ok=True)
            copy_directory(staging_directory, directory)
            (directory / COMPLETION_MARKER).write_bytes(b"")
        return
    directory = directory.resolve()
    staging_directory = _make_staging_path(directory)
    replaced_directory = staging_directory.with_suffix(".replaced")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        if durable:
            _sync_files(staging_directory)
        if directory.exists():
            directory.rename(replaced_directory)
        staging_directory.rename(directory)
        shutil.rmtree(replaced_directory, ignore_errors=True)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _make_staging_path(path: Path) -> Path:
    """Return a unique hidden sibling of `path`, which can be renamed to `path` atomically."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def _sync_files(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def copy_directory(source: Path, target: Path, excluded_names: tuple[str, ...] = ()) -> None:
    """Copy the contents of `source` into `target`, except top-level entries in `excluded_names`.

    Either directory may be local or on S3.
    """
    make_directory(target)
    # The manifest is copied last, so that no reader sees it before the shards that it lists.
    for path in sorted(source.iterdir(), key=lambda path: path.name == "manifest.json"):
        if path.name in (*excluded_names, COMPLETION_MARKER):
            continue
        if path.is_dir():
            copy_directory(path, target / path.name)
        else:
            with path.open("rb") as reader, (target / path.name).open("wb") as writer:
                shutil.copyfileobj(reader, writer, COPY_BUFFER_BYTES)


@contextmanager
def open_local_copy(directory: Path, excluded_names: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield `directory` if it is local, or else a temporary copy without `excluded_names`."""
    if not is_remote(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory(prefix="vpeg-copy-") as temporary_directory:
        copy_directory(directory, Path(temporary_directory), excluded_names)
        yield Path(temporary_directory)


@contextmanager
def open_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a seekable binary file that replaces `path` only if the block succeeds.

    Readers see either the old or the new file in full. With `durable`, a local file is flushed to
    the disk before the rename.
    """
    if is_remote(path):
        with tempfile.TemporaryDirectory(prefix="vpeg-staging-") as temporary_directory:
            staging_path = Path(temporary_directory) / "staging"
            with staging_path.open("wb") as file:
                yield file
            get_filesystem(path).put_file(str(staging_path), str(path))
        return
    target = Path(os.path.realpath(path))  # A symbolic link is kept, and its target is replaced.
    staging_path = _make_staging_path(target)
    try:
        with staging_path.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        staging_path.replace(target)
    except OSError as error:
        if error.filename not in (None, str(staging_path)):
            raise
        if error.errno is None:  # NumPy reports a short write without an error number.
            raise OSError(f"{path} could not be written: {error}") from None
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            staging_path.unlink()


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace `path` with `content`, with the guarantees of `open_atomically`."""
    if is_remote(path):
        get_filesystem(path).pipe_file(str(path), content)
        return
    with open_atomically(path, durable) as file:
        file.write(content)


def read_optional_bytes(path: Path) -> bytes | None:
    """Return the content of `path`, or None if the file does not exist."""
    try:
        return get_filesystem(path).cat_file(str(path)) if is_remote(path) else path.read_bytes()
    except FileNotFoundError:
        return None


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as JSON."""
    write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())


def read_json(path: Path, default: Any = None) -> Any:
    """Parse a file that `write_json` wrote, or return `default` if `path` does not exist."""
    content = read_optional_bytes(path)
    return default if content is None else json.loads(content)


def read_versioned_json(path: Path, expected_version: int) -> dict[str, Any]:
    """Parse the JSON object at `path`, whose `format_version` must equal `expected_version`."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        actual_version = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise VpegError(f"{path} is not a readable vpeg-dist file: {error}") from None
    require(
        actual_version == expected_version,
        f"{path} has format version {actual_version}, but this release reads version "
        f"{expected_version}. Upgrade vpeg-dist.",
    )
    return content
