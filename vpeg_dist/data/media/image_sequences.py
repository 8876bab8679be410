"""Reading of a directory of images as the frames of one clip."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageFile, ImageOps

from vpeg_dist.config.importers import Framing
from vpeg_dist.data.file_listing import list_files
from vpeg_dist.data.media.frame_names import select_frames
from vpeg_dist.data.media.resizing import resize_frame
from vpeg_dist.utils.errors import VpegError, require

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
MAX_UINT16 = 65535


def read_image_sequence(directory: Path, framing: Framing) -> Iterator[np.ndarray]:
    """Yield the frames in `directory` in numeric order, resized as `framing` specifies."""
    image_paths = list_files(directory, IMAGE_SUFFIXES)
    require(image_paths, f"{directory} has no images; expected {' '.join(IMAGE_SUFFIXES)} files.")
    paths = select_frames(image_paths)
    get_scale = cache(lambda pixel_type: _find_scale(paths, pixel_type))
    reformatter = VideoReformatter()
    for path in paths:
        pixels = _read_rgba_image(path, 2 * framing.size, get_scale)
        frame = av.VideoFrame.from_ndarray(pixels, "rgba")
        yield resize_frame(frame, framing, reformatter=reformatter)


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open `path`, and convert any read error in the block to a `VpegError` that names it."""
    try:
        with Image.open(path) as image:
            yield image
    # Pillow raises `SyntaxError` for a damaged PNG chunk, and `ValueError` for a truncated TIFF.
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        if isinstance(error, VpegError):
            raise
        raise VpegError(f"{path} cannot be read as an image: {error}") from None


def _read_rgba_image(path: Path, min_size: int, get_scale: Callable[[str], float]) -> np.ndarray:
    """Return the image at `path` as uint8 [H, W, 4], with its EXIF orientation applied.

    Args:
        path: The image file.
        min_size: The JPEG decoder may downscale the image to no less than this side length.
        get_scale: Returns the factor that converts the values of a pixel type to 8 bits.
    """
    with _open_image(path) as source_image:
        require(
            not _has_several_frames(source_image),
            f"{path} is a multi-page or animated {source_image.format} image; expected one frame "
            "per file. Convert it to a video or to a directory of frames.",
        )
        pixel_type = _get_pixel_type(source_image)
        scale = 1 if pixel_type == "8-bit" else get_scale(pixel_type)
        source_image.draft(None, (min_size, min_size))
        image = ImageOps.exif_transpose(source_image)
        if image.mode.startswith(("I", "F")):  # `convert` would clip the values, not scale them.
            image = Image.fromarray((np.asarray(image) * scale).clip(0, 255).astype(np.uint8))
        return np.asarray(image.convert("RGBA"))


def _has_several_frames(image: ImageFile.ImageFile) -> bool:
    """Return whether `image` has a second frame, other than a thumbnail or a JPEG's gain map."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    first_size = image.size
    image.seek(1)
    second_size = image.size
    image.seek(0)
    return first_size == second_size


def _get_pixel_type(image: ImageFile.ImageFile) -> str:
    """Return "8-bit", "16-bit" or "float" for `image`, which must not have been loaded."""
    if image.mode == "F":
        return "float"
    # Pillow reduces 16-bit color to its high bytes. Only the decoder's raw mode shows the depth.
    is_16_bit_color = image.format in ("PNG", "TIFF") and any(
        ";16" in str(tile.args) for tile in image.tile
    )
    return "16-bit" if is_16_bit_color or image.mode.startswith("I") else "8-bit"


def _read_values(paths: list[Path], pixel_type: str) -> Iterator[np.ndarray]:
    """Yield the color values of each image in `paths` that has `pixel_type`, on its own scale."""
    for path in paths:
        with _open_image(path) as image:
            if _get_pixel_type(image) != pixel_type:
                continue
            if image.mode.startswith(("I", "F")):
                yield np.asarray(image)
            else:
                yield np.asarray(image.convert("RGB")).astype(np.uint16) << 8


def _find_scale(paths: list[Path], pixel_type: str) -> float:
    """Return the factor that converts the images of `pixel_type` in the clip `paths` to 8 bits.

    Files do not state which value is white, so the clip's values must fit a conventional range,
    and reach a quarter of it if a narrower range is in common use. Scaling each clip by its own
    maximum would give one scene a different brightness in each clip.
    """
    minimum = np.inf
    maximum = -np.inf
    for values in _read_values(paths, pixel_type):
        minimum = np.minimum(minimum, values.min())  # Unlike `min`, this propagates NaN.
        maximum = np.maximum(maximum, values.max())
        if pixel_type == "16-bit" and values.dtype.itemsize == 2:
            is_widened_8_bit = values.any() and not (values % 257).any()
            if maximum > MAX_UINT16 / 4 or is_widened_8_bit:
                return 1 / 256
    found = f"{paths[0].parent} has images with values from {minimum:g} to {maximum:g}"
    if pixel_type == "float":
        is_unit_range = minimum >= -0.01 and maximum <= 1.01
        require(
            is_unit_range or (minimum >= 0 and 255 / 4 < maximum <= 255),
            f"{found} and the pixel type float32; expected a range of 0 to 1 or 0 to 255. Convert "
            "them to 8 bits.",
        )
        return 255.5 if is_unit_range else 1  # The conversion truncates, and 1 must become 255.
    require(
        minimum >= 0 and MAX_UINT16 / 4 < maximum <= MAX_UINT16,
        f"{found} and a 16-bit or 32-bit integer pixel type, so their bit depth is ambiguous. "
        f"Scale them to the range 0 to {MAX_UINT16}, or convert them to 8 bits.",
    )
    return 1 / 256
