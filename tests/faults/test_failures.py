"""A user error inside a Ray Train worker is raised on the driver with its message unchanged."""

import shutil

import pytest
from safetensors.torch import load_file
from support.executors import create_ray_executor
from support.pipelines import TINY_OVERRIDES, build_pipeline

import vpeg_dist
from vpeg_dist import VpegError
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.tracking.runs import Tracker

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_damaged_shard_stops_the_run_and_is_named(penn_dataset, tmp_path):
    shard_path = shutil.copytree(penn_dataset.directory, tmp_path / "data") / "shard-000000.tar"
    content = shard_path.read_bytes()
    shard_path.write_bytes(bytes(byte ^ (offset % 999 == 0) for offset, byte in enumerate(content)))
    with (
        pytest.raises(VpegError, match=r"shard-000000\.tar is damaged"),
        create_ray_executor() as executor,
    ):
        build_pipeline(Dataset(shard_path.parent), tmp_path, executor=executor).train_model()


def test_diverging_run_is_marked_failed_and_keeps_a_finite_checkpoint(penn_dataset, workspace):
    arguments = ("penn_keypoints", f"data={penn_dataset.directory}", *TINY_OVERRIDES)
    overrides = ("optimiser.lr=1e12", "checkpoint_seconds=0", "name=diverging")
    pattern = r"not finite.*last good checkpoint is .*safetensors"
    with pytest.raises(VpegError, match=pattern) as error:
        vpeg_dist.train(*arguments, *overrides)
    state = load_file(str(error.value).split()[-1].rstrip("."))
    assert all(tensor.isfinite().all() for key, tensor in state.items() if "task/" in key)
    tracker = Tracker()
    [run] = tracker.client.search_runs([tracker.experiment_id], "run_name = 'diverging'")
    assert run.info.status == "FAILED"
