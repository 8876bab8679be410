"""Placeholders, confidences and skeleton settings in users' keypoint files."""

import numpy as np
import pytest
from support.sources import generate_random_walk, import_source, write_track

from vpeg_dist import VpegError
from vpeg_dist.data.missing_joints import mask_missing_joints


def import_track(directory, track, *overrides):
    write_track(directory / "source/wave/a.npy", track)
    (clip,) = import_source("keypoints", directory / "source", directory / "out", *overrides)
    return clip.keypoints


@pytest.mark.parametrize(
    "placeholder", [(0, 0), (-1, -1), (0.8, 0.8), (-999, -999), (9999, 9999), (1, 480)]
)
@pytest.mark.parametrize("is_rounded", [False, True])
def test_placeholders_become_nan(placeholder, is_rounded):
    tracks = np.stack([generate_random_walk(seed) for seed in range(20)])
    tracks = tracks.round() if is_rounded else tracks
    is_missing = np.random.default_rng(0).random((20, 30, 13, 1)) < 0.15
    is_missing[:, :, 5] = True
    masked = mask_missing_joints(np.where(is_missing, placeholder, tracks))
    np.testing.assert_array_equal(masked, np.where(is_missing, np.nan, tracks))


def test_sound_tracks_are_unchanged():
    for seed in range(20):
        track = generate_random_walk(seed)
        root_relative = track - track[:, :1]
        sound_tracks = [
            track.round(),
            root_relative,
            root_relative.round(),
            root_relative[:, [0, 0, 0, *range(1, 13)]],
            track[:, :1] - track[0, 0],
            (track[:, :1] - track[7, 0]).round(),
            np.arange(30.0)[:, None, None] * [1, 2],
            (np.arange(30) // 20)[:, None, None] * [0.5, 1],
        ]
        for sound_track in sound_tracks:
            np.testing.assert_array_equal(mask_missing_joints(sound_track), sound_track)


def test_single_point_that_jumps_to_the_origin_is_missing():
    track = generate_random_walk(0)[:, :1]
    track[10:13] = np.nan
    np.testing.assert_array_equal(mask_missing_joints(np.nan_to_num(track)), track)


def test_import_masks_zeros_but_keeps_the_root_at_the_origin(tmp_path):
    track = generate_random_walk(0).astype(np.float32)
    track -= track[:, 6:7].copy()
    expected_track = track.copy()
    expected_track[4:9, 2] = np.nan
    keypoints = import_track(tmp_path, np.nan_to_num(expected_track))
    np.testing.assert_array_equal(keypoints, expected_track)


def test_placeholder_in_all_three_columns_is_a_missing_joint(tmp_path):
    track = np.dstack([generate_random_walk(0), np.ones((30, 13))])
    track[3, 4] = -1
    keypoints = import_track(tmp_path, track, "min_confidence=0")
    assert np.argwhere(np.isnan(keypoints[..., 0])).tolist() == [[3, 4]]


@pytest.mark.parametrize("overrides", [[], ["min_confidence=0"]])
@pytest.mark.parametrize("depth", [-0.2, 3000])
def test_3d_keypoints_are_rejected_without_a_confidence_hint(tmp_path, overrides, depth):
    track = np.dstack([generate_random_walk(0), np.full((30, 13), depth)])
    with pytest.raises(VpegError, match="3-D keypoints are not supported") as error:
        import_track(tmp_path, track, *overrides)
    assert "set min_confidence" not in str(error.value).lower()


@pytest.mark.parametrize(
    ("track", "override", "message_pattern"),
    [
        (generate_random_walk(0)[:, 0], "seed=0", r"single point as \[30, 1, 2\]"),
        (generate_random_walk(0)[:, :3], "mirror=[1,2,0]", "0 maps to 1, but 1 maps to 2"),
        (generate_random_walk(0) / 100 + 5.4e6, "seed=0", "float32 precision"),
    ],
)
def test_invalid_track_is_rejected_with_its_cause(tmp_path, track, override, message_pattern):
    with pytest.raises(VpegError, match=message_pattern):
        import_track(tmp_path, track, override)
