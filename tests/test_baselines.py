"""The paper's baselines, SVG features, and the recipes at the paper's sizes."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.ndimage import correlate
from support.datasets import write_sliding_squares
from support.pipelines import SVG_OVERRIDES, build_pipeline

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.serialization import save_model
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.families.video.baselines.cdna import apply_kernels
from vpeg_dist.families.video.baselines.dfn import apply_local_filters
from vpeg_dist.families.video.evaluation.methods import STATIC_METHODS, ForecastMethod, FrameMethod
from vpeg_dist.families.video.evaluation.scoring import VideoEvaluator
from vpeg_dist.families.video.networks.appearance import PerceptualDistance
from vpeg_dist.training.executor import LocalExecutor


@pytest.fixture(scope="module")
def squares_dataset(workspace):
    return write_sliding_squares(workspace / "squares")


def build_small_vgg():
    """Return a seeded network of two blocks, in the layout of torchvision's VGG."""
    torch.manual_seed(0)
    features = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(4, 4, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(2),
        torch.nn.Conv2d(4, 4, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(4, 4, 3, padding=1),
        torch.nn.ReLU(),
    )
    return torch.nn.ModuleDict({"features": features})


def test_cdna_kernels_and_dfn_filters_match_scipy():
    frame = torch.rand(1, 2, 9, 9)
    kernels = torch.rand(1, 3, 5, 5)
    expected = [
        [correlate(plane, kernel, mode="constant") for plane in frame[0]] for kernel in kernels[0]
    ]
    np.testing.assert_allclose(apply_kernels(frame, kernels)[0], expected, atol=1e-5)
    filters = kernels[0, 0].flatten().expand(1, 9, 9, -1)
    np.testing.assert_allclose(apply_local_filters(frame, filters)[0], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("predictor_name", "step_count"), [("dfn", 80), ("cdna", 80), ("sv2p", 80), ("svg_lp", 250)]
)
def test_pixel_baseline_outperforms_static_methods_and_reloads_exactly(
    squares_dataset, tmp_path, predictor_name, step_count
):
    overrides = (
        *(f"predictor={predictor_name}", f"steps={step_count}", "horizon=5", "context=3"),
        *("validation.share=0", "pixels.width=4", "pixels.kernel=3", "network.width=32"),
        *("optimiser.lr=0.008", "precision=auto"),
    )
    pipeline = build_pipeline(squares_dataset, tmp_path, *overrides, recipe="videos")
    model = pipeline.train_model()
    evaluator = VideoEvaluator(
        protocol=pipeline.settings.resolved_protocol,
        methods={"baseline": FrameMethod(model.predictor), **STATIC_METHODS},
        codec=None,
        sample_count=3,
        seed=0,
    )
    test_clips = [squares_dataset.read_clip(record) for record in pipeline.clips.test]
    curves = evaluator.score_clips(test_clips).compute_curves("by_step")
    best_static_psnr = max(np.mean(curves["frozen"]), np.mean(curves["blank"]))
    assert np.mean(curves["baseline"]) > 1 + best_static_psnr

    save_model(model, tmp_path / "model")
    past = np.stack([clip.frames[:3] for clip in test_clips[:2]])
    frames = vpeg_dist.load(tmp_path / "model").predict(past, horizon=7, samples=3).frames
    np.testing.assert_array_equal(frames, model.predict(past, horizon=7, samples=3).frames)
    assert frames.shape == (2, 3, 7, 16, 16, 1)
    assert (frames[:, 0] != frames[:, 1]).any() == (predictor_name in ("sv2p", "svg_lp"))


@pytest.mark.parametrize(
    ("decoder", "predictor_name"),
    [("dcgan", "anchored"), ("dcgan", "unguided"), ("dcgan", "keypoint_vae"), ("vgg", "paper")],
)
def test_motion_predictor_on_svg_features_outperforms_static_methods(
    squares_dataset, workspace, tmp_path, decoder, predictor_name
):
    overrides = (
        *SVG_OVERRIDES,
        *(f"features.decoder={decoder}", f"predictor={predictor_name}", "features.augment=false"),
        *("features.steps=200", "steps=150", "horizon=5", "optimiser.lr=0.02"),
    )
    pipeline = build_pipeline(squares_dataset, workspace, *overrides, recipe="videos")
    save_model(pipeline.train_model(), tmp_path / "model")
    model = vpeg_dist.load(tmp_path / "model")
    evaluator = VideoEvaluator(
        protocol=model.settings.resolved_protocol,
        methods={"model": ForecastMethod(model.create_forecaster(model.bank)), **STATIC_METHODS},
        codec=model.codec,
        sample_count=5,
        seed=0,
    )
    test_clips = map(squares_dataset.read_clip, pipeline.clips.test)
    metrics = evaluator.score_clips(test_clips).compute_metrics()
    best_static_psnr = max(metrics["frozen/psnr_best"], metrics["blank/psnr_best"])
    assert metrics["model/psnr_best"] > 0.5 + best_static_psnr


def test_perceptual_distance_matches_the_source_vgg():
    vgg = build_small_vgg()
    images, targets = torch.rand(2, 2, 3, 8, 8)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    block_distances = [
        (layers((images - mean) / std) - layers((targets - mean) / std)).abs().mean((1, 2, 3))
        for layers in (vgg.features[:4], vgg.features[:9])
    ]
    actual = PerceptualDistance(vgg.state_dict())(images, targets)
    torch.testing.assert_close(actual, sum(block_distances) / 2)


def test_pickled_vgg_file_is_rejected(squares_dataset, tmp_path):
    path = tmp_path / "vgg.pth"
    torch.save(build_small_vgg().state_dict(), path)
    with pytest.raises(VpegError, match=r"vgg\.pth is not a \.safetensors"):
        build_pipeline(
            squares_dataset, tmp_path, f"features.vgg_file={path}", recipe="videos"
        ).train_model()


@pytest.mark.parametrize(
    ("recipe", "predictor_name", "frame_size"),
    [
        *(("paper_mnist", name, 64) for name in ("paper", "svg_lp", "dfn")),
        *(("paper_bair", name, 64) for name in ("paper", "svg_lp", "cdna", "sv2p")),
        *(("paper_penn", name, 128) for name in ("paper", "keypoint_vae")),
    ],
)
def test_paper_size_recipe_runs_training_steps(workspace, recipe, predictor_name, frame_size):
    directory = workspace / recipe
    dataset = write_sliding_squares(
        directory / "data",
        size=frame_size,
        channel_count=1 if "mnist" in recipe else 3,
        clip_count=3,
        frame_count=34 if frame_size > 64 else 30,
    )
    vgg_path = directory / "vgg.safetensors"
    save_file(build_small_vgg().state_dict(), vgg_path)
    overrides = (
        *(f"data={dataset.directory}", f"predictor={predictor_name}", "steps=2", "batch=1"),
        *("features.steps=2", "features.batch=1", f"features.vgg_file={vgg_path}"),
        "validation.share=0",
    )
    stage_records = defaultdict(list)
    pipeline = create_pipeline(
        parse_train_arguments([recipe, *overrides]),
        dataset,
        executor=LocalExecutor(),
        workspace=directory,
        on_metrics=lambda stage_name, record: stage_records[stage_name].append(record),
    )
    pipeline.train_model()
    assert [record["step"] for record in stage_records["predictor"]] == [1, 2]
    if recipe == "paper_penn":
        first_record = stage_records["disentangler"][0]
        assert {"loss/perceptual", "loss/generator", "loss/discriminator"} <= set(first_record)


def test_frame_size_that_is_not_a_power_of_two_is_rejected_before_training(tmp_path):
    dataset = write_sliding_squares(tmp_path / "data", size=24)
    with pytest.raises(VpegError, match="power of two"):
        build_pipeline(dataset, tmp_path, "predictor=cdna", recipe="videos").train_model()
