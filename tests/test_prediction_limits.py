"""The memory bound of prediction, and the limits of served requests."""

import tracemalloc

import numpy as np
import pytest
import torch
from support.datasets import write_sliding_squares
from support.pipelines import build_pipeline

from vpeg_dist import VpegError
from vpeg_dist.config.importers import Framing
from vpeg_dist.config.retrieval import MotionSettings
from vpeg_dist.data.clip import Skeleton
from vpeg_dist.families.model import ModelCard
from vpeg_dist.families.registry import get_family
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.families.shapes import matching, pointnet
from vpeg_dist.families.video.inference import codec, forecast, frame_sampling
from vpeg_dist.families.video.predictors.training_free import ConstantVelocityPredictor

PIXEL_OVERRIDES = ("context=3", "pixels.width=4", "pixels.kernel=3", "network.width=8")
POINTNET_OVERRIDES = ("gpointnet.widths=[4,4]", "gpointnet.head=[4]", "gpointnet.chain=3")


def build_untrained_model(input_shape, *arguments):
    """Return a seeded model without a bank. `arguments` are a recipe and its overrides."""
    settings = parse_train_arguments([*arguments, "data=unused"])
    card = ModelCard(
        classes=["a"],
        input_shape=input_shape,
        skeleton=Skeleton(),
        framing=Framing(),
        data_fingerprint="",
        seen=[],
        weights="",
        scores={},
    )
    torch.manual_seed(0)
    model = get_family(settings).get_model_class(settings)(settings, card)
    for network in model.get_networks().values():
        network.eval()
    return model


def record_output_sizes(monkeypatch, owner, name):
    """Return a list that receives the row count of each result of the function `owner.name`."""
    function = getattr(owner, name)
    sizes = []

    def record_size(*args, **kwargs):
        output = function(*args, **kwargs)
        sizes.append(output.shape[:-3].numel())
        return output

    monkeypatch.setattr(owner, name, record_size)
    return sizes


@pytest.fixture(scope="module")
def pose_model(penn_dataset, workspace):
    return build_pipeline(penn_dataset, workspace, "steps=1", "validation.share=0").train_model()


@pytest.fixture(scope="module")
def poses(penn_dataset):
    return np.stack([clip.keypoints[:5] for clip in penn_dataset])


def test_working_memory_does_not_grow_with_the_sample_count(pose_model, poses, monkeypatch):
    monkeypatch.setattr(forecast, "MAX_ROWS_PER_BATCH", 1)

    def measure_working_bytes(sample_count):
        tracemalloc.start()
        try:
            prediction = pose_model.predict(keypoints=poses[:4], horizon=17, samples=sample_count)
            return tracemalloc.get_traced_memory()[1] - prediction.keypoints.nbytes
        finally:
            tracemalloc.stop()

    pose_model.predict(keypoints=poses[:1])  # Loads the bank.
    assert measure_working_bytes(240) < 1.5 * measure_working_bytes(40)


def test_poses_do_not_depend_on_the_batch_length(pose_model, poses, monkeypatch):
    monkeypatch.setattr(forecast, "CPU_TOKENS_PER_CHUNK", 200)
    expected = pose_model.predict(keypoints=poses[:5], horizon=35, samples=7).to_arrays()
    monkeypatch.setattr(forecast, "MAX_ROWS_PER_BATCH", 1)
    actual = pose_model.predict(keypoints=poses[:5], horizon=35, samples=7).to_arrays()
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("segment_length", [1, 2, 5, 7, 20])
def test_each_segment_continues_its_own_track(segment_length):
    velocities = np.random.default_rng(0).normal(size=(3, 1, 4, 2))
    tracks = velocities * np.arange(1, 17)[:, None, None]
    forecaster = forecast.Forecaster(
        predictor=ConstantVelocityPredictor(segment_length),
        bank=None,
        context_length=5,
        motion=MotionSettings(),
    )
    request = forecast.ForecastRequest(
        past=tracks[:, :5], noise_keys=np.arange(3), labels=[None] * 3, sources=[None] * 3
    )
    futures = forecaster.predict_motion(request, horizon=11, sample_count=2, seed=0).keypoints
    np.testing.assert_allclose(futures, np.stack([tracks[:, 5:]] * 2, axis=1), atol=1e-3)


def test_guided_frames_are_decoded_one_chunk_at_a_time(tmp_path, monkeypatch):
    dataset = write_sliding_squares(tmp_path / "data", clip_count=12)
    overrides = ("steps=1", "features.steps=1", "features.width=4", "validation.share=0")
    model = build_pipeline(dataset, tmp_path, *overrides, recipe="videos").train_model()
    past = next(iter(dataset)).frames[None, :5, ::-1]  # A view with a negative stride.
    expected = model.predict(past.copy(), samples=3).frames
    monkeypatch.setattr(codec, "CPU_PIXELS_PER_CHUNK", 8 * 16**2)
    frame_counts = record_output_sizes(monkeypatch, codec.FrameCodec, "decode_frames")
    np.testing.assert_allclose(model.predict(past, samples=3).frames, expected, atol=1)
    assert frame_counts == [8, 8, 8, 6]


