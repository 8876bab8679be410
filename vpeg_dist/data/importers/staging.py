"""Decoding of source items into a staging directory, from which an interrupted import resumes."""

import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from isal import igzip

from vpeg_dist.data.clip import CONTENT_HASH_LENGTH, Clip, ClipProvenance, EncodedClip, encode_clip
from vpeg_dist.data.importers.item import ClipContent, SourceItem, list_source_files
from vpeg_dist.data.provenance import compute_source_hash
from vpeg_dist.data.signatures import (
    MAX_THUMBNAIL_COUNT,
    compute_thumbnail,
    compute_track_signature,
    compute_video_signature,
)
from vpeg_dist.storage.files import publish_directory
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.utils.console import track_progress
from vpeg_dist.utils.errors import VpegError, require

METADATA_NAME = "about.json"
THUMBNAILS_NAME = "thumbnails"
MAX_FRAME_COUNT = 1_000_000
MAX_CHUNK_SIZE = 64
TARGET_CHUNK_COUNT = 256

# Applies a function to each element of a sequence and yields the results in order, like `map`.
type Mapper = Callable[[Any, Sequence[Any]], Iterable[Any]]
# Given the items to decode, opens a serial or parallel `Mapper`.
type MapperFactory = Callable[[list[SourceItem]], AbstractContextManager[Mapper]]


def open_serial_mapper(items: list[SourceItem]) -> AbstractContextManager[Mapper]:
    """Return a context with a `Mapper` that runs in the calling process, for any `items`."""
    return nullcontext(map)


class StagedMetadata(TypedDict):
    """The stored schema of a staged item's `METADATA_NAME` file."""

    length: int
    content: str  # The content hash.
    shapes: dict[str, list[int]]
    signature: str  # Hexadecimal.
    file_hash: NotRequired[str]  # Added after the arrays are written.


