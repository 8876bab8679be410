"""Reading of frames from a video file or an image sequence."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vpeg_dist.config.importers import Framing
from vpeg_dist.data.media.decoding import read_video
from vpeg_dist.data.media.image_sequences import read_image_sequence


def read_frames(path: Path, framing: Framing) -> Iterator[np.ndarray]:
    """Yield the frames of `path`, a video file or a directory of images, as `framing` specifies.

    Frames are uint8 [size, size, channels]. Orientation metadata is applied, HDR video is
    tone-mapped, and transparent pixels are composited over black. A directory, or a GIF with zero
    or irregular delays, has no frame rate and yields each frame once at any `framing.fps`.
    """
    return read_image_sequence(path, framing) if path.is_dir() else read_video(path, framing)
