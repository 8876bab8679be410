"""Streaming, video import and SSIM, each compared with a standard library's implementation."""

import gzip
import io
import itertools
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
import webdataset
from av.video.reformatter import VideoReformatter
from skimage.metrics import structural_similarity

import vpeg_dist
from benchmarks.synthetic import generate_panning_frames, write_frame_dataset, write_pose_dataset
from benchmarks.timing import BenchmarkRow, measure_seconds
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.media.encoding import write_mp4
from vpeg_dist.families.video.evaluation.metrics import compute_ssim
from vpeg_dist.training.loaders import ClipLoader
from vpeg_dist.training.trainer import Schedule

WINDOW_LENGTH = 15
BATCH_SIZE = 16


def stream_with_loader(dataset: Dataset, array_name: str, step_count: int) -> None:
    loader = ClipLoader(
        directory=dataset.directory,
        records=dataset.records,
        window_length=WINDOW_LENGTH,
        classes=dataset.classes,
        array_name=array_name,
    )
    schedule = Schedule(step_count=step_count, batch_size=BATCH_SIZE, seed=0)
    batches = loader.iterate_batches(schedule, range(BATCH_SIZE), start_step=0, pin_memory=False)
    deque(batches, maxlen=0)


def extract_windows(
    samples: Iterator[dict], *, array_name: str, uses_all_windows: bool
) -> Iterator[tuple[np.ndarray]]:
    """Decode WebDataset `samples`, and yield all windows of each clip or one random window."""
    rng = np.random.default_rng(0)
    for sample in samples:
        clip = np.load(io.BytesIO(gzip.decompress(sample[f"{array_name}.npy.gz"])))
        window_count = len(clip) - WINDOW_LENGTH + 1
        for start in range(window_count) if uses_all_windows else [rng.integers(window_count)]:
            yield (clip[start : start + WINDOW_LENGTH],)


def stream_with_webdataset(
    dataset: Dataset, array_name: str, *, step_count: int, uses_all_windows: bool
) -> None:
    shard_paths = [str(dataset.directory / name) for name in dataset.manifest["shards"]]
    samples = webdataset.WebDataset(shard_paths, shardshuffle=100).repeat()
    windows = samples.compose(
        partial(extract_windows, array_name=array_name, uses_all_windows=uses_all_windows)
    )
    batches = windows.shuffle(1000 if uses_all_windows else 10).batched(BATCH_SIZE)
    deque((torch.from_numpy(batch[0]) for batch in itertools.islice(batches, step_count)), maxlen=0)


def benchmark_streaming(
    dataset: Dataset, array_name: str, step_count: int
) -> Iterator[BenchmarkRow]:
    reduced_step_count = step_count // 10  # One window per clip is slow, so it is extrapolated.
    stream_reference = partial(stream_with_webdataset, dataset, array_name)
    loader_seconds, single_window_seconds, all_windows_seconds = measure_seconds(
        partial(stream_with_loader, dataset, array_name, step_count),
        partial(stream_reference, step_count=reduced_step_count, uses_all_windows=False),
        partial(stream_reference, step_count=step_count, uses_all_windows=True),
        repeat_count=3,
    )
    references = {
        "WebDataset, one window per clip": single_window_seconds * step_count / reduced_step_count,
        "WebDataset, every window": all_windows_seconds,
    }
    for reference_name, reference_seconds in references.items():
        yield BenchmarkRow(
            name=f"streaming {step_count} batches of {array_name}",
            seconds=loader_seconds,
            reference_name=reference_name,
            reference_seconds=reference_seconds,
        )


def decode_videos(paths: list[Path], converts_to_rgb: bool) -> None:
    for path in paths:
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            reformatter = VideoReformatter()
            for frame in container.decode(video=0):
                if converts_to_rgb:
                    reformatter.reformat(frame, format="rgb24").to_ndarray()


def benchmark_import(
    directory: Path, *, height: int, width: int, video_count: int
) -> Iterator[BenchmarkRow]:
    source_directory = directory / f"videos-{height}"
    source_directory.mkdir()
    paths = [source_directory / f"{index}.mp4" for index in range(video_count)]
    for index, path in enumerate(paths):
        frames = generate_panning_frames(frame_count=48, height=height, width=width, seed=index)
        write_mp4(path, frames, fps=25)
    arguments = ("videos", f"source={source_directory}", f"out={source_directory}-out", "workers=1")
    import_seconds, rgb_seconds, decode_seconds = measure_seconds(
        partial(vpeg_dist.prepare, *arguments),
        partial(decode_videos, paths, converts_to_rgb=True),
        partial(decode_videos, paths, converts_to_rgb=False),
        repeat_count=3,
    )
    references = {
        "decoding it to RGB": rgb_seconds,
        "decoding it, with no color conversion": decode_seconds,
    }
    for reference_name, reference_seconds in references.items():
        yield BenchmarkRow(
            name=f"importing {height}p video",
            seconds=import_seconds,
            reference_name=reference_name,
            reference_seconds=reference_seconds,
        )


def compute_ssim_with_skimage(samples: np.ndarray, target: np.ndarray) -> None:
    for sample in samples:
        for frame, target_frame in zip(sample, target, strict=True):
            structural_similarity(
                frame,
                target_frame,
                gaussian_weights=True,
                use_sample_covariance=False,
                data_range=1,
                channel_axis=-1,
            )


def benchmark_ssim() -> BenchmarkRow:
    samples = torch.rand(20, 10, 64, 64, 3)
    target = torch.rand(10, 64, 64, 3)
    seconds, reference_seconds = measure_seconds(
        partial(compute_ssim, samples, target),
        partial(compute_ssim_with_skimage, samples.numpy(), target.numpy()),
    )
    return BenchmarkRow(
        name="SSIM of 20 samples of 10 frames",
        seconds=seconds,
        reference_name="scikit-image",
        reference_seconds=reference_seconds,
    )


def run_suite(directory: Path) -> Iterator[BenchmarkRow]:
    pose_dataset = write_pose_dataset(directory / "poses", 300)
    frame_dataset = write_frame_dataset(directory / "frames", clip_count=48, frame_count=80)
    yield from benchmark_streaming(pose_dataset, "keypoints", step_count=1000)
    yield from benchmark_streaming(frame_dataset, "frames", step_count=198)
    yield from benchmark_import(directory, height=240, width=320, video_count=12)
    yield from benchmark_import(directory, height=720, width=1280, video_count=3)
    yield benchmark_ssim()
