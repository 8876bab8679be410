"""Detection of re-encoded, rescaled, trimmed and rounded copies during an import."""

import numpy as np
import pytest
from support.datasets import write_penn_labels, write_video
from support.sources import (
    generate_random_walk,
    generate_scene,
    get_splits,
    import_source,
    write_random_walks,
    write_track,
)

from vpeg_dist import VpegError


def get_merged_names(dataset):
    """Return the source of each clip that is not its own source."""
    return {
        record.name: record.source for record in dataset.records if record.name != record.source
    }


def write_lossy_video(path, frames):
    write_video(path, frames, codec="libx264", pixel_format="yuv420p")


def test_video_copies_share_a_source_and_other_motion_does_not(tmp_path):
    directory = tmp_path / "source/a"
    for seed in range(8):
        write_video(directory / f"{seed}.mkv", generate_scene(seed))
    write_lossy_video(directory / "encoded.mp4", generate_scene(0))
    write_lossy_video(directory / "scaled.mp4", generate_scene(1).repeat(2, 1).repeat(2, 2))
    write_lossy_video(directory / "trimmed.mp4", generate_scene(2)[5:-2])
    assert get_merged_names(import_source("videos", directory.parent, tmp_path / "out")) == {
        "a/encoded.mp4": "a/0.mkv",
        "a/scaled.mp4": "a/1.mkv",
        "a/trimmed.mp4": "a/2.mkv",
    }


def test_video_copy_in_the_other_split_is_rejected(tmp_path):
    write_video(tmp_path / "source/train/a/original.mkv", generate_scene(0))
    write_lossy_video(tmp_path / "source/test/a/copy.mp4", generate_scene(0))
    with pytest.raises(VpegError, match=r"copy\.mp4.*original\.mkv.*near-duplicates"):
        import_source("videos", tmp_path / "source", tmp_path / "out")


def test_simple_synthetic_videos_are_distinct(tmp_path):
    directory = tmp_path / "source/a"
    for index, (top, left, speed) in enumerate([(8, 0, 2), (9, 0, 2), (8, 2, 2), (8, 0, 3)]):
        frames = np.zeros((14, 64, 64, 3), np.uint8)
        for time, frame in enumerate(frames):
            frame[top : top + 16, left + speed * time :][:, :16] = 255
        write_video(directory / f"square{index}.mkv", frames)
        ramp = np.arange(index, 140, 10, np.uint8)[:, None, None, None] + np.zeros_like(frames)
        write_video(directory / f"ramp{index}.mkv", ramp)
    assert not get_merged_names(import_source("videos", directory.parent, tmp_path / "out"))


@pytest.mark.parametrize("scale", [1, 1 / 400])
def test_rounded_tracks_share_a_source_and_shifted_tracks_do_not(tmp_path, scale):
    directory = tmp_path / "source/a"
    tracks = [generate_random_walk(seed) * scale for seed in range(20)]
    tracks[1][3:6, 2] = np.nan
    copies = {
        "float32": tracks[0].astype(np.float32),
        "rounded": tracks[1].round(0 if scale == 1 else 3),
        "float16": tracks[2].astype(np.float16),
        "trimmed": tracks[3][4:].round(4),
    }
    for name, track in {**dict(enumerate(tracks)), **copies, "shifted": tracks[4] + scale}.items():
        write_track(directory / f"{name}.npy", track)
    expected = {f"a/{name}.npy": f"a/{index}.npy" for index, name in enumerate(copies)}
    dataset = import_source("keypoints", directory.parent, tmp_path / "out")
    assert get_merged_names(dataset) == expected


def test_track_copy_in_the_other_split_is_rejected(tmp_path):
    write_random_walks(tmp_path / "source/train/a", range(2))
    write_track(tmp_path / "source/test/a/copy.npy", generate_random_walk(1).round(2))
    with pytest.raises(VpegError, match=r"copy\.npy.*1\.npy.*near-duplicates"):
        import_source("keypoints", tmp_path / "source", tmp_path / "out")


def test_published_split_is_kept_and_its_duplicates_are_logged(tmp_path, caplog):
    (tmp_path / "labels").mkdir()
    track = generate_random_walk(0)
    write_penn_labels(tmp_path / "labels/0001.mat", track, is_training=True)
    write_penn_labels(tmp_path / "labels/0002.mat", track.round(), is_training=False)
    dataset = import_source("penn_action", tmp_path, tmp_path / "out")
    assert get_splits(dataset) == {"0001": "train", "0002": "test"}
    assert "'0001' and '0002'" in caplog.text
