"""Resizing, cropping and color conversion of frames."""

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from vpeg_dist.config.importers import Framing
from vpeg_dist.data.media.tone_mapping import HDR_TRANSFERS, tone_map_image

LUMA_WEIGHTS = [[0.299], [0.587], [0.114]]  # ITU-R BT.601


def resize_image(pixels: np.ndarray, framing: Framing) -> np.ndarray:
    """Convert the RGB image `pixels` [H, W, 3] to the size and channel count of `framing`."""
    frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
    return resize_frame(frame, framing, reformatter=VideoReformatter())


def resize_frame(
    frame: av.VideoFrame,
    framing: Framing,
    *,
    reformatter: VideoReformatter,
    pixel_aspect_ratio: float = 1,
) -> np.ndarray:
    """Convert `frame` to uint8 [size, size, channels], compositing transparency over black.

    Args:
        frame: A frame of any size and pixel format.
        framing: The output size, crop mode and channel count.
        reformatter: The scaler, which callers reuse for all frames of a clip.
        pixel_aspect_ratio: The ratio of a source pixel's width to its height.
    """
    size = framing.size
    width, height = _compute_scaled_size(frame.width * pixel_aspect_ratio, frame.height, framing)
    pixels = _scale_to_rgb(frame, width=width, height=height, reformatter=reformatter)
    if framing.channels == 1:
        pixels = (pixels @ LUMA_WEIGHTS).round().astype(np.uint8)
    top = abs(height - size) // 2
    left = abs(width - size) // 2
    if framing.crop != "pad":
        return pixels[top : top + size, left : left + size]
    return np.pad(pixels, ((top, size - height - top), (left, size - width - left), (0, 0)))


def _scale_to_rgb(
    frame: av.VideoFrame, *, width: int, height: int, reformatter: VideoReformatter
) -> np.ndarray:
    """Return `frame` as opaque, standard dynamic range uint8 [height, width, 3]."""

    def scale_frame(source: av.VideoFrame, pixel_format: str) -> np.ndarray:
        return reformatter.reformat(
            source, width=width, height=height, format=pixel_format, interpolation="AREA"
        ).to_ndarray()

    if frame.color_trc in HDR_TRANSFERS:
        signal = scale_frame(frame, "rgb48le") / np.float32(65535)
        return tone_map_image(signal, frame.color_trc, frame.color_primaries)
    has_alpha = frame.format.has_palette or any(
        component.is_alpha for component in frame.format.components
    )
    if not has_alpha:
        return scale_frame(frame, "rgb24")
    pixels = scale_frame(frame, "rgba")
    if pixels[..., 3].min() == 255:
        return pixels[..., :3]
    # Compositing precedes scaling, which would blend the color of transparent pixels into edges.
    pixels = frame.to_ndarray(format="rgba")
    composited = (pixels[..., :3].astype(np.uint16) * pixels[..., 3:] + 127) // 255
    return scale_frame(av.VideoFrame.from_ndarray(composited.astype(np.uint8), "rgb24"), "rgb24")


def _compute_scaled_size(width: float, height: float, framing: Framing) -> tuple[int, int]:
    """Return the size to which a `width` x `height` image is scaled before cropping or padding."""
    if framing.crop == "stretch":
        return framing.size, framing.size
    scale = framing.size / (max(width, height) if framing.crop == "pad" else min(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
