"""Importer for BAIR robot pushing (Ebert et al., CoRL 2017), without a TensorFlow dependency."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np

from vpeg_dist.config.importers import BairSettings
from vpeg_dist.data.file_listing import list_files
from vpeg_dist.data.importers.base import FileImporter
from vpeg_dist.data.importers.item import ClipContent, SourceItem
from vpeg_dist.data.media.resizing import resize_image
from vpeg_dist.utils.errors import VpegError, require

IMAGE_SHAPE = (64, 64, 3)
LENGTH_BYTES = 8
CHECKSUM_BYTES = 4


class BairImporter(FileImporter[BairSettings]):
    """Import each TFRecord as one clip. An item's `subrange` is its byte offset and size."""

    def list_items(self) -> list[SourceItem]:
        root = self.source_path
        if (root / "softmotion30_44k").is_dir():
            root /= "softmotion30_44k"
        items = []
        for split in ("train", "test"):
            for path in list_files(root / split, (".tfrecords", ".tfrecord")):
                for record_index, byte_range in enumerate(_scan_records(path)):
                    name = f"{split}/{path.stem}/{record_index}"
                    item = SourceItem(
                        name=name,
                        label="push",
                        split=split,
                        source=name,
                        paths=[path],
                        subrange=byte_range,
                    )
                    items.append(item)
        require(items, f"source: {root} has no train/*.tfrecords or test/*.tfrecords.")
        return items

    def read_item(self, item: SourceItem) -> ClipContent:
        path = item.paths[0]
        offset, size = item.subrange or (0, 0)
        with path.open("rb") as file:
            file.seek(offset)
            record = file.read(size)
            stored_checksum = file.read(CHECKSUM_BYTES)
        require(
            stored_checksum == _compute_checksum(record),
            f"{path} is damaged: the record at byte {offset} does not match its checksum.",
        )
        try:
            images = _parse_images(record, self.settings.view)
        except (KeyError, IndexError, ValueError) as error:
            raise VpegError(
                f"{path}: the record at byte {offset} is not in BAIR's format: {error}"
            ) from None
        return ClipContent(frames=(resize_image(image, self.settings) for image in images))


def _compute_checksum(content: bytes) -> bytes:
    """Return TFRecord's masked CRC-32C of `content`."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _scan_records(path: Path) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each payload in the TFRecord file at `path`.

    A record consists of a length, the length's checksum, a payload and the payload's checksum.
    """
    with path.open("rb") as file:
        while header := file.read(LENGTH_BYTES + CHECKSUM_BYTES):
            size = int.from_bytes(header[:LENGTH_BYTES], "little")
            offset = file.tell()
            require(
                header[LENGTH_BYTES:] == _compute_checksum(header[:LENGTH_BYTES])
                and offset + size + CHECKSUM_BYTES <= path.stat().st_size,
                f"{path} is damaged or truncated at byte {offset - len(header)}.",
            )
            yield offset, size
            file.seek(size + CHECKSUM_BYTES, 1)


def _parse_images(record: bytes, view: str) -> list[np.ndarray]:
    """Return the images [64, 64, 3] of the camera `view` in `record`, a `tf.train.Example`."""
    feature_map = _get_first_field(memoryview(record))
    entries = (dict(_iterate_fields(entry)) for _, entry in _iterate_fields(feature_map))
    # A protobuf map entry has its key in field 1 and its value in field 2.
    features = {bytes(entry[1]).decode(): entry[2] for entry in entries}
    images: list[np.ndarray] = []
    while (key := f"{len(images)}/{view}/encoded") in features:
        bytes_list = _get_first_field(features[key])
        images.append(np.frombuffer(_get_first_field(bytes_list), np.uint8).reshape(IMAGE_SHAPE))
    require(images, f"it has no feature 0/{view}/encoded")
    return images


def _iterate_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and payload of each field of the protobuf `message`.

    All fields must be length-delimited, as those of a `tf.train.Example` are.
    """
    offset = 0
    while offset < len(message):
        field_number = message[offset] >> 3
        size = 0
        for shift in itertools.count(0, 7):  # The size is a varint.
            offset += 1
            size |= (message[offset] & 0x7F) << shift
            if message[offset] < 0x80:
                break
        yield field_number, message[offset + 1 : offset + 1 + size]
        offset += 1 + size


def _get_first_field(message: memoryview) -> memoryview:
    """Return the payload of field number 1 of the protobuf `message`."""
    return dict(_iterate_fields(message))[1]
