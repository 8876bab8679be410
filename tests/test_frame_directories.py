"""Selection, order and pixel types of the images in a directory of frames."""

from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support.media import get_intensities

from vpeg_dist import VpegError
from vpeg_dist.config.importers import Framing
from vpeg_dist.data.file_listing import to_natural_sort_key
from vpeg_dist.data.media.frame_names import select_frames
from vpeg_dist.data.media.frames import read_frames


def select_stems(stems):
    names = sorted((f"{stem}.jpg" for stem in stems), key=to_natural_sort_key)
    return [path.stem for path in select_frames([Path("take", name) for name in names])]


def write_uniform_images(directory, values, dtype):
    for index, value in enumerate(values):
        Image.fromarray(np.full((16, 16), value, dtype)).save(directory / f"{index}.tif")


def read_intensities(directory):
    return get_intensities(read_frames(directory, Framing(size=16))).tolist()


@pytest.mark.parametrize(
    "stems",
    [
        "17.0 17.25 17.5 17.75 18.0",
        "t0 t0.125 t0.5 t1 t10",
        "0.00 0.50 1.00 1.50",
        "take1.8 take1.9 take1.10 take1.11",
        "cam2_9 cam2_10 cam2_11",
        "1_9f3a 2_c07b 10_9f3a",
        "10-00-59_0 10-00-59_1 10-01-00_0 10-01-00_1",
        "1700000000_000 1700000000_500 1700000001_000 1700000001_500",
        "a b c",
    ],
)
def test_frames_are_in_numeric_order(stems):
    assert select_stems(stems.split()) == stems.split()


@pytest.mark.parametrize("stem", ["Folder", "cover", "thumbnail"])
def test_unnumbered_image_is_not_a_frame(stem):
    assert select_stems(["f0", "f1", "f2", stem]) == ["f0", "f1", "f2"]


@pytest.mark.parametrize(
    "stems",
    [
        "flow_x_0 flow_x_1 img_1 img_2",
        "0_depth 0_rgb 1_depth 1_rgb",
        "cam1_0 cam1_1 cam2_0 cam2_1",
        "0_cam1 0_cam2 1_cam1 1_cam2",
        "0 1 1_copy 2",
        "0 1 2 thumbnail_64",
    ],
)
def test_several_sequences_in_one_directory_are_rejected(stems):
    with pytest.raises(VpegError, match="take has images of more than one sequence"):
        select_stems(stems.split())


def test_unnumbered_image_with_the_name_of_the_sequence_is_rejected():
    with pytest.raises(VpegError, match=r"frame\.jpg is named like"):
        select_stems(["frame", "frame (1)", "frame (2)"])


@pytest.mark.parametrize(
    ("dtype", "values", "expected_intensities"),
    [
        (np.float32, [0, 0.5, 1], [0, 127, 255]),
        (np.float32, [1, 100, 255], [1, 100, 255]),
        (np.uint16, [0, 4095, 65535], [0, 15, 255]),
        (np.int32, [0, 4095, 65535], [0, 15, 255]),
    ],
)
def test_value_range_is_determined_for_the_whole_clip(
    tmp_path, dtype, values, expected_intensities
):
    write_uniform_images(tmp_path, values, dtype)
    assert read_intensities(tmp_path) == expected_intensities


@pytest.mark.parametrize(
    ("dtype", "values", "cause"),
    [
        (np.uint16, [0, 4095], "bit depth"),
        (np.uint16, [0, 16383], "bit depth"),
        (np.int32, [30_000, 1 << 24], "bit depth"),
        (np.float32, [-1, 1], "float32"),
        (np.float32, [0, 8], "float32"),
        (np.float32, [0.5, np.nan], "float32"),
    ],
)
def test_ambiguous_value_range_is_rejected(tmp_path, dtype, values, cause):
    write_uniform_images(tmp_path, values, dtype)
    with pytest.raises(VpegError, match=cause):
        read_intensities(tmp_path)


def test_12_bit_values_in_a_16_bit_color_image_are_rejected(tmp_path):
    def write_png(name, value):
        frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), value, np.uint16), "rgb48be")
        encoder = av.CodecContext.create("png", "w")
        encoder.width = encoder.height = 16
        encoder.pix_fmt = "rgb48be"
        (tmp_path / name).write_bytes(
            b"".join(map(bytes, encoder.encode(frame) + encoder.encode()))
        )

    write_png("1.png", 4095)
    with pytest.raises(VpegError, match="bit depth"):
        read_intensities(tmp_path)
    write_png("2.png", 65535)
    assert read_intensities(tmp_path) == [15, 255]


@pytest.mark.parametrize("file_name", ["1.tif", "1.png", "1.webp"])
def test_multi_frame_image_is_rejected(tmp_path, file_name):
    images = [Image.new("L", (16, 16), intensity) for intensity in (0, 200)]
    images[0].save(tmp_path / file_name, save_all=True, append_images=images[1:])
    with pytest.raises(VpegError, match=f"{file_name} is a multi-page or animated"):
        read_intensities(tmp_path)


def test_tiff_with_a_thumbnail_page_is_one_frame(tmp_path):
    image = Image.new("L", (16, 16), 90)
    image.save(tmp_path / "1.tif", save_all=True, append_images=[Image.new("L", (4, 4))])
    assert read_intensities(tmp_path) == [90]