@dataclass(kw_only=True)
class ItemStager:
    """Decode items with `read_item`, and cache each result in a subdirectory of `directory`."""

    directory: Path
    read_item: Callable[[SourceItem], ClipContent]
    import_key: str  # A hash of the importer's settings and version.

    def stage_items(
        self, items: list[SourceItem], mapper: Mapper, skip_unreadable: bool
    ) -> tuple[list[EncodedClip], dict[str, str]]:
        """Stage `items` in chunks through `mapper`.

        An unreadable item raises `VpegError`, unless `skip_unreadable` is set.

        Returns:
            The readable clips, and the error message of each skipped item by name.
        """
        chunk_size = min(MAX_CHUNK_SIZE, 1 + len(items) // TARGET_CHUNK_COUNT)
        chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
        results = (result for chunk in mapper(self.stage_chunk, chunks) for result in chunk)
        clips = []
        skipped = {}
        with track_progress("Importing", len(items)) as update_progress:
            for completed_count, (item, result) in enumerate(zip(items, results, strict=True), 1):
                if isinstance(result, str):
                    require(
                        skip_unreadable,
                        f"{result.rstrip('.')}. The clips decoded so far are cached: repair or "
                        "remove this file and repeat the command, or set skip_unreadable=true.",
                    )
                    skipped[item.name] = result
                else:
                    clips.append(result)
                update_progress(completed_count, "")
        require(clips, f"No clip could be read. {next(iter(skipped.values()), '')}")
        return clips, skipped

    def stage_chunk(self, items: Sequence[SourceItem]) -> list[EncodedClip | str]:
        """Return the encoded clip, or else the error message, of each of `items`."""
        results: list[EncodedClip | str] = []
        for item in items:
            try:
                results.append(self._stage_item(item))
            except VpegError as error:
                results.append(str(error))
        return results

    def _get_item_directory(self, item: SourceItem) -> Path:
        """Return the cache directory of `item`, whose name changes with any of its files."""
        file_metadata = [
            (str(file), file.stat().st_size, file.stat().st_mtime_ns)
            for path in item.paths
            for file in list_source_files(path)
        ]
        cache_key = compute_digest(self.import_key, file_metadata, item.name, item.subrange)
        return self.directory / cache_key

    def _stage_item(self, item: SourceItem) -> EncodedClip:
        """Decode `item` unless it is cached, and return a clip that references the cached files."""
        item_directory = self._get_item_directory(item)
        if not item_directory.exists():
            with publish_directory(item_directory, durable=False) as temporary_directory:
                new_metadata = self._write_arrays(item, temporary_directory)
                new_metadata["file_hash"] = compute_source_hash(item.paths[0], item.subrange)
                metadata_json = json.dumps(new_metadata)
                (temporary_directory / METADATA_NAME).write_text(metadata_json, encoding="utf-8")
        metadata: StagedMetadata = json.loads((item_directory / METADATA_NAME).read_bytes())
        group = "" if item.source == item.name else item.source
        has_keypoints = "keypoints" in metadata["shapes"]
        return EncodedClip(
            name=item.name,
            label=item.label,
            split=item.split or "",
            source=item.source,
            length=metadata["length"],
            content_hash=metadata["content"],
            shapes=metadata["shapes"],
            arrays={name: item_directory / name for name in metadata["shapes"]},
            provenance=ClipProvenance(file_hash=metadata["file_hash"], group=group),
            signature=bytes.fromhex(metadata["signature"]),
            thumbnail_path=None if has_keypoints else item_directory / THUMBNAILS_NAME,
        )

    def _write_arrays(self, item: SourceItem, output_directory: Path) -> StagedMetadata:
        """Decode `item`, and write each of its arrays to `output_directory` as .npy.gz."""
        frames, keypoints = self.read_item(item)
        metadata = None
        if frames is not None:
            metadata = _write_frames(frames, output_directory / "frames", item.paths[-1])
        if keypoints is not None:
            track = encode_clip(
                Clip(name=item.name, label="", split="", source="", keypoints=keypoints)
            )
            shapes = track.shapes
            if metadata is not None:
                require(
                    metadata["length"] == track.length,
                    f"{item.paths[-1]} has {metadata['length']} frames, but {item.paths[0]} has "
                    f"keypoints for {track.length}.",
                )
                shapes = metadata["shapes"] | track.shapes
            (output_directory / "keypoints").write_bytes(track.open_array("keypoints").read())
            metadata = StagedMetadata(
                length=track.length,
                content=track.content_hash,
                shapes=shapes,
                signature=compute_track_signature(keypoints).hex(),
            )
        if metadata is None:
            raise VpegError(f"The clip '{item.name}' has neither frames nor keypoints.")
        return metadata


def _write_frames(
    frames: Iterator[np.ndarray], output_path: Path, source_path: Path
) -> StagedMetadata:
    """Stream `frames`, decoded from `source_path`, to `output_path` as one .npy.gz array.

    The .npy header contains the frame count, so the frames are compressed to a temporary file
    first, and then appended to the header as a second gzip member. Their thumbnails are written
    to `THUMBNAILS_NAME` in the same directory.
    """
    frame_count = 0
    frame_shape: tuple[int, ...] = ()
    content_hash = hashlib.sha256()
    thumbnail_buffer = io.BytesIO()
    with (
        tempfile.TemporaryFile(dir=output_path.parent) as body_file,
        output_path.open("wb") as output_file,
    ):
        with igzip.IGzipFile(
            filename="", mode="wb", compresslevel=1, fileobj=body_file, mtime=0
        ) as gzip_stream:
            for frame_count, frame in enumerate(frames, 1):
                require(
                    frame_count <= MAX_FRAME_COUNT,
                    f"{source_path} exceeds the limit of {MAX_FRAME_COUNT:,} frames.",
                )
                frame_shape = frame.shape
                frame_bytes = frame.tobytes()
                gzip_stream.write(frame_bytes)
                content_hash.update(frame_bytes)
                if frame_count <= MAX_THUMBNAIL_COUNT:
                    thumbnail_buffer.write(compute_thumbnail(frame))
        require(frame_count, f"{source_path} has no frames in the requested range.")
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "|u1", "fortran_order": False, "shape": (frame_count, *frame_shape)}
        )
        output_file.write(igzip.compress(header.getvalue(), mtime=0))
        body_file.seek(0)
        shutil.copyfileobj(body_file, output_file)
    thumbnails = thumbnail_buffer.getvalue()
    output_path.with_name(THUMBNAILS_NAME).write_bytes(thumbnails)
    return StagedMetadata(
        length=frame_count,
        content=content_hash.hexdigest()[:CONTENT_HASH_LENGTH],
        shapes={"frames": list(frame_shape)},
        signature=compute_video_signature(thumbnails).hex(),
    )
