"""Restarts, worker logs and resumption, with real Ray Train workers and injected faults."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import ray.cloudpickle
import torch
from support.executors import create_ray_executor
from torch import distributed

from vpeg_dist.config.training import OptimizerSettings
from vpeg_dist.distributed.failures import TrainingFailedError
from vpeg_dist.training.checkpoints import list_checkpoints, load_checkpoint
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.training.loaders import ClipLoader
from vpeg_dist.training.task import SingleNetworkTask
from vpeg_dist.training.trainer import Schedule
from vpeg_dist.training.worker import TrainingJob
from vpeg_dist.utils.logs import log_to_file

STEP_COUNT = 6
FAULT_STEP = 3

pytestmark = [
    pytest.mark.usefixtures("ray_cluster"),
    pytest.mark.skipif(psutil.cpu_count() < 2, reason="requires two CPU cores"),
]
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import tests.


class FaultInjectionTask(SingleNetworkTask):
    """A regression task whose last rank calls `faults[N]` at `FAULT_STEP` of attempt N.

    A fault receives the process ID of rank 0. Files in `marker_directory` count the attempts.
    """

    def __init__(self, faults, marker_directory):
        super().__init__(torch.nn.Linear(2, 1), OptimizerSettings())
        self.loss_weights = {"error": 1.0}
        self.process_ids = [os.getpid()]
        if distributed.is_initialized():
            self.process_ids *= distributed.get_world_size()
            distributed.all_gather_object(self.process_ids, os.getpid())
        self.fault = None
        if os.getpid() == self.process_ids[-1]:
            attempt_index = len(list(marker_directory.glob("attempt-*")))
            (marker_directory / f"attempt-{attempt_index}").touch()
            self.fault = dict(enumerate(faults)).get(attempt_index)

    def forward(self, batch, context):
        if self.fault is not None and context.step == FAULT_STEP:
            self.fault(self.process_ids[0])
        return {"error": self.network(batch["clip"].nan_to_num() / 100).square().flatten(1).mean(1)}


def kill_worker(rank_zero_pid):
    logging.getLogger("vpeg_dist.test").warning("Sending SIGKILL.")
    os.kill(os.getpid(), signal.SIGKILL)


def close_peer_connections(rank_zero_pid):
    """Shut down this worker's TCP connections to rank 0, which are Gloo's."""
    peer_addresses = {
        connection.laddr for connection in psutil.Process(rank_zero_pid).net_connections("tcp")
    }
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr in peer_addresses:
            with socket.socket(fileno=os.dup(connection.fd)) as peer_socket:
                peer_socket.shutdown(socket.SHUT_RDWR)


def disconnect_and_hang(rank_zero_pid):
    """Simulate a lost node that Ray has not detected: only the surviving rank reports an error."""
    close_peer_connections(rank_zero_pid)
    threading.Event().wait()


def disconnect_and_raise(rank_zero_pid):
    close_peer_connections(rank_zero_pid)
    time.sleep(0.5)  # Rank 0 fails first, with a connection error.
    raise RuntimeError("injected shape mismatch")


def build_job(dataset, marker_directory, faults=()):
    return TrainingJob(
        name="regressor",
        build_task=partial(FaultInjectionTask, faults, marker_directory),
        loader=ClipLoader(
            directory=dataset.directory,
            records=dataset.records,
            window_length=2,
            classes=dataset.classes,
            array_name="keypoints",
        ),
        schedule=Schedule(step_count=STEP_COUNT, batch_size=2, seed=0, precision="fp32"),
        validate=lambda task: {"original": 1.0},
        validation_count=1,
        checkpoint_seconds=0,
    )


def run_job(executor, job, directory):
    """Train `job` with the log file `directory`/run.log, and return the reported records."""
    records = []
    with executor, log_to_file(directory / "run.log"):
        executor.run_job(job, directory, records.append)
    return records


def get_restart_messages(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.levelno == logging.WARNING and record.getMessage().startswith("Restarting")
    ]


def test_killed_single_worker_is_restarted_and_its_records_reach_the_log(
    penn_dataset, tmp_path, caplog
):
    job = build_job(penn_dataset, tmp_path, [kill_worker])
    records = run_job(create_ray_executor(), job, tmp_path)
    assert [record["step"] for record in records] == list(range(1, STEP_COUNT + 1))
    [message] = get_restart_messages(caplog)
    assert message.startswith("Restarting workers (attempt 1 of 3): rank 0: ActorDiedError")
    log_text = (tmp_path / "run.log").read_text()
    assert log_text.count("WARNING vpeg_dist.test: [rank 0] Sending SIGKILL.") == 1
    assert "DEBUG vpeg_dist.training.worker: [rank 0] Resuming regressor from" in log_text


def test_two_workers_restart_after_a_kill_and_after_a_lost_connection(
    penn_dataset, tmp_path, caplog
):
    job = build_job(penn_dataset, tmp_path, [kill_worker, disconnect_and_hang])
    records = run_job(create_ray_executor(worker_count=2), job, tmp_path)
    assert [record["step"] for record in records] == list(range(1, STEP_COUNT + 1))
    kill_message, connection_message = get_restart_messages(caplog)
    assert "rank 1: ActorDiedError" in kill_message
    assert "rank 0: RuntimeError" in connection_message
    assert "gloo" in connection_message
    assert "in _compute_gradients" in (tmp_path / "run.log").read_text()
    assert "Traceback" not in kill_message + connection_message


def test_exception_on_one_rank_is_not_retried_although_its_peer_loses_the_connection(
    penn_dataset, tmp_path, caplog
):
    job = build_job(penn_dataset, tmp_path, [disconnect_and_raise])
    with pytest.raises(TrainingFailedError, match="rank 1: RuntimeError: injected shape mismatch"):
        run_job(create_ray_executor(worker_count=2), job, tmp_path)
    assert not get_restart_messages(caplog)
    assert [path.name for path in tmp_path.glob("attempt-*")] == ["attempt-0"]
    assert "in disconnect_and_raise" in (tmp_path / "run.log").read_text()


@pytest.mark.parametrize("worker_count", [None, 2], ids=["in_process", "two_workers"])
def test_finished_job_is_validated_again_without_training(penn_dataset, tmp_path, worker_count):
    job = build_job(penn_dataset, tmp_path)
    *earlier_records, final_record = run_job(LocalExecutor(), job, tmp_path)
    original_state = load_checkpoint(tmp_path).state
    executor = create_ray_executor(worker_count) if worker_count else LocalExecutor()
    records = run_job(executor, replace(job, validate=lambda task: {"updated": 2.0}), tmp_path)
    del final_record["val/original"]
    assert records == [*earlier_records, final_record | {"val/updated": 2.0}]
    checkpoint = load_checkpoint(tmp_path)
    assert checkpoint.history == records
    torch.testing.assert_close(checkpoint.state, original_state, atol=0, rtol=0)
    steps = [int(path.name.split("-")[1]) for path in list_checkpoints(tmp_path)]
    assert steps == [STEP_COUNT, STEP_COUNT - 1]
