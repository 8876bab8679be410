"""Video metrics, compared with hand-computed cases and with scikit-image."""

from math import nan

import numpy as np
import pytest
import torch
from pytest import approx
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.families.video.evaluation.metrics import (
    compute_keypoint_scores,
    compute_pixel_scores,
    compute_ssim,
    is_scorable,
)


def compute_rmse(first, second):
    return np.sqrt(np.mean((first - second) ** 2))


def test_keypoint_scores_are_normalized_and_ignore_missing_joints():
    last_pose = np.array([[[0, 0], [10, 4], [nan, nan]]])
    target = np.array([[[[0, 0], [nan, nan], [7, 7]], [[0, 0], [10, 4], [7, 7]]]])
    samples = np.nan_to_num(target)[:, None].repeat(3, axis=1)
    samples[0, :, :, :, 0] += np.array([3, 1, -2])[:, None, None]
    samples[0, :, :, 2] = 999  # Joint 2 is missing in the last context frame, so it is not scored.
    scores = compute_keypoint_scores(samples, target, last_pose)
    assert scores.best == approx([0.1])
    assert scores.mean == approx([0.2])
    assert scores.winner.tolist() == [1]
    assert scores.energy == approx([0.2 - (0.2 + 0.5 + 0.3) / 3 / 2])


def test_windows_with_too_few_visible_joints_are_not_scorable():
    pose = np.arange(26.0).reshape(13, 2)
    joint_indices = np.arange(13)[:, None]
    six_joint_pose = np.where(joint_indices < 6, pose, nan)
    five_joint_pose = np.where(joint_indices < 5, pose, nan)
    disjoint_pose = np.where(joint_indices < 6, nan, pose)
    assert is_scorable(six_joint_pose, pose[None])
    assert not is_scorable(five_joint_pose, pose[None])
    assert not is_scorable(six_joint_pose, disjoint_pose[None])


def test_window_starts_follow_the_protocol_stride():
    assert list(Protocol.parse_name("penn-5-16").get_window_starts(29)) == [0, 4, 8]
    assert list(Protocol.parse_name("mnist-5-17").get_window_starts(60)) == [0]


def test_pixel_scores_match_scikit_image_and_select_one_whole_sample():
    rng = np.random.default_rng(0)
    target = rng.random((1, 3, 8, 8, 1), np.float32)
    noise_scales = np.array([[0, 0.3, 0.3], [0.03, 0.03, 0.03]], np.float32)
    noise = rng.normal(size=(1, 2, 3, 8, 8, 1)).astype(np.float32)
    samples = target[:, None] + noise_scales.reshape(1, 2, 3, 1, 1, 1) * noise
    scores = compute_pixel_scores(torch.tensor(samples), torch.tensor(target), slice(None, None, 2))

    worst_sample, best_sample = samples[0]
    best_psnr = [
        peak_signal_noise_ratio(target[0, step], best_sample[step], data_range=1)
        for step in range(3)
    ]
    worst_final_psnr = peak_signal_noise_ratio(target[0, 2], worst_sample[2], data_range=1)
    assert scores.by_step[0] == approx(best_psnr, abs=1e-4)
    assert scores.best == approx([(best_psnr[0] + best_psnr[2]) / 2], abs=1e-4)
    expected_mean = (40 + worst_final_psnr + best_psnr[0] + best_psnr[2]) / 4
    assert scores.mean == approx([expected_mean], abs=1e-4)
    total_error = compute_rmse(worst_sample, target) + compute_rmse(best_sample, target)
    expected_energy = (total_error - compute_rmse(worst_sample, best_sample)) / 2
    assert scores.energy == approx([expected_energy], abs=1e-5)


@pytest.mark.parametrize("shape", [(64, 64, 3), (17, 40, 1)])
@pytest.mark.parametrize("contrast", [1, 0.02])
def test_ssim_matches_scikit_image(shape, contrast):
    rng = np.random.default_rng(0)
    target = 1 - contrast * rng.random((2, *shape))
    samples = (target + rng.normal(0, 0.2 * contrast, (3, 2, *shape))).clip(0, 1)
    samples[0] = 0
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    expected = [
        [
            structural_similarity(frame, target_frame, data_range=1, **options)
            for frame, target_frame in zip(sample, target, strict=True)
        ]
        for sample in samples
    ]
    actual = compute_ssim(torch.tensor(samples).float(), torch.tensor(target).float())
    np.testing.assert_allclose(actual, expected, atol=1e-4)
