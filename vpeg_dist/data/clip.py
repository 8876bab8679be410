"""The `Clip` type and its encoding as a WebDataset sample."""

import hashlib
import io
import json
import tarfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from isal import igzip

from vpeg_dist.utils.errors import VpegError, require

# The dtype and number of dimensions of each array that a clip may have.
ARRAY_TYPES = {"frames": (np.dtype("uint8"), 4), "keypoints": (np.dtype("float32"), 3)}
ARRAY_NAMES = tuple(ARRAY_TYPES)
CONTENT_HASH_LENGTH = 16


@dataclass
class Clip:
    """A video, a keypoint track, or both. The field names are part of the shard format."""

    name: str  # Unique within the dataset.
    label: str
    split: str  # "train" or "test".
    source: str  # Clips of one source share a split and are never each other's examples.
    frames: np.ndarray | None = None  # uint8 [T, H, W, C]
    keypoints: np.ndarray | None = None  # float32 [T, J, 2], source pixels, NaN = unknown

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that are not None, by name."""
        return {name: array for name in ARRAY_NAMES if (array := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def compute_content_hash(self) -> str:
        """Hash `keypoints`, or `frames` if there are none, to detect duplicates under any name."""
        array = self.arrays["keypoints" if self.keypoints is not None else "frames"]
        return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:CONTENT_HASH_LENGTH]


@dataclass
class Skeleton:
    """Joint metadata of a dataset. The field names are stored in the manifest."""

    joints: list[str] = field(default_factory=list)  # Joint names.
    bones: list[list[int]] = field(default_factory=list)  # Pairs of joint indices, for drawing.
    mirror: list[int] = field(default_factory=list)  # Each joint's index after a reflection.


class ClipProvenance(NamedTuple):
    """What identifies a clip under any import settings. The field order is a stored format."""

    file_hash: str  # Of the source file and the clip's part of it. Empty if unknown.
    group: str  # Empty if the clip has none.


@dataclass(kw_only=True)
class EncodedClip:
    """A clip whose arrays are compressed as .npy.gz, in memory or in files."""

    name: str
    label: str
    split: str
    source: str
    length: int
    content_hash: str
    shapes: dict[str, list[int]]  # Each array's shape without its time axis.
    arrays: dict[str, bytes | Path]
    provenance: ClipProvenance | None = None
    signature: bytes = b""  # See data/signatures.py.
    thumbnail_path: Path | None = None  # Set if `signature` describes frames, not keypoints.

    def open_array(self, array_name: str) -> BinaryIO:
        """Open the .npy.gz bytes of the array `array_name` for reading."""
        payload = self.arrays[array_name]
        return io.BytesIO(payload) if isinstance(payload, bytes) else payload.open("rb")


def encode_clip(clip: Clip) -> EncodedClip:
    """Compress the arrays of `clip` in memory."""
    compressed_arrays: dict[str, bytes | Path] = {}
    for name, array in clip.arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        compressed_arrays[name] = igzip.compress(buffer.getbuffer(), compresslevel=1, mtime=0)
    return EncodedClip(
        name=clip.name,
        label=clip.label,
        split=clip.split,
        source=clip.source,
        length=len(clip),
        content_hash=clip.compute_content_hash(),
        shapes={name: list(array.shape[1:]) for name, array in clip.arrays.items()},
        arrays=compressed_arrays,
    )


def decode_clip(tar_bytes: bytes) -> Clip:
    """Decode `tar_bytes`, the tar members of one sample, in memory and without unpickling."""
    try:
        members = _read_tar_members(tar_bytes)
        arrays = {
            name: np.load(io.BytesIO(igzip.decompress(payload)), allow_pickle=False)
            for name in ARRAY_NAMES
            if (payload := members.get(f"{name}.npy.gz")) is not None
        }
        clip = Clip(**json.loads(bytes(members["json"])), **arrays)
    except Exception as error:  # tar, gzip, .npy and JSON each raise different exception types.
        raise VpegError(f"it cannot be decoded ({error})") from None
    array_types = {name: (array.dtype, array.ndim) for name, array in arrays.items()}
    require(
        array_types and array_types.items() <= ARRAY_TYPES.items(),
        f"its arrays have (dtype, ndim) {array_types}; expected uint8 frames [T, H, W, C] or "
        "float32 keypoints [T, J, D]",
    )
    return clip


def _read_tar_members(tar_bytes: bytes) -> dict[str, memoryview]:
    """Return a zero-copy view of each member of `tar_bytes`, keyed by its file extension."""
    view = memoryview(tar_bytes)
    members = {}
    with tarfile.open(fileobj=io.BytesIO(tar_bytes), mode="r:") as archive:
        for member in archive:
            _, _, extension = member.name.partition(".")
            members[extension] = view[member.offset_data :][: member.size]
    return members
