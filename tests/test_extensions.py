"""A new predictor or family is one module and one registration, and gets every workflow."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support.pipelines import TINY_OVERRIDES

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.distributed.session import open_ray_session
from vpeg_dist.families.registry import FAMILIES
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.tracking.runs import Tracker

TOY_MODULES = ("support.toy_predictor", "support.toy_family")


@pytest.fixture(scope="module", autouse=True)
def toy_registrations(workspace):
    """Import the toy modules, here and in Ray's workers, and unregister them afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        for registry in (PREDICTORS, FAMILIES):
            patch.setattr(registry, "_entries", dict(registry._entries))
        for name in TOY_MODULES:
            importlib.import_module(name)
        with open_ray_session():
            yield
    for name in TOY_MODULES:
        del sys.modules[name]


def test_toy_predictor_trains_scores_and_loads(penn_dataset):
    data_argument = f"data={penn_dataset.directory}"
    overrides = (
        "predictor=velocity_gain",
        "name=gain",
        "steps=40",
        "optimiser.lr=0.2",
        "horizon=4",
    )
    result = vpeg_dist.train("penn_keypoints", data_argument, *TINY_OVERRIDES, *overrides)
    metrics = result["metrics"]
    assert metrics["test/error_best"] < 0.6 * metrics["frozen/error_best"]
    model = vpeg_dist.load("models:/gain@champion")
    past = next(iter(penn_dataset)).keypoints[None, :5]
    assert model.predict(keypoints=past, samples=3).keypoints.shape == (1, 3, 4, 13, 2)
    evaluated = vpeg_dist.evaluate("model=models:/gain/1", data_argument)["metrics"]
    assert evaluated["test/error_best"] == pytest.approx(metrics["test/error_best"])


def test_toy_family_trains_scores_and_loads(penn_dataset, tmp_path):
    data_argument = f"data={penn_dataset.directory}"
    settings_path = tmp_path / "linear.yaml"
    settings_path.write_text("{task: linear, name: linear, steps: 200, linear: {bias: true}}")
    result = vpeg_dist.train(str(settings_path), data_argument, "optimiser.lr=0.1")
    assert max(result["metrics"]["val/error"], result["metrics"]["test/error"]) < 4
    model = vpeg_dist.load("models:/linear@champion")
    assert model.settings.linear.bias
    poses = np.full((1, 13, 2), 100, np.float32)
    np.testing.assert_allclose(model.predict(poses), poses, atol=3)
    evaluated = vpeg_dist.evaluate("model=models:/linear/1", data_argument)["metrics"]
    assert evaluated["test/error"] == pytest.approx(result["metrics"]["test/error"])

    log = (Path(result["folder"]) / "run.log").read_text()
    assert "Plan: 1 worker(s)" in log and "Registered models:/linear/1" in log
    logged_path = Tracker().client.download_artifacts(result["run_id"], "run.log", str(tmp_path))
    assert Path(logged_path).read_text() == log


def test_name_cannot_be_registered_twice():
    with pytest.raises(VpegError, match="task: 'video' is already registered"):
        FAMILIES.add_entry("video", FAMILIES.get_entry("ebif"))
