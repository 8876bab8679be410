"""Encoding of frames as MP4."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np


def write_mp4(path: Path, frames: np.ndarray, fps: float) -> None:
    """Write the RGB `frames` [T, H, W, 3] to `path` as H.264 at `fps` frames per second.

    Browsers and phones require the yuv420p pixel format, which requires an even width and height,
    so odd sizes are padded by one pixel.
    """
    padding = ((0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0))
    padded_frames = np.pad(frames, padding, "edge")
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream(
            "libx264",
            rate=Fraction(fps).limit_denominator(1001),
            options={"crf": "16"},
            pix_fmt="yuv420p",
            height=padded_frames.shape[1],
            width=padded_frames.shape[2],
        )
        for pixels in padded_frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
