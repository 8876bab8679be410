"""Trained video models: prediction, bank replacement, serialization and input validation."""

from functools import partial

import numpy as np
import pytest
from PIL import Image
from support.datasets import write_video
from support.pipelines import build_pipeline

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.cli import main
from vpeg_dist.config.importers import Framing
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.media.frames import read_frames
from vpeg_dist.families.serialization import save_model
from vpeg_dist.families.video.inference import guided_model


@pytest.fixture(scope="module")
def model_directory(penn_dataset, workspace):
    pipeline = build_pipeline(penn_dataset, workspace, "classes.train=[kick,wave]")
    save_model(pipeline.train_model(), workspace / "model")
    return workspace / "model"


@pytest.fixture(scope="module")
def model(model_directory):
    return vpeg_dist.load(model_directory)


@pytest.fixture(scope="module")
def tracks(penn_dataset):
    """Three test tracks of `bow`, a class that `model` was not trained on."""
    records = penn_dataset.select_records("test", ["bow"])[:3]
    return np.stack([penn_dataset.read_clip(record).keypoints for record in records])


def run_predict_command(model_directory, input_path, output_path, *overrides):
    """Run `vpeg predict` with two samples, and return its exit status."""
    paths = [f"model={model_directory}", f"input={input_path}", f"out={output_path}"]
    return main(["predict", *paths, "samples.n=2", *overrides])


def write_square_videos(training_directory, bank_directory):
    """Write videos of a sliding square: 0 to 7 for training, and 8 to 11 for another bank."""
    rng = np.random.default_rng(0)
    for video_index in range(12):
        frames = np.full((18, 30, 44, 3), 40, np.uint8)
        top, start = rng.integers(2, 14, 2)
        for left, frame in enumerate(frames, start):
            frame[top : top + 9, left : left + 9] = 200 + video_index
        directory = training_directory if video_index < 8 else bank_directory
        write_video(directory / "slide" / f"{video_index}.mkv", frames)


def test_new_bank_reduces_the_error_on_an_unseen_class(model, penn_dataset, tracks):
    updated_model = model.with_examples(penn_dataset.directory, classes=["bow"], split="train")
    before = model.predict(keypoints=tracks[:, :5], samples=7)
    after = updated_model.predict(keypoints=tracks[:, :5], samples=7)
    assert after.keypoints.shape == (3, 7, 16, 13, 2)
    assert after.frames is None
    assert set(before.examples.label.ravel()) <= {"kick", "wave"}
    bank_names = {record.name for record in penn_dataset.select_records("train", ["bow"])}
    assert set(after.examples.clip.ravel()) <= bank_names
    assert (np.diff(after.examples.distance) >= 0).all()
    target = tracks[:, None, 5:21]
    error_before = np.nanmean(np.abs(before.keypoints - target))
    error_after = np.nanmean(np.abs(after.keypoints - target))
    assert error_after < error_before / 2


def test_retrieved_examples_identify_their_clip_and_frame(model, penn_dataset):
    clip = penn_dataset.read_clip(penn_dataset.select_records("train", ["wave"])[2])
    past = clip.keypoints[None, 6:11]
    examples = model.predict(keypoints=past, labels="wave").examples
    assert examples.clip[0, 0] == clip.name
    assert examples.frame[0, 0] == 6
    assert examples.distance[0, 0] < 1e-3
    assert not examples.mirrored[0, 0]
    assert clip.source not in model.predict(keypoints=past, sources=clip.source).examples.source


def test_predictions_are_seeded_and_in_source_pixels(model, tracks):
    predict_futures = partial(model.predict, horizon=40, samples=3)
    past = tracks[:, 3:8]
    futures = predict_futures(keypoints=past).keypoints
    assert futures.shape == (3, 3, 40, 13, 2)
    longer_past = tracks[:, :8].astype(float)
    np.testing.assert_array_equal(futures, predict_futures(keypoints=longer_past).keypoints)
    assert not np.array_equal(futures, predict_futures(keypoints=past, seed=1).keypoints)
    transformed = predict_futures(keypoints=2 * past + 64).keypoints
    np.testing.assert_allclose(transformed[:, :, :16], 2 * futures[:, :, :16] + 64, atol=0.01)


def test_joint_missing_from_the_context_is_imputed_from_examples(model, penn_dataset, tracks):
    past = tracks[:, :5].copy()
    past[:, :, 4] = np.nan
    futures = model.with_examples(penn_dataset.directory, ["bow"]).predict(keypoints=past).keypoints
    assert np.isfinite(futures).all()
    assert np.nanmean(np.abs(futures[:, 0, :, 4] - tracks[:, 5:21, 4])) < 8


