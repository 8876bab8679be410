"""The entry points that users run: an installed wheel, MLflow's loader and server, and the UIs."""

import json
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.pipelines import TINY_MNIST_OVERRIDES
from support.processes import (
    BIN_DIRECTORY,
    REPOSITORY_ROOT,
    find_free_port,
    find_surviving_processes,
    is_loopback,
    monitor_process,
    run_command,
    send_request,
    start_process,
)

import vpeg_dist
from vpeg_dist.storage.workspace import get_tracking_uri

WORKER_COUNT = min(2, psutil.cpu_count())


@dataclass(kw_only=True)
class DemoRun:
    """The output of a finished `vpeg train`, and the processes and IP addresses that it used."""

    output: str
    processes: set[psutil.Process]
    addresses: set[str]
    working_directory: Path


def install_wheel(directory):
    """Build the package from a copy in `directory`, install it, and return the site directory."""
    source_directory = directory / "source"
    site_directory = directory / "site"
    shutil.copytree(REPOSITORY_ROOT / "vpeg_dist", source_directory / "vpeg_dist")
    for file_name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / file_name, source_directory)
    pip_options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site_directory]
    run_command(sys.executable, "-m", "pip", "install", *pip_options, source_directory, check=True)
    return site_directory


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory, workspace):
    """The result of `vpeg train` from an installed wheel, outside the checkout."""
    directory = tmp_path_factory.mktemp("wheel")
    site_directory = install_wheel(directory)
    working_directory = directory / "working_directory"
    working_directory.mkdir()
    options = {"cwd": working_directory, "env": os.environ | {"PYTHONPATH": str(site_directory)}}
    script = "import vpeg_dist; print(vpeg_dist.__file__)"
    assert str(site_directory) in run_command(sys.executable, "-c", script, **options).stdout

    executable = site_directory / "bin" / "vpeg"
    command = [executable, "train", *TINY_MNIST_OVERRIDES, f"workers={WORKER_COUNT}"]
    log_path = directory / "output.log"
    with (
        log_path.open("w") as log_file,
        start_process(*command, stdout=log_file, stderr=log_file, **options) as process,
    ):
        processes, addresses = monitor_process(process)
    output = log_path.read_text()
    assert process.returncode == 0, output
    return DemoRun(
        output=output, processes=processes, addresses=addresses, working_directory=working_directory
    )


def test_demo_prints_model_uri_and_image_directory(demo_run):
    lines = demo_run.output.splitlines()
    assert lines[-1].endswith('vpeg_dist.load("models:/moving_mnist/1")')
    image_line = next(line for line in lines if line.startswith("Images:"))
    image_names = {path.name for path in Path(image_line.split()[-1]).iterdir()}
    assert {"predictions.gif", "filmstrip-1.png"} <= image_names


def test_demo_uses_only_loopback_and_leaves_no_processes_or_files(demo_run):
    assert len(demo_run.processes) > 8
    assert demo_run.addresses
    assert all(map(is_loopback, demo_run.addresses)), demo_run.addresses
    assert not find_surviving_processes(demo_run.processes)
    assert not list(demo_run.working_directory.iterdir())


def test_mlflow_loads_and_serves_champion_model(demo_run, tmp_path):
    frames = np.zeros((1, 5, 64, 64, 1), np.uint8)
    for time_step in range(5):
        frames[0, time_step, 20:30, 20 + time_step : 30 + time_step] = 255
    model_uri = "models:/moving_mnist@champion"
    expected = vpeg_dist.load(model_uri).predict(frames=frames, horizon=2, samples=3)
    np.save(tmp_path / "input.npy", frames)
    variables = {
        "MLFLOW_TRACKING_URI": get_tracking_uri(),
        "MLFLOW_ALLOW_PICKLE_DESERIALIZATION": "false",
        "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
    }
    options = {"cwd": tmp_path, "env": os.environ | variables}
    script = (
        f"import mlflow, numpy as np; model = mlflow.pyfunc.load_model('{model_uri}');"
        "prediction = model.predict(np.load('input.npy'), {'horizon': 2, 'samples': 3});"
        "np.save('output.npy', prediction['frames'])"
    )
    result = run_command(sys.executable, "-c", script, **options)
    assert result.returncode == 0, result.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), expected.frames)

    port = find_free_port()
    server_options = ["-m", model_uri, "--env-manager=local", "-p", port]
    command = [BIN_DIRECTORY / "mlflow", "models", "serve", *server_options]
    body = {"inputs": {"frames": frames.tolist()}, "params": {"horizon": 2, "samples": 3}}
    with start_process(*command, **options) as server:
        monitor_process(server, until=lambda: send_request(port, "/ping") is not None)
        response = json.loads(send_request(port, "/invocations", body))
    np.testing.assert_array_equal(response["predictions"]["frames"], expected.frames)


def test_ui_serves_workspace_on_loopback_until_interrupted(demo_run):
    mlflow_port = find_free_port()
    tensorboard_port = find_free_port()
    overrides = [f"port={mlflow_port}", f"tensorboard_port={tensorboard_port}"]
    with start_process(BIN_DIRECTORY / "vpeg", "ui", *overrides) as ui_process:
        processes, addresses = monitor_process(
            ui_process,
            until=lambda: send_request(mlflow_port, "/") and send_request(tensorboard_port, "/"),
        )
        response = send_request(mlflow_port, "/api/2.0/mlflow/registered-models/search")
        assert b"moving_mnist" in response
        ui_process.send_signal(signal.SIGINT)
        assert ui_process.wait(30) == 0
    assert all(map(is_loopback, addresses))
    assert not find_surviving_processes(processes)
