"""Small synthetic datasets and source files."""

import av
import numpy as np
from scipy.io import savemat

from vpeg_dist.data.clip import Clip
from vpeg_dist.data.writer import write_dataset

CLASSES = ("bow", "kick", "wave")


def generate_pose_track(label, rng, frame_count=30):
    """Return 13 joints [T, 13, 2] that oscillate in a pattern set by `label`; 8% are NaN."""
    class_rng = np.random.default_rng(CLASSES.index(label))
    rest_pose = class_rng.uniform(0, 100, (13, 2))
    amplitude = class_rng.normal(0, 15, (13, 2))
    times = np.arange(frame_count)[:, None, None]
    phase = rng.uniform(0, 6.3) + class_rng.uniform(0.15, 0.4) * times
    track = (rest_pose + amplitude * np.sin(phase)) * rng.uniform(0.8, 1.2) + rng.uniform(60, 90, 2)
    track[rng.random((frame_count, 13)) < 0.08] = np.nan
    return track.astype(np.float32)


def write_penn_source(directory, train_count=8, test_count=10):
    """Write label files in Penn Action's layout, with these counts of clips in each class."""
    (directory / "labels").mkdir(parents=True)
    rng = np.random.default_rng(0)
    clip_count = train_count + test_count
    clips = [(label, index < train_count) for label in CLASSES for index in range(clip_count)]
    for number, (label, is_training) in enumerate(clips, 1):
        path = directory / "labels" / f"{number:04d}.mat"
        write_penn_labels(path, generate_pose_track(label, rng), label, is_training=is_training)


def write_penn_labels(path, track, label="bow", is_training=True, dtype=float):
    x, y = np.nan_to_num(track, nan=1).astype(dtype).transpose(2, 0, 1)
    visibility = (~np.isnan(track[..., 0])).astype(np.uint8)
    split = 1 if is_training else -1
    savemat(path, {"action": label, "x": x, "y": y, "visibility": visibility, "train": split})


def write_video(
    path, frames, codec="ffv1", pixel_format="bgr0", rate=25, timestamps=None, rotation=0
):
    """Encode RGB `frames` [T, H, W, 3]. `timestamps` are in units of 1 / `rate` seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            codec, rate, height=frames.shape[1], width=frames.shape[2], pix_fmt=pixel_format
        )
        if rotation:
            stream.set_display_rotation(rotation)
        for timestamp, image in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_sliding_squares(directory, size=16, channel_count=1, clip_count=30, frame_count=15):
    """Write clips of a square that moves across or down, and bounces. Every third is for test."""
    rng = np.random.default_rng(0)
    side = size // 3
    max_offset = size - side
    clips = []
    for index in range(clip_count):
        frames = np.zeros((frame_count, size, size, channel_count), np.uint8)
        top = rng.integers(max_offset + 1)
        phase = rng.integers(2 * max_offset)
        for time, frame in enumerate(frames):
            left = abs((phase + time) % (2 * max_offset) - max_offset)
            frame[top : top + side, left : left + side] = 255 - index % 30
            frame[top, left] -= index // 30  # Makes every clip's content hash distinct.
        label = "down" if index % 2 and clip_count > 3 else "across"
        if label == "down":
            frames = frames.transpose(0, 2, 1, 3).copy()
        split = "test" if index % 3 == 2 else "train"
        clips.append(
            Clip(name=str(index), label=label, split=split, source=str(index), frames=frames)
        )
    return write_dataset(directory, clips)
