"""Registered models in moved workspaces, behind `out` directories, and after failed scoring."""

import json
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from support.format_1 import extract_archive
from support.pipelines import TINY_OVERRIDES

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.splits import split_validation
from vpeg_dist.distributed.executor import RayExecutor
from vpeg_dist.families.video.family import VideoFamily
from vpeg_dist.families.video.inference import guided_model
from vpeg_dist.storage.files import list_files
from vpeg_dist.storage.versions import StageVersion
from vpeg_dist.tracking.runs import Tracker
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.workflows import evaluate, train

KEYPOINTS = np.random.default_rng(0).uniform(0, 100, (1, 5, 13, 2)).astype(np.float32)


def score_quickly(model, context):
    return {
        "name": model.settings.name,
        "data_fingerprint": context.dataset.fingerprint,
        "evaluation_revision": VideoFamily.evaluation_version.revision,
        "metrics": {"test/error_best": 0.25},
        "facts": [],
        "table": [["method"], ["test"]],
    }


def write_result(directory, result):
    (directory / "result.json").write_text(json.dumps(result))


def get_modification_times(directory):
    return {name: path.stat().st_mtime_ns for name, path in list_files(directory).items()}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("format_1"))


@pytest.fixture(autouse=True)
def original(archive, tmp_path, monkeypatch):
    """The current workspace: a copy of one that 0.1.0 wrote. Runs use neither Ray nor a scorer."""
    for method_name in ("open_bank", "map_items", "map_retrieval_items", "run_job"):
        monkeypatch.setattr(RayExecutor, method_name, getattr(LocalExecutor, method_name))
    for module in (train, evaluate):
        monkeypatch.setattr(module, "score_model", score_quickly)
        monkeypatch.setattr(module, "write_report", write_result)
    directory = shutil.copytree(archive / "workspace", tmp_path / "original 1")
    monkeypatch.setenv("VPEG_HOME", str(directory))
    return directory


@pytest.fixture
def arguments(penn_dataset):
    data_argument = f"data={penn_dataset.directory}"
    return ("penn_keypoints", data_argument, *TINY_OVERRIDES, "steps=2", "name=poses")


def test_moved_workspace_of_release_0_1_0_loads_its_model(archive, original):
    run = json.loads((archive / "run.json").read_text())
    assert vpeg_dist.load("models:/poses@champion").card.scores == run["metrics"]
    tracker = Tracker()
    assert list(tracker.previous_workspaces) == [run["tracking_uri"]]
    assert tracker.client.get_model_version_download_uri("poses", "1").startswith(original.as_uri())


def test_moved_workspace_keeps_its_run_and_its_referenced_bank(
    arguments, original, tmp_path, monkeypatch
):
    monkeypatch.setattr(guided_model, "MAX_EMBEDDED_BANK_BYTES", 0)
    data_directory = arguments[1].removeprefix("data=")
    shutil.copytree(data_directory, original / "data")
    monkeypatch.chdir(original)
    arguments = (*arguments, "data=data")
    result = vpeg_dist.train(*arguments)
    expected = vpeg_dist.load(result["model_uri"]).predict(keypoints=KEYPOINTS).keypoints
    original.rename(tmp_path / "first move")
    model = vpeg_dist.load(tmp_path / "first move" / "runs" / Path(result["folder"]).name)
    np.testing.assert_array_equal(model.predict(keypoints=KEYPOINTS).keypoints, expected)

    moved = (tmp_path / "first move").rename(tmp_path / "second move")
    monkeypatch.setenv("VPEG_HOME", str(moved))
    repeated_result = vpeg_dist.train(*arguments)
    assert repeated_result["run_id"] == result["run_id"]
    assert repeated_result["model_uri"] == "models:/poses/2"
    source = Tracker().client.get_model_version_download_uri("poses", "2")
    served = mlflow.pyfunc.load_model(source).predict(KEYPOINTS)
    np.testing.assert_array_equal(served["keypoints"], expected)
    assert not original.exists()


def test_copied_workspace_is_independent_of_the_original(
    arguments, original, tmp_path, monkeypatch, capsys
):
    first_result = vpeg_dist.train(*arguments, "steps=1", f"out={tmp_path / 'first'}")
    assert "vpeg promote models:/poses/2" in capsys.readouterr().out
    copy = shutil.copytree(original, tmp_path / "copy")
    shutil.rmtree(copy / "artifacts" / first_result["run_id"])
    vpeg_dist.train(*arguments, f"out={tmp_path / 'out'}")
    expected_times = get_modification_times(original)

    monkeypatch.setenv("VPEG_HOME", str(copy))
    with pytest.raises(VpegError, match="is missing or is another model"):
        vpeg_dist.load(tmp_path / "out")
    assert vpeg_dist.train(*arguments, "steps=3")["model_uri"] == "models:/poses/3"
    with pytest.raises(VpegError, match="is missing or is another model"):
        vpeg_dist.load(tmp_path / "out")
    assert get_modification_times(original) == expected_times
    shutil.rmtree(original)
    assert vpeg_dist.load(tmp_path / "first").settings.steps == 1
    assert vpeg_dist.load("models:/poses/3").settings.steps == 3


