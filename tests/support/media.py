"""Synthetic frames whose intensity identifies their index, and a video writer for unusual files."""

from fractions import Fraction

import av
import numpy as np


def generate_ramp_frames(frame_count=8, *, first_intensity=10, height=32, width=32):
    """Return uniform RGB frames [frame_count, height, width, 3], each 20 levels above the last."""
    intensities = (first_intensity + 20 * np.arange(frame_count)).astype(np.uint8)
    return intensities[:, None, None, None] * np.ones((height, width, 3), np.uint8)


def get_intensities(frames):
    """Return the first channel of the pixel at (8, 8) in each of `frames`."""
    return np.array(list(frames))[:, 8, 8, 0].astype(int)


def generate_indexed_frames(frame_count):
    """Return RGB frames [frame_count, 64, 64, 3] with a white column at the frame's index."""
    frames = np.zeros((frame_count, 64, 64, 3), np.uint8)
    frames[np.arange(frame_count), :, np.arange(frame_count)] = 255
    return frames


def get_indices(frames):
    """Return the index of each of `frames`, which come from `generate_indexed_frames`."""
    return [int(frame.sum(axis=(0, 2)).argmax()) for frame in frames]


def add_video_stream(container, codec, *, rate=25, pixel_format="yuv420p", options=None):
    """Add a 64 px video stream to `container`."""
    return container.add_stream(
        codec, rate, options=options, width=64, height=64, pix_fmt=pixel_format
    )


def encode_frames(stream, frames, *, source_format="rgb24", milliseconds=None):
    """Write `frames` to `stream`, at its rate or at the timestamps `milliseconds`."""
    for index, pixels in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(pixels, source_format)
        if milliseconds is not None:
            frame.pts = int(milliseconds[index])
            frame.time_base = Fraction(1, 1000)
        stream.container.mux(stream.encode(frame))
    stream.container.mux(stream.encode())


def write_indexed_video(
    path, frame_count, *, codec="ffv1", rate=25, milliseconds=None, options=None
):
    """Write `generate_indexed_frames(frame_count)` to `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = add_video_stream(container, codec, rate=rate, options=options)
        encode_frames(stream, generate_indexed_frames(frame_count), milliseconds=milliseconds)
    return path