def test_large_bank_is_referenced_and_verified_on_load(model, tracks, tmp_path, monkeypatch):
    monkeypatch.setattr(guided_model, "MAX_EMBEDDED_BANK_BYTES", 0)
    directory = tmp_path / "model"
    save_model(model, directory)
    assert not (directory / "bank").exists()
    reloaded = vpeg_dist.load(directory).predict(keypoints=tracks)
    np.testing.assert_array_equal(reloaded.keypoints, model.predict(keypoints=tracks).keypoints)

    description = directory / "model.json"
    description.write_text(description.read_text().replace('"fingerprint": "', '"fingerprint": "0'))
    with pytest.raises(VpegError, match="has changed"):
        vpeg_dist.load(directory)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keypoints": np.ones((5, 13, 2))}, r"\[B, 5 or more, 13, 2\], not \[5, 13, 2\]"),
        ({"keypoints": np.ones((1, 4, 13, 2))}, "5 or more"),
        ({"keypoints": np.ones((1, 5, 17, 2))}, "13, 2"),
        ({"keypoints": np.full((1, 5, 13, 2), np.inf)}, "finite"),
        ({"keypoints": np.full((1, 5, 13, 2), np.nan)}, "too few distinct joints"),
        ({"keypoints": None, "frames": np.ones((1, 5, 8, 8, 1))}, "predicts from keypoints"),
        ({"samples": 0}, "samples: must be"),
        ({"horizon": 10**9}, "horizon: must be"),
        ({"labels": "wav"}, "Did you mean 'wave'"),
    ],
)
def test_predict_rejects_invalid_arguments(model, tracks, arguments, message):
    with pytest.raises(VpegError, match=message):
        model.predict(**{"keypoints": tracks} | arguments)


def test_predict_command_writes_arrays_and_images(model_directory, model, tracks, tmp_path):
    input_path = tmp_path / "one clip.npy"
    np.save(input_path, tracks[0])
    for output_name in ("a.npz", "a.GIF", "a.png"):
        assert run_predict_command(model_directory, input_path, tmp_path / output_name) == 0
    expected = model.predict(keypoints=tracks[:1], samples=2)
    with np.load(tmp_path / "a.npz") as saved:
        np.testing.assert_array_equal(saved["keypoints"], expected.keypoints)
        assert saved["example_clip"].tolist() == expected.examples.clip.tolist()
    assert Image.open(tmp_path / "a.GIF").n_frames == 21


def test_predict_command_rejects_pickled_input(model_directory, tmp_path, capsys):
    np.save(tmp_path / "pickle.npy", np.array([{}]), allow_pickle=True)
    assert run_predict_command(model_directory, tmp_path / "pickle.npy", tmp_path / "b.npz") == 2
    assert "pickle.npy" in capsys.readouterr().err


def test_model_trained_on_video_files_predicts_a_video(tmp_path, capsys):
    write_square_videos(tmp_path / "videos", tmp_path / "bank")
    paths = (f"source={tmp_path / 'videos'}", f"out={tmp_path / 'data'}")
    vpeg_dist.prepare("videos", *paths, "size=22", "crop=pad")
    overrides = ("features.steps=10", "features.width=4")
    pipeline = build_pipeline(Dataset(tmp_path / "data"), tmp_path, *overrides, recipe="videos")
    model = pipeline.train_model()
    assert 0 < model.card.scores["val/ssim_mean"] <= model.card.scores["val/ssim_best"] < 1
    save_model(model, tmp_path / "model")
    predict_file = partial(run_predict_command, tmp_path / "model", tmp_path / "videos/slide/0.mkv")

    assert predict_file(tmp_path / "a.npz", "start=3") == 0
    past = next(vpeg_dist.read(tmp_path / "data")).frames[None, 3:8]
    with np.load(tmp_path / "a.npz") as saved:
        np.testing.assert_array_equal(saved["frames"], model.predict(past, samples=2).frames)

    assert predict_file(tmp_path / "b.npz", f"bank={tmp_path / 'bank'}") == 0
    with np.load(tmp_path / "b.npz") as saved:
        expected_names = {f"slide/{index}.mkv" for index in range(8, 12)}
        assert set(saved["example_clip"].ravel()) == expected_names

    assert predict_file(tmp_path / "a.mp4") == 0
    assert len(list(read_frames(tmp_path / "a.mp4", Framing()))) == 5 + 10
    assert predict_file(tmp_path / "c.mp4", "start=16") == 2
    assert "has 18 frames, and 21 are needed" in capsys.readouterr().err