@pytest.mark.parametrize("chunk_length", [3, 10])
@pytest.mark.parametrize("name", ["dfn", "cdna", "sv2p", "svg_lp"])
def test_pixel_model_predicts_in_chunks_what_scoring_predicts(name, chunk_length, monkeypatch):
    model = build_untrained_model([16, 16, 3], "videos", f"predictor={name}", *PIXEL_OVERRIDES)
    with torch.no_grad():  # Amplifies the effect of the noise.
        for parameter in model.predictor.parameters():
            parameter *= 3
    past = np.random.default_rng(0).integers(0, 256, (4, 3, 16, 16, 3), np.uint8)
    futures = frame_sampling.sample_future_frames(
        model.predictor, past, noise_keys=np.arange(4), horizon=2, sample_count=5, seed=7
    )
    expected = np.stack([codec.to_uint8_frames(samples) for samples in futures])
    assert (np.ptp(expected, axis=1).max() > 1) == model.predictor.is_stochastic

    frame_counts = []

    def convert_frames(frames):
        frame_counts.append(frames.shape[:-3].numel())
        return codec.to_uint8_frames(frames)

    monkeypatch.setattr(frame_sampling, "CPU_PIXELS_PER_CHUNK", chunk_length * 16**2)
    monkeypatch.setattr(frame_sampling, "to_uint8_frames", convert_frames)
    frames = model.predict(past, horizon=2, samples=5, seed=7).frames
    np.testing.assert_allclose(frames, np.broadcast_to(expected, (4, 5, 2, 16, 16, 3)), atol=1)
    assert max(frame_counts) <= chunk_length


@pytest.mark.parametrize(
    ("clip_count", "horizon", "message"),
    [(1, 10_000, "10,240,000 predicted frames.*is 1,000,000"), (50, 17, "51,250 queries")],
)
def test_served_pose_request_is_limited(pose_model, poses, clip_count, horizon, message):
    with pytest.raises(VpegError, match=message):
        pose_model.serve_request({"keypoints": poses[:clip_count]}, horizon=horizon, samples=1024)


def test_served_pixel_request_is_limited():
    model = build_untrained_model([64, 64, 3], "videos", "predictor=dfn", *PIXEL_OVERRIDES)
    arrays = {"frames": np.zeros((1, 3, 64, 64, 3), np.uint8)}
    assert model.serve_request(arrays, horizon=2, samples=3)["frames"].shape[:3] == (1, 3, 2)
    with pytest.raises(VpegError, match=r"values.*is 250,000,000"):
        model.serve_request(arrays, horizon=30, samples=1024)


@pytest.mark.parametrize(
    ("shape", "count", "message"),
    [((1, 2, 3), 1024, "1,025 shapes"), ((128, 1024, 3), 1, "132,096 points")],
)
def test_served_shape_request_is_limited(shape, count, message):
    model = build_untrained_model([256, 3], "gpointnet", *POINTNET_OVERRIDES)
    with pytest.raises(VpegError, match=message):
        model.serve_request({"clouds": np.random.default_rng(0).random(shape)}, count=count)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((20_001, 10, 2, 3), "20,001 tracks"), ((1, 10, 102, 3), "101 neighbors")],
)
def test_served_driving_request_is_limited(shape, message):
    with pytest.raises(VpegError, match=message):
        build_untrained_model([7, 3], "ebioc").serve_request({"tracks": np.zeros(shape)})


def test_large_clouds_are_matched_in_blocks(monkeypatch):
    monkeypatch.setattr(matching, "MAX_ASSIGNMENT_POINT_COUNT", 40)
    compute_distances = torch.cdist

    def compute_block_distances(first, second):
        assert len(first) <= 40
        return compute_distances(first, second)

    monkeypatch.setattr(torch, "cdist", compute_block_distances)
    rng = np.random.default_rng(0)
    cloud = rng.normal(size=(301, 3))
    model = build_untrained_model([256, 3], "gpointnet", *POINTNET_OVERRIDES)
    first, middle, last = model.interpolate(cloud, rng.permutation(cloud), steps=3)
    np.testing.assert_allclose(middle, first, atol=1e-5)
    np.testing.assert_allclose(last, first, atol=1e-5)


def test_large_clouds_are_encoded_one_chain_step_at_a_time(monkeypatch):
    model = build_untrained_model([256, 3], "gpointnet", *POINTNET_OVERRIDES)
    clouds = np.random.default_rng(0).normal(size=(2, 50, 3))
    expected = model.reconstruct(clouds)
    run_langevin = pointnet.run_langevin

    def run_short_chain(*args, **kwargs):
        assert kwargs["step_count"] == 1 or not kwargs["differentiable"]
        return run_langevin(*args, **kwargs)

    monkeypatch.setattr(pointnet, "run_langevin", run_short_chain)
    monkeypatch.setattr(pointnet, "MAX_WHOLE_CHAIN_POINT_COUNT", 49)
    np.testing.assert_allclose(model.reconstruct(clouds), expected, atol=1e-4)
