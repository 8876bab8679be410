"""The division of an evaluation's windows into chunks, each of which is scored by one task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched, groupby
from operator import itemgetter
from pathlib import Path

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.data.dataset import ClipRecord, Dataset, read_clip
from vpeg_dist.families.video.evaluation.scoring import WINDOWS_PER_BATCH, VideoEvaluator
from vpeg_dist.families.video.evaluation.windows import EvaluationWindow, extract_clip_windows
from vpeg_dist.training.executor import LocalExecutor, split_into_chunks
from vpeg_dist.utils.console import track_progress

# Both are multiples of the batch size, since the composition of a batch affects rounding.
PIXEL_WINDOWS_PER_CHUNK = WINDOWS_PER_BATCH
POSE_WINDOWS_PER_CHUNK = 128 * WINDOWS_PER_BATCH


@dataclass
class WindowChunk:
    """Consecutive windows of the dataset in `directory`, as pairs of a clip and a start frame."""

    directory: Path
    locations: tuple[tuple[ClipRecord, int], ...]

    def read_windows(self, evaluator: VideoEvaluator) -> Iterator[EvaluationWindow]:
        """Yield those of the windows that `evaluator` scores, reading each clip once."""
        for record, locations in groupby(self.locations, key=itemgetter(0)):
            yield from extract_clip_windows(
                read_clip(self.directory, record),
                starts=[start for _, start in locations],
                protocol=evaluator.protocol,
                codec=evaluator.codec,
            )


def split_windows(
    protocol: Protocol, directory: Path, records: list[ClipRecord]
) -> list[WindowChunk]:
    """Split the windows of `records`, in order, into chunks of limited clip and window counts."""
    chunk_size = PIXEL_WINDOWS_PER_CHUNK if protocol.scores_pixels else POSE_WINDOWS_PER_CHUNK
    chunks = []
    for chunk_records in split_into_chunks(records):
        locations = (
            (record, start)
            for record in chunk_records
            for start in protocol.get_window_starts(record.length)
        )
        for chunk_locations in batched(locations, chunk_size, strict=False):
            chunks.append(WindowChunk(directory, chunk_locations))
    return chunks


def map_window_chunks[R](
    function: Callable[[WindowChunk], R],
    *,
    title: str,
    executor: LocalExecutor,
    protocol: Protocol,
    dataset: Dataset,
    records: list[ClipRecord],
) -> list[R]:
    """Return `function(chunk)` for each chunk of `records`, showing progress in windows."""
    chunks = split_windows(protocol, dataset.directory, records)
    results = []
    completed_count = 0
    with track_progress(title, sum(len(chunk.locations) for chunk in chunks)) as update_progress:
        chunk_results = executor.map_retrieval_items(function, chunks)
        for chunk, result in zip(chunks, chunk_results, strict=True):
            results.append(result)
            completed_count += len(chunk.locations)
            update_progress(completed_count, "windows")
    return results
