"""Video pipelines in one process: learning, stage caching and the absence of data leakage."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.pipelines import TINY_MNIST_OVERRIDES, build_pipeline

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.families.video.evaluation.methods import ForecastMethod, build_baseline_methods
from vpeg_dist.families.video.evaluation.scoring import VideoEvaluator
from vpeg_dist.families.video.evaluation.windows import build_forecast_request, extract_windows
from vpeg_dist.families.video.predictors.base import PredictorDimensions
from vpeg_dist.families.video.predictors.paper import PaperPredictor
from vpeg_dist.families.video.tasks.prediction import PredictionConfig, PredictionTask
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.training.task import StepContext

ALL_LOSSES = ("loss.variance=0.01", "loss.discriminator=1", "loss.generator=0.01")


@pytest.fixture(scope="module")
def mnist_dataset(tmp_path_factory):
    """Moving MNIST, with clips alternately labelled `a` and `b`."""
    directory = tmp_path_factory.mktemp("mnist")
    sizes = [
        override.removeprefix("moving_mnist.")
        for override in TINY_MNIST_OVERRIDES
        if override.startswith("moving_mnist.")
    ]
    vpeg_dist.prepare("moving_mnist", f"out={directory / 'unlabelled'}", *sizes)
    clips = (
        replace(clip, label="ab"[index % 2])
        for index, clip in enumerate(vpeg_dist.read(directory / "unlabelled"))
    )
    return write_dataset(directory / "data", clips)


def has_equal_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(first_weight, second_weight) for first_weight, second_weight in pairs)


def perturb_held_out_clips(dataset, output_directory, held_out_class):
    """Copy `dataset`, altering, reordering or dropping each clip of `held_out_class` or `test`."""
    clips = []
    for index, clip in enumerate(dataset):
        if clip.label != held_out_class and clip.split == "train":
            clips.append(clip)
        elif index % 5:
            perturbed_arrays = {
                name: np.concatenate([array[::-1], array[:3]]) // 2
                for name, array in clip.arrays.items()
            }
            clips.insert(0, replace(clip, **perturbed_arrays))
    return write_dataset(output_directory, clips, skeleton=dataset.skeleton, shard_bytes=20_000)


def interrupt_at_step_five(stage_name, record):
    if record["step"] == 5:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "overrides",
    [
        ("predictor=anchored", *ALL_LOSSES, "network.conditional=true"),
        ("predictor=anchored", "examples.k=2", "samples.n=5", "precision=auto"),
        ("predictor=paper", *ALL_LOSSES, "network.conditional=true", "network.noise_once=false"),
        ("predictor=paper", "network.variational=true", "examples.key=differences"),
        ("predictor=unguided", *ALL_LOSSES),
        ("predictor=keypoint_vae", "steps=240", "optimiser.lr=0.01"),
        ("predictor=anchored", "protocol=penn-1-32", "horizon=20", "examples.every=8"),
    ],
)
def test_trained_predictor_outperforms_the_frozen_baseline(penn_dataset, tmp_path, overrides):
    defaults = ("steps=80", "augment.speeds=[1]", "optimiser.lr=0.02")
    pipeline = build_pipeline(penn_dataset, tmp_path, *defaults, *overrides)
    model = pipeline.train_model()
    protocol = pipeline.settings.resolved_protocol
    baselines = build_baseline_methods(pipeline.executor, model.catalog, protocol, sample_count=20)
    methods = {
        "model": ForecastMethod(model.create_forecaster(model.bank)),
        "frozen": baselines["frozen"],
    }
    evaluator = VideoEvaluator(
        protocol=protocol, methods=methods, codec=None, sample_count=20, seed=0
    )
    table = evaluator.score_clips(map(penn_dataset.read_clip, pipeline.clips.test))
    metrics = table.compute_metrics()
    assert metrics["model/error_best"] < 0.8 * metrics["frozen/error_best"]


def test_each_adversarial_loss_has_gradients_in_one_network(penn_dataset, tmp_path):
    settings = build_pipeline(penn_dataset, tmp_path, "predictor=paper", *ALL_LOSSES).settings
    dimensions = PredictorDimensions(
        context_length=2,
        segment_length=3,
        joint_count=4,
        coordinate_count=2,
        example_count=6,
        sample_count=4,
        class_count=1,
    )
    config = PredictionConfig(
        predictor_class=PaperPredictor,
        dimensions=dimensions,
        network=settings.network,
        loss=settings.loss,
        optimizer=settings.optimiser,
        augment=settings.augment,
        mirror_partners=[],
        uses_energy_critic=False,
    )
    task = PredictionTask(config)
    batch = {
        "window": torch.randn(2, 5, 4, 2),
        "examples": torch.randn(2, 6, 5, 4, 2),
        "distances": torch.ones(2, 6),
        "label": torch.ones(2).long(),
    }
    for loss_name, expected_network in (("discriminator", "critic"), ("generator", "predictor")):
        task.zero_grad()
        losses = task(batch, StepContext(step=0, progress=0, noise=NoiseStream(0, torch.arange(2))))
        losses[loss_name].sum().backward()
        networks_with_gradients = {
            name.split(".")[0]
            for name, parameter in task.named_parameters()
            if parameter.grad is not None
        }
        assert networks_with_gradients == {expected_network}


@pytest.mark.parametrize("predictor", ["anchored", "paper", "unguided"])
def test_predictor_ignores_held_out_clips(penn_dataset, tmp_path, predictor):
    overrides = (f"predictor={predictor}", "classes.train=[kick,wave]", "classes.test=[bow]")
    original = build_pipeline(penn_dataset, tmp_path / "original", *overrides).train_model()
    perturbed_dataset = perturb_held_out_clips(penn_dataset, tmp_path / "perturbed-data", "bow")
    perturbed = build_pipeline(perturbed_dataset, tmp_path / "perturbed", *overrides).train_model()
    assert has_equal_weights(original.predictor, perturbed.predictor)
    assert original.card.scores == perturbed.card.scores

    # The control: perturbing a training class does change the weights.
    control_dataset = perturb_held_out_clips(penn_dataset, tmp_path / "control-data", "kick")
    control = build_pipeline(control_dataset, tmp_path / "control", *overrides).train_model()
    assert not has_equal_weights(original.predictor, control.predictor)


def test_disentangler_ignores_held_out_clips(mnist_dataset, tmp_path):
    overrides = ("classes.train=[a]", "classes.test=[b]", "features.steps=10")
    perturbed_dataset = perturb_held_out_clips(mnist_dataset, tmp_path / "data", "b")
    original, perturbed = (
        build_pipeline(dataset, tmp_path / name, *overrides, recipe="moving_mnist").train_model()
        for name, dataset in (("original", mnist_dataset), ("perturbed", perturbed_dataset))
    )
    assert has_equal_weights(original.codec.disentangler, perturbed.codec.disentangler)
    assert has_equal_weights(original.predictor, perturbed.predictor)


@pytest.mark.parametrize(
    ("array_name", "dataset_fixture", "recipe"),
    [("keypoints", "penn_dataset", "penn_keypoints"), ("frames", "mnist_dataset", "moving_mnist")],
)
def test_retrieval_and_prediction_ignore_future_frames(
    request, tmp_path, array_name, dataset_fixture, recipe
):
    dataset = request.getfixturevalue(dataset_fixture)
    pipeline = build_pipeline(dataset, tmp_path, "features.steps=10", recipe=recipe)
    model = pipeline.train_model()
    protocol = pipeline.settings.resolved_protocol
    clip, other_clip = map(dataset.read_clip, pipeline.clips.test[:2])
    spliced_array = np.concatenate([clip.arrays[array_name][:5], other_clip.arrays[array_name][5:]])
    spliced_clip = replace(clip, **{array_name: spliced_array})
    windows = [
        next(extract_windows([variant], protocol, model.codec)) for variant in (clip, spliced_clip)
    ]
    assert not np.array_equal(windows[0].target, windows[1].target, equal_nan=True)

    baselines = build_baseline_methods(pipeline.executor, model.catalog, protocol, sample_count=5)
    forecasters = [baselines[name].forecaster for name in ("copy", "ridge", "random")]
    for forecaster in (model.create_forecaster(model.bank), *forecasters):
        original, spliced = (
            forecaster.predict_motion(
                build_forecast_request([window]), horizon=protocol.horizon, sample_count=5, seed=0
            )
            for window in windows
        )
        np.testing.assert_array_equal(original.keypoints, spliced.keypoints)
        np.testing.assert_array_equal(original.examples.entries, spliced.examples.entries)


def test_scores_are_independent_of_clip_partitioning(penn_dataset, tmp_path):
    pipeline = build_pipeline(penn_dataset, tmp_path, "examples.every=6", "loss.likelihood=1")
    model = pipeline.train_model()
    evaluator = VideoEvaluator(
        protocol=pipeline.settings.resolved_protocol,
        methods={"model": ForecastMethod(model.create_forecaster(model.bank))},
        codec=None,
        sample_count=7,
        seed=0,
    )
    clips = [penn_dataset.read_clip(record) for record in pipeline.clips.test[:4]]
    separate_scores = np.concatenate(
        [evaluator.score_clips([clip]).get_scores("model").best for clip in clips]
    )
    batched_scores = evaluator.score_clips(clips).get_scores("model").best
    np.testing.assert_allclose(batched_scores, separate_scores, atol=1e-5)
    assert len(separate_scores) == 4 * 3


@pytest.mark.parametrize(
    ("overrides", "min_psnr_gain"),
    [((), 20), (("features.decoder=translator", "features.points=2", "features.lr=0.01"), 1)],
)
def test_disentangler_reconstructs_later_frames(mnist_dataset, tmp_path, overrides, min_psnr_gain):
    codec = build_pipeline(
        mnist_dataset, tmp_path, "features.steps=150", *overrides, recipe="moving_mnist"
    ).codec
    decoded_error = 0.0
    frozen_error = 0.0
    for record in mnist_dataset.select_records("test"):
        frames = mnist_dataset.read_clip(record).frames
        keypoints = codec.encode_frames(frames)
        decoded = codec.decode_frames(frames[0], keypoints[0], keypoints[1:8]).numpy()
        target = frames[1:8] / 255
        decoded_error += np.square(decoded - target).mean()
        frozen_error += np.square(frames[0] / 255 - target).mean()
    assert 10 * np.log10(frozen_error / decoded_error) > min_psnr_gain


def test_interrupted_stage_resumes_to_the_same_weights(penn_dataset, tmp_path):
    overrides = ("checkpoint_seconds=0", *ALL_LOSSES)
    pipeline = build_pipeline(penn_dataset, tmp_path / "interrupted", *overrides)
    with pytest.raises(KeyboardInterrupt):
        replace(pipeline, on_metrics=interrupt_at_step_five).train_model()
    assert list(tmp_path.glob("interrupted/stages/*/checkpoint-*.safetensors"))

    records = []
    resumed = replace(pipeline, on_metrics=lambda _, record: records.append(record)).train_model()
    uninterrupted = build_pipeline(penn_dataset, tmp_path / "reference", *overrides).train_model()
    assert has_equal_weights(resumed.predictor, uninterrupted.predictor)
    assert [record["step"] for record in records] == list(range(1, 13))


def test_changed_setting_reruns_only_dependent_stages(mnist_dataset, tmp_path):
    for override in ("seed=0", "seed=1", "name=other"):
        build_pipeline(
            mnist_dataset, tmp_path, "features.steps=5", override, recipe="moving_mnist"
        ).train_model()
    stage_names = sorted(path.name.split("-")[0] for path in tmp_path.glob("stages/[!.]*"))
    assert stage_names == ["disentangler", "features", "predictor", "predictor"]


def test_diverging_run_raises_an_error(penn_dataset, tmp_path):
    with pytest.raises(VpegError, match="not finite"):
        build_pipeline(penn_dataset, tmp_path, "optimiser.lr=1e30").train_model()


def test_clip_duplicated_across_splits_is_rejected(penn_dataset, tmp_path):
    training_clip = penn_dataset.read_clip(penn_dataset.select_records("train")[0])
    duplicate = replace(training_clip, name="duplicate", source="duplicate", split="test")
    with pytest.raises(VpegError, match=r"'duplicate' are identical.*leak"):
        write_dataset(tmp_path / "data", [*penn_dataset, duplicate])


@pytest.mark.gpu
@pytest.mark.parametrize("predictor", ["anchored", "paper", "unguided"])
def test_gpu_predictions_match_cpu_predictions(penn_dataset, tmp_path, predictor):
    pipeline = build_pipeline(penn_dataset, tmp_path, f"predictor={predictor}", "precision=auto")
    model = pipeline.train_model()
    past = penn_dataset.read_clip(penn_dataset.records[-1]).keypoints[None, :5]
    expected = model.predict(keypoints=past).keypoints
    model.predictor.cuda()
    np.testing.assert_allclose(model.predict(keypoints=past).keypoints, expected, atol=0.05)
