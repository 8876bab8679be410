"""Writing of clips as WebDataset shards, with a clip table and a manifest of checksums."""

import io
import itertools
import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from vpeg_dist.data.clip import Clip, ClipProvenance, EncodedClip, Skeleton, encode_clip
from vpeg_dist.data.dataset import (
    CLIP_TABLE_NAME,
    FORMAT_VERSION,
    MANIFEST_NAME,
    PROVENANCE_TABLE_NAME,
    ClipRecord,
    Dataset,
)
from vpeg_dist.storage.files import publish_directory, write_json
from vpeg_dist.storage.hashing import compute_digest, compute_file_digest
from vpeg_dist.utils.errors import require

DEFAULT_SHARD_BYTES = 64 << 20
READ_CHUNK_BYTES = 1 << 20


def write_dataset(
    directory: Path,
    clips: Iterable[Clip | EncodedClip],
    *,
    origin: dict[str, Any] | None = None,
    skeleton: Skeleton | None = None,
    skipped: dict[str, str] | None = None,
    frame_rate: float | None = None,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> Dataset:
    """Validate `clips` and publish them atomically as a dataset.

    Args:
        directory: The output directory, which is replaced.
        clips: The clips, which are consumed one at a time.
        origin: The importer's name and settings, for the manifest.
        skeleton: The joint metadata, if the clips have keypoints.
        skipped: The error message of each unreadable clip, by clip name.
        frame_rate: The frames per second of the clips, if it is known.
        shard_bytes: The size at which a shard is closed and the next one is started.
    """
    validator = _ClipValidator()
    with publish_directory(directory) as staging_directory:
        records = list(_write_shards(staging_directory, validator.encode_clips(clips), shard_bytes))
        require(records, f"There are no clips to write to {directory}.")
        table_path = staging_directory / CLIP_TABLE_NAME
        table_path.write_text(json.dumps(records), encoding="utf-8")
        shards = {
            name: {
                "clips": clip_count,
                "bytes": (staging_directory / name).stat().st_size,
                "sha256": compute_file_digest(staging_directory / name),
            }
            for name, clip_count in Counter(record.shard for record in records).items()
        }
        shard_hashes = [shard["sha256"] for shard in shards.values()]
        skeleton_fields = asdict(skeleton or Skeleton())
        manifest = {
            "format_version": FORMAT_VERSION,
            "fingerprint": compute_digest(shard_hashes, skeleton_fields),
            "origin": origin or {},
            "clips": len(records),
            "classes": sorted({record.label for record in records}),
            "splits": {split: _count_labels(records, split) for split in ("train", "test")},
            "skipped": skipped or {},
            "shapes": validator.shapes,
            "skeleton": skeleton_fields,
            "table_sha256": compute_file_digest(table_path),
            "shards": shards,
        }
        if frame_rate is not None:
            manifest["frame_rate"] = frame_rate
        if validator.provenance:
            provenance_path = staging_directory / PROVENANCE_TABLE_NAME
            provenance_path.write_text(json.dumps(validator.provenance), encoding="utf-8")
            manifest["provenance_sha256"] = compute_file_digest(provenance_path)
        write_json(staging_directory / MANIFEST_NAME, manifest)
    return Dataset(directory)


def _count_labels(records: list[ClipRecord], split: str) -> dict[str, int]:
    """Count the `records` of each class in `split`, sorted by class."""
    counts = Counter(record.label for record in records if record.split == split)
    return dict(sorted(counts.items()))


class _ClipValidator:
    """Reject inconsistent shapes, duplicate names and leakage between splits."""

    def __init__(self) -> None:
        self.shapes: dict[str, list[int]] = {}  # The shapes of the first clip.
        self.provenance: dict[str, ClipProvenance] = {}  # By clip name.
        self._names: set[str] = set()
        # The name and split of the first clip with each content hash, and with each source.
        self._first_by_hash: dict[str, tuple[str, str]] = {}
        self._first_by_source: dict[str, tuple[str, str]] = {}

    def encode_clips(self, clips: Iterable[Clip | EncodedClip]) -> Iterator[EncodedClip]:
        """Yield each of `clips` in encoded form, after validating it against the previous ones."""
        for clip in clips:
            encoded_clip = encode_clip(clip) if isinstance(clip, Clip) else clip
            self._validate_clip(encoded_clip)
            if encoded_clip.provenance is not None:
                self.provenance[encoded_clip.name] = encoded_clip.provenance
            yield encoded_clip

    def _validate_clip(self, clip: EncodedClip) -> None:
        if not self._names:
            self.shapes.update(clip.shapes)
        require(
            clip.shapes == self.shapes,
            f"Clip '{clip.name}' has the shapes {clip.shapes}; earlier clips have {self.shapes}.",
        )
        require(clip.name not in self._names, f"Two clips are named '{clip.name}'.")
        entry = (clip.name, clip.split)
        related_clips = {
            "are identical": self._first_by_hash.setdefault(clip.content_hash, entry),
            f"share the source '{clip.source}'": self._first_by_source.setdefault(
                clip.source, entry
            ),
        }
        for relation, (first_name, first_split) in related_clips.items():
            require(
                first_split == clip.split,
                f"'{first_name}' and '{clip.name}' {relation}, but are in different splits "
                f"({first_split} and {clip.split}), which would leak test data into training.",
            )
        self._names.add(clip.name)


def _write_shards(
    directory: Path, clips: Iterator[EncodedClip], shard_bytes: int
) -> Iterator[ClipRecord]:
    """Write `clips` to shards of about `shard_bytes` in `directory`, and yield their records."""
    from webdataset import TarWriter  # Imported lazily because it imports torch.

    indexed_clips = enumerate(clips)  # Both loops consume this iterator.
    for shard_index, first_indexed_clip in enumerate(indexed_clips):
        path = directory / f"shard-{shard_index:06d}.tar"
        records = []
        with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
            for clip_index, clip in itertools.chain([first_indexed_clip], indexed_clips):
                offset = writer.tarstream.offset
                _write_clip(writer, f"{clip_index:09d}", clip)
                record = ClipRecord(
                    name=clip.name,
                    label=clip.label,
                    split=clip.split,
                    source=clip.source,
                    length=clip.length,
                    content=clip.content_hash,
                    shard=path.name,
                    offset=offset,
                    size=writer.tarstream.offset - offset,
                    crc32=0,  # Computed from the closed shard, below.
                )
                records.append(record)
                if writer.tarstream.offset >= shard_bytes:
                    break
        with path.open("rb") as shard_file:
            for record in records:
                yield record._replace(crc32=_compute_crc32(shard_file, record.size))


def _compute_crc32(file: BinaryIO, size: int) -> int:
    """Return the CRC-32 of the next `size` bytes of `file`, read in chunks."""
    checksum = 0
    for remaining_bytes in range(size, 0, -READ_CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(remaining_bytes, READ_CHUNK_BYTES)), checksum)
    return checksum


def _write_clip(writer: Any, key: str, clip: EncodedClip) -> None:
    """Append `clip` to the `TarWriter` `writer` as the sample `key`, which must contain no dot."""
    metadata = {"name": clip.name, "label": clip.label, "split": clip.split, "source": clip.source}
    writer.write({"__key__": key, "json": json.dumps(metadata).encode()})
    for array_name in clip.arrays:
        # The payload is streamed, because a long video may not fit in memory.
        with clip.open_array(array_name) as payload:
            member = tarfile.TarInfo(f"{key}.{array_name}.npy.gz")
            member.size = payload.seek(0, io.SEEK_END)
            payload.seek(0)
            writer.tarstream.addfile(member, payload)
