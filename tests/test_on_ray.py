"""The pipeline on a real Ray cluster, tracked in a real MLflow store."""

import json
import os
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import ray
import torch
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from support.executors import create_ray_executor
from support.pipelines import TINY_OVERRIDES, build_pipeline
from support.processes import is_loopback
from support.retrieval import assert_search_is_exact, build_long_clip_catalog

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.distributed import ray_internals
from vpeg_dist.nn.stored_names import export_stored_state
from vpeg_dist.tracking.runs import Tracker
from vpeg_dist.utils.process import FULL_COLLECTION_THRESHOLD

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_private_instance_binds_to_loopback():
    host, _ = ray.get_runtime_context().gcs_address.rsplit(":", 1)
    assert is_loopback(host)
    assert all(is_loopback(node["NodeManagerAddress"]) for node in ray.nodes())


def test_ray_finds_the_private_instance_through_its_address_file():
    address = ray._private.utils.read_ray_address()
    assert address == ray.get_runtime_context().gcs_address
    assert (Path(os.environ["RAY_TMPDIR"]) / "session_latest").is_dir()


def test_disconnected_ray_does_not_initialize_itself_where_that_is_disabled(monkeypatch):
    init_calls = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda: init_calls.append(True))
    with ray_internals.disable_auto_init():
        ray.get([])
    assert not init_calls
    ray.get([])
    assert init_calls


def test_available_resources_are_keyed_by_node_id():
    [node] = ray.nodes()
    resources = ray_internals.get_available_resources_by_node()
    assert list(resources) == [node["NodeID"]]
    assert 0 < resources[node["NodeID"]]["memory"] <= node["Resources"]["memory"]


def test_health_check_error_unwraps_to_its_cause():
    cause = ray.exceptions.ActorDiedError()
    error = WorkerHealthCheckFailedError("The health check failed.", cause)
    assert ray_internals.unwrap_health_check_error(error) is cause
    assert ray_internals.unwrap_health_check_error(cause) is cause


def test_workers_are_configured_without_importing_the_package():
    @ray.remote(max_calls=1)
    def inspect_worker():
        import gc
        import sys

        return gc.get_threshold()[-1], "vpeg_dist" in sys.modules

    assert ray.get(inspect_worker.remote()) == (FULL_COLLECTION_THRESHOLD, False)


def test_index_actors_match_brute_force_before_and_after_a_restart(tmp_path):
    catalog = build_long_clip_catalog(tmp_path / "bank", 0)
    with create_ray_executor(shard_count=3) as executor:
        bank = executor.open_bank(catalog)
        assert_search_is_exact(catalog, k=5, shard_count=3, bank=bank)
        ray.kill(executor.index.shard_actors[1], no_restart=False)
        assert_search_is_exact(catalog, k=7, shard_count=3, bank=bank)


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="requires two CPU cores")
def test_two_workers_train_the_same_weights_as_one(penn_dataset, tmp_path):
    overrides = ("batch=5", "loss.variance=0.01", "loss.discriminator=1", "loss.generator=0.01")
    local_model = build_pipeline(penn_dataset, tmp_path / "one", *overrides).train_model()
    with create_ray_executor(worker_count=2, shard_count=2) as executor:
        pipeline = build_pipeline(penn_dataset, tmp_path / "two", *overrides, executor=executor)
        distributed_model = pipeline.train_model()
    expected = export_stored_state(local_model.predictor)
    actual = export_stored_state(distributed_model.predictor)
    assert expected["write"].abs().max() > 5e-3  # The output projection is initialized to zero.
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.fixture(scope="module")
def train_arguments(penn_dataset):
    return (
        "penn_keypoints",
        f"data={penn_dataset.directory}",
        *TINY_OVERRIDES,
        "name=moves",
        "classes.train=[kick,wave]",
    )


@pytest.fixture(scope="module")
def result(train_arguments, workspace, ray_cluster):
    return vpeg_dist.train(*train_arguments, f"out={workspace / 'out'}")


def test_run_records_its_settings_metrics_artifacts_and_model(result, penn_dataset, workspace):
    client = Tracker().client
    run = client.get_run(result["run_id"])
    assert run.info.status == "FINISHED"
    assert run.data.params["examples.k"] == "6"
    assert run.data.tags["vpeg.data_fingerprint"] == penn_dataset.fingerprint
    for method in ("test", "frozen", "blank", "constant_velocity", "copy", "ridge", "random"):
        assert run.data.metrics[f"{method}/error_best"] == result["metrics"][f"{method}/error_best"]
    assert result["metrics"]["test/windows"] == 20 * 3
    artifacts = client.list_artifacts(run.info.run_id, "pictures")
    assert "pictures/predictions.gif" in [artifact.path for artifact in artifacts]
    assert json.loads((workspace / "out" / "result.json").read_text()) == result
    for uri in ("models:/moves@champion", result["model_uri"], result["folder"], workspace / "out"):
        assert vpeg_dist.load(uri).card.scores == result["metrics"]


def test_repeated_command_adds_no_run_version_or_metric(result, train_arguments):
    repeated_result = vpeg_dist.train(*train_arguments)
    assert repeated_result["model_uri"] == "models:/moves/1"
    assert repeated_result["run_id"] == result["run_id"]
    history = Tracker().client.get_metric_history(result["run_id"], "loss/reconstruction")
    assert sorted(metric.step for metric in history) == list(range(1, 13))


def test_evaluate_reproduces_the_scores_and_accepts_an_unseen_class(result, penn_dataset):
    arguments = ("model=models:/moves@champion", f"data={penn_dataset.directory}")
    metrics = vpeg_dist.evaluate(*arguments)["metrics"]
    assert metrics == pytest.approx({name: result["metrics"][name] for name in metrics}, abs=1e-6)
    overrides = ("classes.test=[bow]", "protocol=penn-1-20", "examples.k=8")
    unseen_result = vpeg_dist.evaluate(*arguments, *overrides)
    assert unseen_result["unseen_classes"] == ["bow"]
    assert unseen_result["bank_sources"] == 8
    unseen_metrics = unseen_result["metrics"]
    assert unseen_metrics["test/error_best"] < unseen_metrics["frozen/error_best"]


def test_evaluate_rejects_clips_that_the_model_trained_on(result, penn_dataset, tmp_path):
    opposite_split = {"train": "test", "test": "train"}
    clips = (replace(clip, split=opposite_split[clip.split]) for clip in penn_dataset)
    write_dataset(tmp_path / "data", clips)
    directory = Dataset(tmp_path / "data").directory
    with pytest.raises(VpegError, match="leak"):
        vpeg_dist.evaluate("model=models:/moves/1", f"data={directory}", "classes.test=[kick]")
