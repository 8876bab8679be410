"""Parallel encoding of a dataset's clips as motion features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from vpeg_dist.data.clip import Clip
from vpeg_dist.data.dataset import ClipRecord, Dataset, read_clip
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.families.video.inference.codec import FrameCodec, to_feature_clip
from vpeg_dist.training.devices import get_default_device
from vpeg_dist.training.executor import LocalExecutor, split_into_chunks
from vpeg_dist.utils.console import track_progress


def encode_dataset(
    *,
    executor: LocalExecutor,
    codec: FrameCodec | None,
    directory: Path,
    records: list[ClipRecord],
    output_directory: Path,
) -> Dataset:
    """Write the motion features of `records` to `output_directory` as a dataset.

    Args:
        executor: Encodes the clips, in chunks.
        codec: Computes the features. If None, each clip's keypoints are copied.
        directory: The dataset that holds `records`.
        records: The clips to encode.
        output_directory: The directory of the new dataset.
    """
    with track_progress("Encoding", len(records)) as update_progress:
        encode_chunk = partial(_encode_clips, codec, directory)
        chunks = executor.map_items(encode_chunk, split_into_chunks(records))
        return write_dataset(output_directory, _iterate_clips(chunks, update_progress))


def _iterate_clips(
    chunks: Iterable[list[Clip]], update_progress: Callable[[int, str], None]
) -> Iterator[Clip]:
    """Yield the clips of `chunks`, calling `update_progress` after each chunk."""
    clip_count = 0
    for clips in chunks:
        yield from clips
        clip_count += len(clips)
        update_progress(clip_count, "")


def _encode_clips(
    codec: FrameCodec | None, directory: Path, records: Sequence[ClipRecord]
) -> list[Clip]:
    if codec is not None:
        codec.disentangler.to(get_default_device())
    return [to_feature_clip(read_clip(directory, record), codec) for record in records]
