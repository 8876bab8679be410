"""Measurement of frame rates from timestamps, and resampling of a dataset to one rate."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from support.media import generate_indexed_frames, get_indices, write_indexed_video

from vpeg_dist import VpegError
from vpeg_dist.config.importers import Framing, KthSettings, VideoSettings
from vpeg_dist.data.importers.kth import KthImporter
from vpeg_dist.data.importers.staging import open_serial_mapper
from vpeg_dist.data.importers.videos import VideoImporter
from vpeg_dist.data.media import decoding
from vpeg_dist.data.media.frames import read_frames
from vpeg_dist.data.media.timing import probe_frame_rate, select_common_rate


def read_indices(path, fps=None):
    return get_indices(read_frames(path, Framing(fps=fps)))


def import_source(importer, output_directory):
    return importer.import_clips(output_directory, {"kind": "videos"}, open_serial_mapper)


@pytest.mark.parametrize("rate", [25, Fraction(30000, 1001), 60])
@pytest.mark.parametrize(
    ("file_name", "codec"),
    [
        ("a.avi", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "mpeg4"),
    ],
)
def test_constant_rate_video_with_b_frames_yields_each_frame_once(tmp_path, file_name, codec, rate):
    options = {"bf": "2", "b_strategy": "0"}
    path = write_indexed_video(tmp_path / file_name, 30, codec=codec, rate=rate, options=options)
    assert probe_frame_rate(path) == pytest.approx(float(rate), rel=0.002)
    assert read_indices(path) == list(range(30))
    assert read_indices(path, fps=float(rate) / 3) == list(range(0, 30, 3))


@pytest.mark.parametrize("seed", range(5))
def test_jittered_timestamps_override_the_rate_in_the_header(tmp_path, seed):
    milliseconds = np.random.default_rng(seed).integers(29, 38, 60).cumsum()
    path = write_indexed_video(tmp_path / "a.mkv", 60, rate=1000, milliseconds=milliseconds)
    assert probe_frame_rate(path) == pytest.approx(30.3, rel=0.04)
    assert read_indices(path) == list(range(60))


@pytest.mark.parametrize("codec", ["mpeg4", "libx264"])
@pytest.mark.parametrize("file_name", ["a.mp4", "a.mkv", "a.avi"])
def test_pause_repeats_a_frame_and_does_not_lower_the_rate(tmp_path, file_name, codec):
    milliseconds = [0, 40, 80, 240, 280, 320]
    path = write_indexed_video(
        tmp_path / file_name, 6, codec=codec, milliseconds=milliseconds, options={"bf": "0"}
    )
    assert probe_frame_rate(path) == 25
    assert read_indices(path) == [0, 1, 2, 2, 2, 2, 3, 4, 5]


def test_mpeg_program_stream_with_sparse_timestamps_yields_each_frame_once(tmp_path):
    path = write_indexed_video(tmp_path / "a.mpg", 47, codec="mpeg2video", rate=30)
    assert read_indices(path) == list(range(47))


def test_concatenated_mpeg_files_yield_each_frame_once(tmp_path):
    path = write_indexed_video(tmp_path / "a.mpg", 20, codec="mpeg2video")
    path.write_bytes(path.read_bytes() * 2)
    assert read_indices(path) == list(range(20)) * 2


def test_file_too_large_to_buffer_yields_the_same_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BUFFERED_FILE_BYTES", 0)
    path = write_indexed_video(tmp_path / "a.mp4", 30, codec="libx264")
    assert read_indices(path) == list(range(30))


@pytest.mark.parametrize(
    ("delays", "expected_fps", "expected_indices_at_10_fps"),
    [
        ([30, 40, 30] * 4, 30, [0, 3, 6, 9]),
        ([50] * 12, 20, [0, 2, 4, 6, 8, 10]),
        ([0] * 12, None, list(range(12))),
        ([40] * 11 + [2000], None, list(range(12))),
        ([500] + [40] * 11, None, list(range(12))),
    ],
)
def test_only_gifs_with_regular_delays_have_a_rate(
    tmp_path, delays, expected_fps, expected_indices_at_10_fps
):
    path = tmp_path / "a.gif"
    images = [Image.fromarray(frame) for frame in generate_indexed_frames(12)]
    images[0].save(path, save_all=True, append_images=images[1:], duration=delays)
    assert probe_frame_rate(path) == expected_fps
    assert read_indices(path) == list(range(12))
    assert read_indices(path, fps=10) == expected_indices_at_10_fps


@pytest.mark.parametrize(
    ("rates", "expected_fps"),
    [
        ([], None),
        ([60, 25], 25),
        ([25, 25, 29.97, 30, 30], 30),
        ([25, 25.1, 30, 30], 25),
        ([24, 25, 25], 25),
    ],
)
def test_common_rate_merges_close_rates_and_prefers_the_lower(rates, expected_fps):
    assert select_common_rate(rates) == select_common_rate(rates[::-1]) == expected_fps


def test_close_rate_is_not_resampled(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 64, codec="mpeg4", rate=100)
    assert read_indices(path, fps=101) == list(range(64))


def test_import_resamples_to_the_most_common_rate_and_stores_it(tmp_path):
    source = tmp_path / "wave"
    write_indexed_video(source / "a.mkv", 10, rate=25)
    write_indexed_video(source / "b.mkv", 12, rate=25)
    write_indexed_video(source / "c.mkv", 60, rate=100)
    (source / "d.mkv").write_bytes(b"not a video")
    settings = VideoSettings(source=str(source), test_share=0, skip_unreadable=True)
    dataset = import_source(VideoImporter(settings), tmp_path / "out")
    assert dataset.framing.fps == 25
    assert [record.length for record in dataset.records] == [10, 12, 15]
    assert list(dataset.manifest["skipped"]) == ["d.mkv"]


def test_kth_segment_past_the_end_of_its_video_is_rejected(tmp_path):
    write_indexed_video(tmp_path / "kth" / "boxing" / "person02_boxing_d1_uncomp.avi", 12)
    (tmp_path / "kth" / "00sequences.txt").write_text("person02_boxing_d1 frames 1-4, 8-20")
    importer = KthImporter(KthSettings(source=str(tmp_path / "kth")))
    with pytest.raises(VpegError, match=r"has 12 frames, but .* segment 8-20"):
        import_source(importer, tmp_path / "out")
