"""Prediction's labels, missing joints and frame rates, and the replacement of its output files."""

import errno
import os
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from support.datasets import write_video
from support.energy import prepare_chair_dataset, train_energy_model
from support.pipelines import build_pipeline

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.cli import main
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.families.serialization import save_model

QUICK_OVERRIDES = ("steps=1", "validation.share=0")


@pytest.fixture(scope="module")
def pose_model(penn_dataset, workspace):
    model = build_pipeline(penn_dataset, workspace, *QUICK_OVERRIDES).train_model()
    save_model(model, workspace / "pose_model")
    return model


@pytest.fixture(scope="module")
def track(penn_dataset):
    """A track [30, 13, 2] with a missing joint in the first context and in the last one."""
    keypoints = next(iter(penn_dataset)).keypoints.copy()
    keypoints[[4, -1], 3] = np.nan
    return keypoints


@pytest.fixture(scope="module")
def video_directory(workspace):
    """Six videos at 25 fps in `slow`, the same at 100 fps in `fast`, and a `model` of `slow`."""
    directory = workspace / "videos"
    for index in range(6):
        frames = np.zeros((18, 24, 24, 3), np.uint8)
        for left, frame in enumerate(frames):
            frame[3 * index : 3 * index + 6, left : left + 6] = 200 + index
        write_video(directory / "slow" / "slide" / f"{index}.mkv", frames, rate=25)
        write_video(directory / "fast" / "slide" / f"{index}.mkv", frames.repeat(4, 0), rate=100)
    dataset = import_videos(directory / "slow", directory / "data")
    overrides = (*QUICK_OVERRIDES, "features.steps=1", "features.width=4")
    pipeline = build_pipeline(dataset, workspace, *overrides, recipe="videos")
    save_model(pipeline.train_model(), directory / "model")
    return directory


def import_videos(source, output_directory, *overrides):
    vpeg_dist.prepare(
        "videos", f"source={source}", f"out={output_directory}", "size=16", *overrides
    )
    return Dataset(output_directory)


def run_predict_command(model_directory, input_path, output_path, *overrides):
    """Run `vpeg predict` with two samples, and return its exit status."""
    paths = [f"model={model_directory}", f"input={input_path}", f"out={output_path}"]
    return main(["predict", *paths, "samples.n=2", *overrides])


def fail_with_full_disk(_descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_trained_label_that_the_bank_lacks_is_rejected(pose_model, penn_dataset, track):
    model = pose_model.with_examples(penn_dataset.directory, ["bow"])
    clips = np.stack([track, track])
    assert set(model.predict(keypoints=clips, labels=["bow", None]).examples.label.flat) == {"bow"}
    with pytest.raises(VpegError, match="no clips of 'wave', only of bow"):
        model.predict(keypoints=clips, labels=["bow", "wave"])
    with pytest.raises(VpegError, match="no clips of 'wave'"):
        model.serve_request({"keypoints": clips}, label="wave")


def test_pooled_bank_accepts_a_label_that_it_lacks(pose_model, penn_dataset, track):
    model = pose_model.with_examples(penn_dataset.directory, ["bow"])
    examples = replace(model.catalog.examples, same_class=False)
    model.catalog = replace(model.catalog, examples=examples)
    assert set(model.predict(keypoints=track[None], labels="wave").examples.label.flat) == {"bow"}


@pytest.mark.parametrize("placeholder", [0, -1])
def test_placeholder_joints_give_the_prediction_of_nan(pose_model, track, placeholder):
    expected = pose_model.predict(keypoints=track[None]).keypoints
    clips = np.nan_to_num(track, nan=placeholder)[None]
    np.testing.assert_array_equal(pose_model.predict(keypoints=clips).keypoints, expected)
    served = pose_model.serve_request({"keypoints": clips})
    np.testing.assert_array_equal(served["keypoints"], expected)
    assert (clips[0, -1, 3] == placeholder).all()


def test_predict_command_masks_placeholder_joints(pose_model, track, workspace, tmp_path):
    paths = (workspace / "pose_model", tmp_path / "track.npy", tmp_path / "future.npy")
    np.save(tmp_path / "track.npy", np.nan_to_num(track))
    assert run_predict_command(*paths, "start=0") == 0
    expected = pose_model.predict(keypoints=track[None, :5], samples=2).keypoints
    np.testing.assert_array_equal(np.load(tmp_path / "future.npy"), expected)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mp4", ".gif", ".png"])
@pytest.mark.usefixtures("pose_model")
def test_failed_write_keeps_the_previous_prediction(
    track, workspace, tmp_path, monkeypatch, suffix
):
    np.save(tmp_path / "track.npy", track)
    output_path = tmp_path / "out" / f"future{suffix}"
    output_path.parent.mkdir()
    output_path.write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    paths = (workspace / "pose_model", tmp_path / "track.npy", output_path)
    assert run_predict_command(*paths, "horizon=1") != 0
    assert output_path.read_bytes() == b"previous"
    assert list(output_path.parent.iterdir()) == [output_path]


def test_mesh_is_replaced_atomically(tmp_path, monkeypatch):
    dataset = prepare_chair_dataset(tmp_path)
    model = train_energy_model(dataset, tmp_path, "ebif", *QUICK_OVERRIDES, "ebif.width=8")
    [cloud] = next(iter(dataset)).keypoints
    face_counts = set()
    for suffix in (".obj", ".PLY", ".off", ".stl"):
        path = tmp_path / f"mesh{suffix}"
        model.export_mesh(cloud, path, resolution=8)
        face_counts.add(len(trimesh.load(path).faces))
    assert len(face_counts) == 1
    previous_content = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    with pytest.raises(OSError, match=r"mesh\.stl"):
        model.export_mesh(cloud, path, resolution=9)
    assert path.read_bytes() == previous_content


@pytest.mark.parametrize("overrides", [(), ("start=3",)])
def test_input_and_bank_are_resampled_to_the_model_rate(video_directory, tmp_path, overrides):
    for name in ("slow", "fast"):
        source = video_directory / name
        paths = (video_directory / "model", source / "slide/0.mkv", tmp_path / f"{name}.npz")
        assert run_predict_command(*paths, f"bank={source}", *overrides) == 0
    with np.load(tmp_path / "slow.npz") as expected, np.load(tmp_path / "fast.npz") as actual:
        np.testing.assert_equal(dict(actual), dict(expected))


def test_start_past_the_resampled_end_names_the_rate(video_directory, tmp_path, capsys):
    paths = (video_directory / "model", video_directory / "fast/slide/0.mkv", tmp_path / "a.npy")
    assert run_predict_command(*paths, "start=40") == 2
    message = "has 18 frames, and 45 are needed at the model's frame rate of 25 fps"
    assert message in capsys.readouterr().err


def test_bank_of_another_rate_is_rejected(video_directory, tmp_path):
    dataset = import_videos(video_directory / "fast", tmp_path / "data", "test_share=0")
    with pytest.raises(VpegError, match=r"has 100 fps.*fps=25"):
        vpeg_dist.load(video_directory / "model").with_examples(dataset.directory)


@pytest.mark.parametrize(("name", "message"), [("slow", "leak"), ("fast", "has 100 fps")])
def test_evaluation_reports_a_leak_before_another_rate(video_directory, tmp_path, name, message):
    dataset = import_videos(video_directory / name, tmp_path / "data", "fps=100", "test_share=0.5")
    with pytest.raises(VpegError, match=message):
        vpeg_dist.evaluate(f"model={video_directory / 'model'}", f"data={dataset.directory}")
