"""Reading of a prepared dataset: its manifest, its clip table and its clips."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from vpeg_dist.config.importers import Framing
from vpeg_dist.data.block_cache import read_range
from vpeg_dist.data.clip import Clip, ClipProvenance, Skeleton, decode_clip
from vpeg_dist.storage.files import (
    get_file_metadata,
    read_optional_bytes,
    read_versioned_json,
    resolve_path,
)
from vpeg_dist.storage.hashing import compute_file_digest
from vpeg_dist.utils.errors import VpegError, require, require_choice

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
CLIP_TABLE_NAME = "clips.json"
PROVENANCE_TABLE_NAME = "provenance.json"


class ClipRecord(NamedTuple):
    """A row of the clip table: a clip's metadata and its byte range in a shard.

    Rows are stored as JSON arrays, so the field order is part of the format.
    """

    name: str
    label: str
    split: str
    source: str
    length: int
    content: str  # The result of `Clip.compute_content_hash`.
    shard: str
    offset: int
    size: int
    crc32: int

    @property
    def identity(self) -> tuple[str, str, str, str, int]:
        """The name, label, split, source and length, which derived datasets preserve."""
        return (self.name, self.label, self.split, self.source, self.length)

    @property
    def content_key(self) -> tuple[str, str, str, str, int, str]:
        """The `identity` and the content hash: a cache key independent of the shard layout."""
        return (*self.identity, self.content)


def read_clip(directory: Path, record: ClipRecord) -> Clip:
    """Read a clip of the dataset in `directory`, and verify it against `record`."""
    path = directory / record.shard
    try:
        content = read_range(path, record.offset, record.size)
        if crc32(content) != record.crc32:  # The cache entry may be stale.
            content = read_range(path, record.offset, record.size, refresh=True)
        if (checksum := crc32(content)) != record.crc32:
            raise VpegError(f"its CRC-32 checksum is {checksum}; expected {record.crc32}")
        clip = decode_clip(content)
        identity = (clip.name, clip.label, clip.split, clip.source, len(clip))
        if identity != record.identity:
            raise VpegError(f"it contains {identity}; {CLIP_TABLE_NAME} lists {record.identity}")
        return clip
    except FileNotFoundError:
        raise VpegError(f"The shard {path} is missing.") from None
    except VpegError as error:
        raise VpegError(f"{path} is damaged at the clip '{record.name}': {error}.") from None


def verify_shard(directory: Path, shard_name: str, sha256: str) -> None:
    """Raise `VpegError` unless the shard `shard_name` in `directory` has the hash `sha256`."""
    path = directory / shard_name
    actual_sha256 = compute_file_digest(path)
    require(
        actual_sha256 == sha256,
        f"{path} is damaged: its SHA-256 checksum is {actual_sha256}; expected {sha256}.",
    )


def read_clip_table(directory: Path, manifest: dict[str, Any]) -> list[ClipRecord]:
    """Read the clip table in `directory`, and verify it against `manifest`."""
    path = directory / CLIP_TABLE_NAME
    content = read_optional_bytes(path) or b""
    require(
        hashlib.sha256(content).hexdigest() == manifest.get("table_sha256"),
        f"{path} is missing or does not match its checksum in {MANIFEST_NAME}.",
    )
    return [ClipRecord._make(row) for row in json.loads(content)]


def read_provenance_table(
    directory: Path, manifest: dict[str, Any]
) -> dict[str, ClipProvenance] | None:
    """Return the verified provenance of each clip by name, or None if `directory` has none."""
    content = _read_provenance_bytes(directory, manifest)
    if content is None:
        return None
    return {name: ClipProvenance._make(row) for name, row in json.loads(content).items()}


def _read_provenance_bytes(directory: Path, manifest: dict[str, Any]) -> bytes | None:
    path = directory / PROVENANCE_TABLE_NAME
    content = read_optional_bytes(path) if "provenance_sha256" in manifest else None
    require(
        content is None or hashlib.sha256(content).hexdigest() == manifest["provenance_sha256"],
        f"{path} does not match its checksum in {MANIFEST_NAME}.",
    )
    return content


class Dataset:
    """A directory written by `vpeg prepare`.

    The constructor verifies the checksums of the tables and the size of every shard.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = resolve_path(directory)
        manifest_path = self.directory / MANIFEST_NAME
        table_path = self.directory / CLIP_TABLE_NAME
        require(self.directory.exists(), f"data: {self.directory} does not exist.")
        require(
            manifest_path.is_file(),
            f"data: {self.directory} has no {MANIFEST_NAME}. Create a dataset with `vpeg prepare`.",
        )
        self.manifest = read_versioned_json(manifest_path, FORMAT_VERSION)
        try:
            self.fingerprint: str = self.manifest["fingerprint"]
            self.classes: list[str] = self.manifest["classes"]
            self.shapes: dict[str, list[int]] = self.manifest["shapes"]
            self.skeleton = Skeleton(**self.manifest["skeleton"])
            self.records = read_clip_table(self.directory, self.manifest)
            self.file_metadata = get_file_metadata(self.directory)
            self._verify_shard_sizes()
        except KeyError as error:
            raise VpegError(f"{manifest_path} is missing the key {error}.") from None
        # The table is first used after training, which is too late to report damage.
        _read_provenance_bytes(self.directory, self.manifest)
        unlisted_shards = {record.shard for record in self.records} - set(self.manifest["shards"])
        require(
            not unlisted_shards,
            f"{table_path} references shards not in {MANIFEST_NAME}: {sorted(unlisted_shards)}.",
        )

    def _verify_shard_sizes(self) -> None:
        """Verify that each shard in the manifest is in `directory` and has its listed size."""
        for name, shard in self.manifest["shards"].items():
            require(Path(name).name == name, f"The shard '{name}' is outside {self.directory}.")
            path = f"{self.directory}/{name}"
            require(name in self.file_metadata, f"The shard {path} is missing.")
            size, _ = self.file_metadata[name]
            require(size == shard["bytes"], f"{path} has {size} bytes; expected {shard['bytes']}.")

    @property
    def framing(self) -> Framing:
        """The size, crop mode, channel count and frame rate with which frames were imported."""
        size, _, channels = self.shapes.get("frames", (64, 64, 3))
        origin = self.manifest["origin"]
        fps = self.manifest.get("frame_rate", origin.get("fps"))
        return Framing(size=size, crop=origin.get("crop", "center"), channels=channels, fps=fps)

    def resolve_classes(self, key: str, classes: Sequence[str] | None) -> list[str]:
        """Validate and sort `classes`, the value of the setting `key`. None selects all classes."""
        if classes is None:
            return self.classes
        require(classes, f"{key} is empty. Choose from: {', '.join(self.classes)}.")
        for name in classes:
            require_choice(key, name, self.classes)
        return sorted(set(classes))

    def select_records(
        self, split: str | None, classes: Sequence[str] | None = None
    ) -> list[ClipRecord]:
        """Return the records in `split` and `classes`, in stored order. None disables a filter."""
        selected_classes = set(self.classes if classes is None else classes)
        return [
            record
            for record in self.records
            if record.label in selected_classes and split in (None, record.split)
        ]

    def read_provenance(self) -> dict[str, ClipProvenance] | None:
        """Return the provenance of each clip by name, or None if the dataset stores none."""
        return read_provenance_table(self.directory, self.manifest)

    def read_clip(self, record: ClipRecord) -> Clip:
        """Read and verify the clip of `record`."""
        return read_clip(self.directory, record)

    def __iter__(self) -> Iterator[Clip]:
        return map(self.read_clip, self.records)
