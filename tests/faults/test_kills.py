"""A run whose processes are killed produces the model and records of a fault-free run."""

import signal

import psutil
import pytest
import torch
from safetensors.torch import load
from support.processes import (
    find_free_port,
    find_processes_by_title,
    find_surviving_processes,
    get_mlflow_server_command,
    send_request,
    start_process,
    wait_until,
)
from train_command import STEP_COUNTS, TrainCommand

import vpeg_dist
from vpeg_dist.storage.files import copy_directory, resolve_path
from vpeg_dist.training.checkpoints import load_checkpoint
from vpeg_dist.utils.system import kill_processes

WORKER_TITLE = "ray::RayTrainWorker"
SHARD_TITLE = "ray::ShardActor"
INDEX_TITLE = "ray::IndexActor"
TASK_TITLE = "<lambda>"


def kill_descendant(process, title, index=0):
    """Wait for descendants of `process` with `title`, and kill the one at `index`."""
    wait_until(lambda: find_processes_by_title(process, title), process)[index].kill()


def load_sorted_weights(content):
    """Return all values of the safetensors file `content` as one sorted vector."""
    return torch.cat([tensor.flatten() for tensor in load(content).values()]).sort().values


def test_reference_run_records_every_step(reference_command):
    metric_steps = reference_command.get_metric_steps()
    assert metric_steps["loss/likelihood"] == list(range(6, 601, 6))
    assert metric_steps["disentangler/loss/reconstruction"] == list(range(12, 1201, 12))


def test_killed_workers_and_index_actors_are_replaced(squares_dataset, reference_command, tmp_path):
    command = TrainCommand(tmp_path, squares_dataset.directory)
    with command.start_process() as process:
        for fraction, index in ((0.1, 0), (0.6, -1)):
            command.wait_for_progress("disentangler", fraction, process)
            kill_descendant(process, WORKER_TITLE, index)
        kill_descendant(process, TASK_TITLE)  # An encoding task.
        for fraction, title, index in (
            (0.05, SHARD_TITLE, 0),
            (0.2, WORKER_TITLE, 0),
            (0.35, INDEX_TITLE, 0),
            (0.5, SHARD_TITLE, -1),
            (0.7, WORKER_TITLE, -1),
        ):
            command.wait_for_progress("predictor", fraction, process)
            kill_descendant(process, title, index)
        wait_until(lambda: "predictor 600/600" in command.read_log(), process)
        kill_descendant(process, TASK_TITLE)  # A scoring task.
        kill_descendant(process, SHARD_TITLE)
        assert process.wait(300) == 0
    assert command.read_log().count("Restarting workers") == 4
    command.assert_outputs_equal(reference_command)


def test_killed_command_resumes_in_every_stage(squares_dataset, reference_command, tmp_path):
    command = TrainCommand(tmp_path, squares_dataset.directory)
    stages_directory = tmp_path / "workspace" / "stages"
    kill_conditions = [
        lambda: command.get_latest_step("disentangler") > 100,
        lambda: command.get_latest_step("disentangler") > 800,
        lambda: any(stages_directory.glob(".features-*.partial")),
        lambda: command.get_latest_step("predictor") > 60,
        lambda: command.get_latest_step("predictor") > 400,
        lambda: (
            "predictor 600/600" in command.read_log()
            and find_processes_by_title(process, TASK_TITLE)
        ),
    ]
    for index, condition in enumerate(kill_conditions):
        with command.start_process() as process:
            wait_until(condition, process)
            process_tree = {process, *process.children(recursive=True)}
            # Ray's two agents compute nothing, and keep running while they report the failure.
            non_agent_processes = process_tree - set(find_processes_by_title(process, "Agent"))
            kill_processes(process_tree if index % 2 else {process})  # All, or only the driver.
            process.wait()
            if index == 0:
                psutil.wait_procs(non_agent_processes, timeout=30)
                assert not find_surviving_processes(non_agent_processes)
            kill_processes(process_tree)
    command.run_to_completion()
    command.assert_outputs_equal(reference_command)
    assert not list(stages_directory.glob(".*.partial"))


def test_signal_saves_a_checkpoint_that_resumes_on_fewer_workers(
    squares_dataset, reference_command, tmp_path
):
    command = TrainCommand(tmp_path, squares_dataset.directory)
    signals = {"disentangler": signal.SIGTERM, "predictor": signal.SIGINT}
    for stage_name, signal_number in signals.items():
        with command.start_process("checkpoint_seconds=1e9") as process:
            command.wait_for_progress(stage_name, 0.5, process)
            process.send_signal(signal_number)
            assert process.wait(60) == 130
        [directory] = (tmp_path / "workspace" / "stages").glob(f"{stage_name}-checkpoint-*")
        saved_step = load_checkpoint(directory).step
        assert STEP_COUNTS[stage_name] > saved_step >= command.get_latest_step(stage_name)
    command.run_to_completion("workers=1")
    assert command.get_metric_steps() == reference_command.get_metric_steps()
    disentangler, predictor = command.read_weights()
    expected_disentangler, expected_predictor = reference_command.read_weights()
    assert disentangler == expected_disentangler
    difference = load_sorted_weights(predictor) - load_sorted_weights(expected_predictor)
    assert difference.abs().mean() < 0.01
    metrics = command.read_result()["metrics"]
    expected_metrics = reference_command.read_result()["metrics"]
    assert metrics["test/psnr_best"] == pytest.approx(expected_metrics["test/psnr_best"], abs=1)


def test_concurrent_identical_commands_register_one_model(penn_dataset, tmp_path):
    command = TrainCommand(tmp_path, penn_dataset.directory)
    command.arguments = (
        "penn_keypoints",
        f"data={penn_dataset.directory}",
        "steps=40",
        f"out={command.output_directory}",
    )
    with command.start_process() as first_process, command.start_process() as second_process:
        assert first_process.wait(200) == 0
        assert second_process.wait(200) == 0
    assert command.get_metric_steps()["loss/reconstruction"] == list(range(1, 41))


def test_training_on_s3_continues_through_a_tracking_server_outage(
    squares_dataset, reference_command, s3_url, tmp_path, monkeypatch
):
    copy_directory(squares_dataset.directory, resolve_path(f"{s3_url}/data"))
    port = find_free_port()
    tracking_uri = f"http://127.0.0.1:{port}"
    server_command = get_mlflow_server_command("127.0.0.1", port, tmp_path)
    command = TrainCommand(
        tmp_path,
        dataset_path=f"{s3_url}/data",
        workspace=f"{s3_url}/workspace",
        MLFLOW_TRACKING_URI=tracking_uri,
    )
    with start_process(*server_command) as server:
        wait_until(lambda: send_request(port, "/health"), server)
        with command.start_process() as process:
            command.wait_for_progress("disentangler", 0.2, process)
            kill_processes({server, *server.children(recursive=True)})
            command.wait_for_progress("predictor", 0.5, process)
            with start_process(*server_command):
                assert process.wait(300) == 0
                assert "MLflow is not responding" in command.read_log()
                command.assert_outputs_equal(reference_command)
                monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
                result = command.read_result()
                for model_uri in ("models:/job@champion", result["folder"]):
                    assert vpeg_dist.load(model_uri).card.scores == result["metrics"]
