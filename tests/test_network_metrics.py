"""FVD, action accuracy and the images of an evaluation."""

import numpy as np
import pytest
import torch
from support.datasets import write_sliding_squares
from support.pipelines import build_pipeline
from support.scoring import score_pipeline, write_pose_dataset

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.families.serialization import save_model
from vpeg_dist.families.video.evaluation.frechet import compute_frechet_distance

SLIDING_SQUARE_OVERRIDES = (
    *("features.decoder=warp", "features.points=1", "features.width=8", "features.lr=0.05"),
    *("features.steps=80", "features.augment=false", "motion.frame=image", "motion.unit=8"),
)


class FakeI3d(torch.nn.Module):
    """Assert the input contract of I3D, and return 400 local averages of `video`."""

    def forward(self, video, rescale: bool, resize: bool, return_features: bool):
        assert return_features and not rescale and not resize
        assert list(video.shape[1:]) == [3, 10, 224, 224]
        assert abs(video.min() + 1) < 1e-5 and video.max() < 1.001
        return torch.nn.functional.adaptive_avg_pool3d(video[:, :1], (4, 10, 10)).flatten(1)


@pytest.fixture(scope="module")
def evaluate_arguments(workspace):
    dataset = write_sliding_squares(workspace / "data")
    pipeline = build_pipeline(dataset, workspace, *SLIDING_SQUARE_OVERRIDES, recipe="videos")
    save_model(pipeline.train_model(), workspace / "model")
    return f"model={workspace / 'model'}", f"data={dataset.directory}", "samples.n=4"


def test_frechet_distance_matches_its_closed_form():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(50, 6))
    whitened = np.linalg.qr(rows - rows.mean(0)).Q * 49**0.5  # Its covariance is the identity.
    rotation = np.linalg.qr(rng.normal(size=(6, 6))).Q
    first_std, second_std, shift = rng.uniform(1, 3, (3, 6))
    distance = compute_frechet_distance(
        (whitened * first_std) @ rotation, (whitened * second_std + shift) @ rotation
    )
    expected = np.square(first_std - second_std).sum() + np.square(shift).sum()
    assert distance == pytest.approx(expected)

    singular_rows = rng.normal(size=(5, 400))  # Far fewer rows than columns.
    distance = compute_frechet_distance(singular_rows, singular_rows + 1)
    assert distance == pytest.approx(400, abs=1e-3)


def test_fvd_is_unavailable_without_i3d_weights(evaluate_arguments):
    result = vpeg_dist.evaluate(*evaluate_arguments)
    assert "i3d_file" in result["unavailable"]["fvd"]
    assert not [name for name in result["metrics"] if "fvd" in name]
    curve = result["ssim_by_samples"]["test"]
    assert curve == sorted(curve)
    assert curve[-1] == pytest.approx(result["metrics"]["test/ssim_best"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_network_metrics_rank_the_model_above_blank_frames(evaluate_arguments, tmp_path):
    torch.jit._script.script(FakeI3d()).save(tmp_path / "i3d.pt")
    result = vpeg_dist.evaluate(
        *evaluate_arguments,
        f"metrics.i3d_file={tmp_path}/i3d.pt",
        "metrics.action=true",
        "metrics.action_steps=60",
        "metrics.random_examples=true",
        f"out={tmp_path}",
    )
    metrics = result["metrics"]
    assert max(metrics["test/fvd"], metrics["real/fvd"]) < metrics["blank/fvd"]
    assert metrics["test/fvd_clips"] == metrics["real/fvd_clips"] == metrics["test/windows"]
    assert metrics["real/action_accuracy"] == 1
    assert metrics["blank/action_accuracy"] == 0.5
    assert metrics["test/action_accuracy"] > 0.8
    assert metrics["random_examples/psnr_best"] < metrics["test/psnr_best"]
    for image_name in ("trajectories.png", "random_examples/filmstrip-1.png"):
        assert (tmp_path / "pictures" / image_name).exists()


def test_action_accuracy_is_computed_from_keypoints(penn_dataset, tmp_path):
    save_model(build_pipeline(penn_dataset, tmp_path).train_model(), tmp_path / "model")
    result = vpeg_dist.evaluate(
        f"model={tmp_path}/model",
        f"data={penn_dataset.directory}",
        "metrics.action=true",
        "metrics.action_steps=30",
    )
    assert result["metrics"]["real/action_accuracy"] > 0.9
    assert result["metrics"]["test/action_accuracy"] > 0.9


def test_action_accuracy_is_computed_with_an_energy_critic(tmp_path):
    groups = [(label, split, 3) for label in ("bow", "kick") for split in ("train", "test")]
    overrides = ("steps=1", "critic=energy", "metrics.action=true", "metrics.action_steps=30")
    pipeline = build_pipeline(write_pose_dataset(tmp_path, *groups), tmp_path, *overrides)
    assert score_pipeline(pipeline)["metrics"]["test/action_accuracy"] > 0.9


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_fvd_is_computed_with_an_energy_critic(tmp_path):
    torch.jit._script.script(FakeI3d()).save(tmp_path / "i3d.pt")
    dataset = write_sliding_squares(tmp_path / "data", clip_count=12)
    overrides = (
        *SLIDING_SQUARE_OVERRIDES,
        *("steps=1", "features.steps=1", "critic=energy", f"metrics.i3d_file={tmp_path}/i3d.pt"),
        "classes.test=[across]",
    )
    result = score_pipeline(build_pipeline(dataset, tmp_path, *overrides, recipe="videos"))
    assert result["metrics"]["test/fvd_clips"] == 2
    assert 0 < result["metrics"]["test/fvd"] < np.inf


def test_invalid_i3d_file_is_rejected(evaluate_arguments, tmp_path):
    (tmp_path / "i3d.pt").write_text("not a network")
    with pytest.raises(VpegError, match=r"i3d\.pt is not a valid I3D TorchScript file"):
        vpeg_dist.evaluate(*evaluate_arguments, f"metrics.i3d_file={tmp_path}/i3d.pt")
