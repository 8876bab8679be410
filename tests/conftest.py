import logging
import os
import signal
import subprocess

import boto3
import pytest
import torch
from hypothesis import settings
from support.datasets import write_penn_source
from support.processes import (
    find_free_port,
    get_s3_environment,
    get_s3_server_command,
    send_request,
    start_process,
    wait_until,
)

import vpeg_dist
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.distributed.session import open_ray_session
from vpeg_dist.utils.logs import configure_logging
from vpeg_dist.utils.process import configure_process

# Tests never join, or write to, a cluster or a tracking server that the user has set up.
REMOVED_VARIABLE_PREFIXES = (
    *("AWS_PROFILE", "AWS_ENDPOINT", "FSSPEC_", "RAY_A"),
    *("MLFLOW_TRACKING", "MLFLOW_REGISTRY", "MLFLOW_EXPERIMENT"),
)
for name in list(os.environ):
    if name.startswith(REMOVED_VARIABLE_PREFIXES):
        del os.environ[name]

configure_process()
configure_logging()
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# A background shell job ignores SIGINT, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def caplog(caplog):
    """pytest's fixture, attached to the package's logger, which does not propagate."""
    logger = logging.getLogger("vpeg_dist")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="module", autouse=True)
def workspace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("workspace")
        patch.setenv("VPEG_HOME", str(directory))
        yield directory


@pytest.fixture(scope="module")
def ray_cluster(workspace):
    with open_ray_session(dashboard=True):
        yield


@pytest.fixture(scope="session")
def penn_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("penn")
    write_penn_source(directory / "source")
    vpeg_dist.prepare("penn_action", f"source={directory / 'source'}", f"out={directory / 'data'}")
    return Dataset(directory / "data")


@pytest.fixture(scope="session")
def s3_port():
    port = find_free_port()
    command = get_s3_server_command("127.0.0.1", port)
    with start_process(*command, stderr=subprocess.DEVNULL) as server:
        wait_until(lambda: send_request(port, "/") is not None, server)
        yield port


@pytest.fixture
def s3_url(s3_port, monkeypatch, tmp_path):
    """A new prefix in the bucket `vpeg`, on an S3 server on loopback."""
    for name, value in get_s3_environment("127.0.0.1", s3_port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("VPEG_CACHE", str(tmp_path / "cache"))
    boto3.Session().client("s3").create_bucket(Bucket="vpeg")
    return f"s3://vpeg/{tmp_path.name}"
