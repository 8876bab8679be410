"""Decoding of video files and image sequences."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from support.datasets import write_video
from support.media import generate_ramp_frames, get_intensities

from vpeg_dist import VpegError
from vpeg_dist.config.importers import Framing
from vpeg_dist.data.media.frames import read_frames


def read_source_indices(path, fps):
    """Return the index in the ramp video at `path` of each frame that is sampled at `fps`."""
    intensities = get_intensities(read_frames(path, Framing(size=16, fps=fps)))
    return ((intensities - 10) // 20).tolist()


@pytest.mark.parametrize(
    ("file_name", "codec", "pixel_format", "fps"),
    [
        ("a b.v2.MP4", "libx264", "yuv420p", Fraction(30000, 1001)),
        ("a.mov", "png", "rgba", 24),
        ("a.avi", "mpeg4", "yuv420p", 25),
        ("a.mkv", "ffv1", "gray", 30),
        ("é:.webm", "libvpx-vp9", "yuv444p", 60),
    ],
)
def test_every_container_yields_each_frame_once(tmp_path, file_name, codec, pixel_format, fps):
    extra_pixels = int(pixel_format != "yuv420p")  # yuv420p does not support odd sizes.
    source_frames = generate_ramp_frames(12, height=40 + extra_pixels, width=56 + extra_pixels)
    path = tmp_path / file_name
    write_video(path, source_frames, codec=codec, pixel_format=pixel_format, rate=fps)
    frames = np.array(list(read_frames(path, Framing(size=16))))
    assert frames.shape == (12, 16, 16, 3)
    np.testing.assert_allclose(get_intensities(frames), get_intensities(source_frames), atol=5)


def test_gifs_and_image_sequences_are_read_in_frame_order(tmp_path):
    source_frames = generate_ramp_frames(11)
    images = [Image.fromarray(frame) for frame in source_frames]
    images[0].save(tmp_path / "a.GIF", save_all=True, append_images=images[1:], duration=70)
    (tmp_path / "frames").mkdir()
    for frame_number, image in enumerate(images, 1):
        mode = ("L", "RGBA", "RGB")[frame_number % 3]
        image.convert(mode).save(tmp_path / "frames" / f"f{frame_number}.PNG")
    images[0].save(tmp_path / "frames" / "Folder.jpg")  # A Windows thumbnail, not a frame.
    for name in ("a.GIF", "frames"):
        frames = read_frames(tmp_path / name, Framing(size=16, channels=1))
        assert get_intensities(frames).tolist() == get_intensities(source_frames).tolist()


def test_transparent_pixels_are_black_and_16_bit_images_are_scaled(tmp_path):
    Image.new("RGBA", (16, 16), (200, 200, 200, 0)).save(tmp_path / "1.png")
    Image.fromarray(np.full((16, 16), 100 * 257, np.uint16)).save(tmp_path / "2.png")
    assert get_intensities(read_frames(tmp_path, Framing(size=16))).tolist() == [0, 100]


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_metadata_is_applied(tmp_path, degrees):
    expected_frames = np.zeros((3, 32, 32, 3), np.uint8)
    expected_frames[:, :8, :16] = 255
    stored_frames = np.rot90(expected_frames, -degrees // 90, axes=(1, 2))
    path = tmp_path / "a.mov"
    write_video(path, stored_frames, codec="png", pixel_format="rgb24", rotation=degrees)
    np.testing.assert_array_equal(list(read_frames(path, Framing(size=32))), expected_frames)


def test_frames_are_resampled_by_timestamp(tmp_path):
    variable_rate_path = tmp_path / "variable_rate.mkv"
    write_video(variable_rate_path, generate_ramp_frames(6), timestamps=[0, 1, 2, 6, 7, 8])
    assert read_source_indices(variable_rate_path, fps=25) == [0, 1, 2, 2, 2, 2, 3, 4, 5]
    constant_rate_path = tmp_path / "constant_rate.mkv"
    write_video(constant_rate_path, generate_ramp_frames(12), rate=30)
    assert read_source_indices(constant_rate_path, fps=10) == [0, 3, 6, 9]


@pytest.mark.parametrize(
    ("crop", "top_intensity", "left_intensity"),
    [("center", 255, 255), ("pad", 0, 90), ("stretch", 255, 90)],
)
def test_crop_mode_determines_the_border_pixels(tmp_path, crop, top_intensity, left_intensity):
    wide_frames = np.full((2, 32, 128, 3), 255, np.uint8)
    wide_frames[:, :, :32] = 90
    write_video(tmp_path / "a.mkv", wide_frames)
    frame = next(read_frames(tmp_path / "a.mkv", Framing(size=16, crop=crop)))
    assert (frame[0, 8, 0], frame[8, 1, 0]) == (top_intensity, left_intensity)


@pytest.mark.parametrize("file_name", ["a.mkv", "a.avi", "a.mp4"])
def test_truncated_video_is_rejected(tmp_path, file_name):
    path = tmp_path / file_name
    noise_frames = np.random.default_rng(0).integers(0, 255, (75, 32, 32, 3), np.uint8)
    write_video(path, noise_frames, codec="mpeg4", pixel_format="yuv420p")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(VpegError, match=f"{file_name} cannot be read"):
        list(read_frames(path, Framing()))


def test_playlist_with_a_video_suffix_is_rejected(tmp_path):
    write_video(tmp_path / "private.mkv", generate_ramp_frames())
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mkv\n")
    with pytest.raises(VpegError, match="cannot be read"):
        list(read_frames(tmp_path / "a.mp4", Framing()))
