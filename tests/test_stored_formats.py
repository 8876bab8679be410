"""What release 0.1.0 stored still opens, and gives the outputs that it gave then."""

import json
import shutil

import mlflow.pyfunc
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.format_1 import extract_archive, read_cases, select_stage_metrics, train_case

import vpeg_dist
from vpeg_dist.families.serialization import save_model
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.training.trainer import Trainer
from vpeg_dist.workflows.train import compute_command_key

RESUME_STEP = 3


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("format_1"))


def compute_outputs(model, inputs):
    if model.settings.task == "video":
        return model.predict(**{model.input_name: inputs}, samples=2, seed=1).to_arrays()
    if model.settings.task == "ebioc":
        return {"paths": model.predict(inputs)}
    return {"generated": model.generate(2, 32, 1), "reconstructed": model.reconstruct(inputs)}


def read_weights(model_directory):
    return {path.name: load_file(path) for path in model_directory.glob("*.safetensors")}


@pytest.mark.parametrize("name", ["poses", "frames", "shapes", "road"])
def test_shards_give_the_clips_that_were_written(archive, name):
    arrays = {
        f"{clip.name}|{clip.label}|{clip.split}|{clip.source}|{array_name}": array
        for clip in vpeg_dist.read(archive / "datasets" / name)
        for array_name, array in clip.arrays.items()
    }
    with np.load(archive / "datasets" / f"{name}.npz") as expected:
        assert list(arrays) == expected.files
        np.testing.assert_equal(arrays, dict(expected))


@pytest.mark.parametrize("name", read_cases())
def test_model_gives_its_recorded_outputs(archive, name):
    with np.load(archive / "cases" / name / "outputs.npz") as stored:
        expected_outputs = dict(stored)
    model = vpeg_dist.load(archive / "cases" / name / "model")
    outputs = compute_outputs(model, expected_outputs.pop("inputs"))
    assert outputs.keys() == expected_outputs.keys()
    for output_name, expected in expected_outputs.items():
        if expected.dtype.kind == "f":  # Processors differ in their rounding.
            np.testing.assert_allclose(outputs[output_name], expected, rtol=1e-3, atol=5e-3)
        elif output_name == "frames":
            np.testing.assert_allclose(outputs[output_name].astype(int), expected, atol=1)
        else:
            np.testing.assert_array_equal(outputs[output_name], expected)


@pytest.mark.parametrize("name", read_cases())
def test_model_is_saved_again_under_the_same_keys(archive, tmp_path, name):
    directory = archive / "cases" / name / "model"
    model = vpeg_dist.load(directory)
    save_model(model, tmp_path / "model")
    torch.testing.assert_close(
        read_weights(tmp_path / "model"), read_weights(directory), rtol=0, atol=0
    )
    stored = json.loads((directory / "model.json").read_text())
    saved = json.loads((tmp_path / "model" / "model.json").read_text())
    assert stored["card"].items() <= saved["card"].items()
    assert stored.get("shape") == saved.get("shape")


@pytest.mark.parametrize("name", read_cases())
def test_interrupted_stage_resumes_at_its_checkpoint(archive, tmp_path, monkeypatch, name):
    trained_steps = []
    train_step = Trainer.train_step

    def record_step(trainer, batch):
        trained_steps.append(trainer.step)
        train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    workspace = shutil.copytree(archive / "cases" / name / "interrupted", tmp_path / "workspace")
    _, model, history = train_case(name, archive, workspace)
    assert trained_steps == list(range(RESUME_STEP, 6))
    assert model.card.weights == vpeg_dist.load(archive / "cases" / name / "model").card.weights
    expected = select_stage_metrics(read_cases()[name]["history"], "predictor")
    assert select_stage_metrics(history, "predictor") == pytest.approx(expected, rel=2e-3, abs=1e-4)
    assert not list(workspace.glob("stages/predictor-checkpoint-*"))


def test_run_keeps_the_key_that_finds_it_in_mlflow(archive):
    run = json.loads((archive / "run.json").read_text())
    command_key = compute_command_key(
        parse_train_arguments(run["arguments"]),
        data_fingerprint=run["data_fingerprint"],
        tracking_uri=run["tracking_uri"],
        parent_run_id=None,
    )
    assert compute_digest(command_key, 1) == run["run_key"]
    assert (archive / "workspace" / "runs" / f".{command_key}.json").exists()


def test_run_directory_loads_and_mlflow_finds_its_entry_point(archive):
    [run_directory] = (archive / "workspace" / "runs").glob("poses-*")
    model = vpeg_dist.load(run_directory)
    assert model.card.scores == json.loads((archive / "run.json").read_text())["metrics"]
    (run_directory / "model" / "code").mkdir()  # The archive omits the copy of the package.
    keypoints = next(vpeg_dist.read(archive / "datasets" / "poses")).keypoints[None, :5]
    served = mlflow.pyfunc.load_model(str(run_directory / "model")).predict(keypoints)
    np.testing.assert_array_equal(served["keypoints"], model.predict(keypoints=keypoints).keypoints)
