"""Which failures of a training worker are retried."""

import errno
import pickle
from concurrent.futures import ThreadPoolExecutor

import botocore.exceptions
import pytest
import ray.exceptions
import ray.train
import torch
from torch import distributed

from vpeg_dist import VpegError
from vpeg_dist.distributed.failures import (
    AttemptFailure,
    FailureCategory,
    WorkerError,
    classify_exception,
    to_failure,
)

GLOO_ERROR = RuntimeError("[gloo/transport/tcp/pair.cc:544] Connection closed by peer")
LOST_PROCESS = ray.exceptions.ActorDiedError()


def wrap_in_task_error(error):
    return ray.exceptions.RayTaskError("search", "traceback", error).as_instanceof_cause()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (VpegError("shard-000000.tar is damaged"), FailureCategory.USER_ERROR),
        (OSError(errno.ENOSPC, "No space left on device"), FailureCategory.USER_ERROR),
        (KeyError("window"), FailureCategory.DETERMINISTIC),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), FailureCategory.DETERMINISTIC),
        (torch.OutOfMemoryError("CUDA out of memory."), FailureCategory.DETERMINISTIC),
        (distributed.DistBackendError("NCCL: out of memory"), FailureCategory.DETERMINISTIC),
        (PermissionError(errno.EACCES, "Permission denied"), FailureCategory.DETERMINISTIC),
        (botocore.exceptions.NoCredentialsError(), FailureCategory.DETERMINISTIC),
        (wrap_in_task_error(IndexError("entry")), FailureCategory.DETERMINISTIC),
        (GLOO_ERROR, FailureCategory.TRANSIENT),
        (distributed.DistBackendError("remote process exited"), FailureCategory.TRANSIENT),
        (distributed.DistStoreError("Timed out waiting for clients"), FailureCategory.TRANSIENT),
        (ConnectionResetError(), FailureCategory.TRANSIENT),
        (TimeoutError(), FailureCategory.TRANSIENT),
        (OSError(errno.EBUSY, "Please reduce your request rate."), FailureCategory.TRANSIENT),
        (botocore.exceptions.EndpointConnectionError(endpoint_url=""), FailureCategory.TRANSIENT),
        (ray.exceptions.ActorDiedError(), FailureCategory.TRANSIENT),
        (wrap_in_task_error(ConnectionResetError()), FailureCategory.TRANSIENT),
    ],
    ids=lambda value: getattr(value, "name", None) or type(value).__name__,
)
def test_exception_is_classified_by_its_cause(error, expected):
    assert classify_exception(error) is expected


def test_gloo_error_after_the_loss_of_a_peer_is_transient(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()
    with ThreadPoolExecutor(2) as thread_pool:
        groups = list(
            thread_pool.map(lambda rank: distributed.ProcessGroupGloo(store, rank, 2), [0, 1])
        )
    del groups[1]
    with pytest.raises(RuntimeError) as error:
        groups[0].allreduce([torch.zeros(1)]).wait()
    assert classify_exception(error.value) is FailureCategory.TRANSIENT


def build_attempt_failure(errors):
    """Return what the driver receives if rank N raises `errors[N]`, or dies for `LOST_PROCESS`."""
    worker_failures = {
        rank: error
        if error is LOST_PROCESS
        else WorkerError(to_failure(error, classify_exception(error)))
        for rank, error in enumerate(errors)
    }
    group_error = ray.train.WorkerGroupError("", worker_failures)
    return AttemptFailure.from_ray_error(pickle.loads(pickle.dumps(group_error)))


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([LOST_PROCESS], True),
        ([GLOO_ERROR], True),
        ([GLOO_ERROR, LOST_PROCESS], True),
        ([RuntimeError("unrecognized"), LOST_PROCESS], True),
        ([KeyError("window")], False),
        ([GLOO_ERROR, KeyError("window")], False),
        ([VpegError("damaged"), LOST_PROCESS], False),
    ],
)
def test_attempt_is_retried_unless_its_root_cause_is_deterministic(errors, expected):
    assert build_attempt_failure(errors).is_retryable is expected


def test_start_up_failure_is_retried_and_names_its_cause():
    error = ray.train.ControllerError(TimeoutError("The worker group did not start."))
    failure = AttemptFailure.from_ray_error(error)
    assert failure.is_retryable
    assert "The worker group did not start." in failure.summary


def test_user_error_is_raised_with_its_message_unchanged():
    failure = build_attempt_failure([GLOO_ERROR, VpegError("shard-000000.tar is damaged")])
    error = failure.to_exception("Training failed")
    assert type(error) is VpegError
    assert str(error) == "shard-000000.tar is damaged"