def test_failed_scoring_keeps_the_model_and_a_repeat_completes_it_after_a_move(
    arguments, original, tmp_path, monkeypatch
):
    def fail_scoring(model, context):
        raise OSError("No space left on device")

    monkeypatch.setattr(train, "score_model", fail_scoring)
    shutil.copytree(arguments[1].removeprefix("data="), original / "data")
    with pytest.raises(VpegError, match=r"No space left.*\n.*registered as models:/poses/2"):
        vpeg_dist.train(*arguments, f"data={original / 'data'}")
    assert "test/error_best" not in vpeg_dist.load("models:/poses/2").card.scores
    run_id = Tracker().client.get_model_version("poses", "2").run_id

    monkeypatch.setattr(train, "score_model", score_quickly)
    moved = original.rename(tmp_path / "moved")
    monkeypatch.setenv("VPEG_HOME", str(moved))
    result = vpeg_dist.train(*arguments, f"data={moved / 'data'}")
    assert (result["model_uri"], result["run_id"]) == ("models:/poses/2", run_id)
    assert result["metrics"]["test/error_best"] == 0.25
    for uri in (result["model_uri"], result["folder"]):
        assert vpeg_dist.load(uri).card.scores == result["metrics"]


def test_raised_evaluation_revision_scores_the_same_run_again(arguments, monkeypatch):
    first = vpeg_dist.train(*arguments)
    monkeypatch.setattr(
        train,
        "score_model",
        lambda *inputs: score_quickly(*inputs) | {"metrics": {"test/error_best": 0.5}},
    )
    assert vpeg_dist.train(*arguments)["metrics"] == first["metrics"]
    monkeypatch.setattr(VideoFamily, "evaluation_version", StageVersion("raised", 99))
    second = vpeg_dist.train(*arguments)
    assert (second["run_id"], second["model_uri"]) == (first["run_id"], first["model_uri"])
    assert Tracker().client.get_run(first["run_id"]).data.metrics["test/error_best"] == 0.5
    assert vpeg_dist.load(second["model_uri"]).card.scores["test/error_best"] == 0.5


def test_run_begun_by_release_0_1_0_keeps_its_training_clips(arguments, original, monkeypatch):
    training_counts = []

    def record_and_interrupt(pipeline, run, run_directory):
        training_counts.append(len(pipeline.clips.training))
        raise KeyboardInterrupt

    monkeypatch.setattr(train, "_train_and_log", record_and_interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            vpeg_dist.train(*arguments, "validation.share=0.5", "validation.clips=1")
        for path in (original / "runs").glob(".*.json"):
            path.write_text('{"teams": {"1": 1}, "unfinished": 1}')  # As 0.1.0 writes it.
    records = Dataset(arguments[1].removeprefix("data=")).select_records("train")
    assert training_counts == [len(records) - 1, len(split_validation(records, 0.5)[0])]


def test_evaluation_directory_loads_the_version_that_was_scored(archive, original, tmp_path):
    data_argument = f"data={archive / 'datasets' / 'poses'}"
    vpeg_dist.evaluate("model=models:/poses@champion", data_argument, f"out={tmp_path / 'out'}")
    Tracker().client.create_model_version("poses", (tmp_path / "other").as_uri())
    vpeg_dist.promote("models:/poses/2")
    assert vpeg_dist.load(tmp_path / "out").settings.steps == 6


def test_served_refusal_carries_its_message(original):
    [model_directory] = original.glob("runs/poses-*/model")
    (model_directory / "code").mkdir()  # The archive omits the copy of the package.
    model = mlflow.pyfunc.load_model(str(model_directory))
    body = {"inputs": {"keypoints": KEYPOINTS.tolist()}, "params": {"label": "kik"}}
    with pytest.raises(MlflowException) as caught:
        scoring_server.invocations(
            json.dumps(body), "application/json", model, model.metadata.get_input_schema()
        )
    assert "Did you mean 'kick'?" in json.loads(caught.value.serialize_as_json())["message"]
    assert caught.value.get_http_status_code() == 400
    assert isinstance(caught.value, VpegError)
