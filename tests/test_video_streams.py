"""Stream selection, truncation, orientation, transparency and HDR in video files."""

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image
from support.media import add_video_stream, encode_frames, generate_indexed_frames, get_indices

from vpeg_dist import VpegError
from vpeg_dist.config.importers import Framing
from vpeg_dist.data.media.frames import read_frames


def read_array(path):
    return np.array(list(read_frames(path, Framing())))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_rotates_and_reflects(tmp_path, degrees, is_mirrored):
    frames = np.random.default_rng(0).integers(0, 255, (2, 64, 64, 3), np.uint8)
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = add_video_stream(container, "png", pixel_format="rgb24")
        stream.set_display_rotation(degrees, hflip=is_mirrored)
        encode_frames(stream, frames)
    rotated_frames = np.rot90(frames, degrees // 90, axes=(1, 2))
    expected_frames = rotated_frames[:, :, ::-1] if is_mirrored else rotated_frames
    np.testing.assert_array_equal(read_array(tmp_path / "a.mov"), expected_frames)


@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv"])
def test_cover_image_before_the_video_stream_is_ignored(tmp_path, file_name):
    with av.open(tmp_path / file_name, "w") as container:
        cover_stream = add_video_stream(container, "mjpeg", pixel_format="yuvj420p")
        if file_name == "a.mp4":
            cover_stream.disposition = Disposition.attached_pic
        stream = add_video_stream(container, "mpeg4")
        encode_frames(cover_stream, np.zeros((1, 64, 64, 3), np.uint8))
        encode_frames(stream, generate_indexed_frames(10))
    assert get_indices(read_array(tmp_path / file_name)) == list(range(10))


@pytest.mark.parametrize("file_name", ["a.mkv", "a.avi", "a.mov", "a.wmv"])
def test_truncation_is_distinguished_from_a_longer_audio_stream(tmp_path, file_name):
    path = tmp_path / file_name
    frames = np.random.default_rng(0).integers(0, 255, (75, 64, 64, 3), np.uint8)
    options = {"movflags": "faststart"} if file_name == "a.mov" else {}
    with av.open(path, "w", options=options) as container:
        stream = add_video_stream(container, "mpeg4")
        audio_stream = container.add_stream("mp2", 16000, layout="mono", bit_rate=16000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 6 * 16000), np.int16), layout="mono")
        silence.sample_rate = 16000
        silence.pts = 0
        container.mux(audio_stream.encode(silence) + audio_stream.encode())
        encode_frames(stream, frames)
    assert len(read_array(path)) == 75
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(VpegError, match=f"{file_name} cannot be read.*truncated"):
        read_array(path)


def test_gif_is_rejected_only_if_truncated_within_a_frame(tmp_path):
    path = tmp_path / "a.gif"
    frames = np.random.default_rng(0).integers(0, 255, (5, 64, 64, 3), np.uint8)
    images = [Image.fromarray(frame) for frame in frames]
    images[0].save(path, save_all=True, append_images=images[1:], duration=40)
    content = path.read_bytes()
    for complete_content in (content[:-1], content + b"\r\n"):
        path.write_bytes(complete_content)
        assert len(read_array(path)) == 5
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(VpegError, match="truncated"):
        read_array(path)


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_transparent_pixels_of_webm_are_black(tmp_path, codec):
    frames = np.zeros((3, 64, 64, 4), np.uint8)
    frames[:, :32] = (0, 255, 0, 0)
    frames[:, 32:] = (255, 0, 0, 255)
    with av.open(tmp_path / "a.webm", "w") as container:
        options = {"auto-alt-ref": "0"}
        stream = add_video_stream(container, codec, pixel_format="yuva420p", options=options)
        encode_frames(stream, frames, source_format="rgba")
    colors = read_array(tmp_path / "a.webm")[:, [8, 56], 8]
    np.testing.assert_allclose(colors, [[(0, 0, 0), (255, 0, 0)]] * 3, atol=6)


def test_color_of_transparent_pixels_does_not_blend_into_opaque_ones(tmp_path):
    pixels = np.zeros((128, 128, 4), np.uint8)
    pixels[::2] = (0, 255, 0, 0)
    pixels[1::2] = (200, 0, 0, 255)
    Image.fromarray(pixels).save(tmp_path / "1.png")
    np.testing.assert_allclose(read_array(tmp_path)[0, 8, 8], (100, 0, 0), atol=2)


# The signal levels of an 18% gray card and of reference white, from table 1 of ITU-R BT.2408.
@pytest.mark.parametrize(("transfer", "gray", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_reference_levels_are_tone_mapped(tmp_path, transfer, gray, white):
    levels = np.array([0, gray, white, 1])[:, None, None, None]
    frames = (65535 * levels * np.ones((64, 64, 3))).astype(np.uint16)
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = add_video_stream(container, "ffv1", pixel_format="yuv420p10le")
        stream.codec_context.color_trc = transfer
        stream.codec_context.color_primaries = 9
        encode_frames(stream, frames, source_format="rgb48le")
    expected_gray = 255 * (26 / 203) ** (1 / 2.4)  # The card is displayed at 26 nits.
    intensities = read_array(tmp_path / "a.mkv")[:, 8, 8, 1]
    np.testing.assert_allclose(intensities, [0, expected_gray, 244, 255], atol=3)
