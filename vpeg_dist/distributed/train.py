"""Running a training job on Ray Train, with restarts after transient failures."""

import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray.train
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from vpeg_dist.distributed.failures import (
    AttemptFailure,
    FailureCategory,
    WorkerError,
    classify_exception,
    to_failure,
)
from vpeg_dist.distributed.plan import ResourcePlan
from vpeg_dist.distributed.ray_internals import disable_auto_init
from vpeg_dist.distributed.worker_logs import export_worker_logs, relay_worker_logs
from vpeg_dist.storage.files import is_remote
from vpeg_dist.storage.s3 import get_filesystem
from vpeg_dist.training.checkpoints import read_history
from vpeg_dist.training.stop_signal import clear_stop_signal, request_stop
from vpeg_dist.training.worker import MetricsCallback, TrainingJob, run_training
from vpeg_dist.utils.process import configure_process
from vpeg_dist.utils.system import override_environment

logger = logging.getLogger(__name__)

MAX_RESTART_COUNT = 3
POLL_INTERVAL_SECONDS = 0.5
TRANSIENT_ERROR_DELAY_SECONDS = 2
RAY_TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


class _SingleNodeBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class _SingleNodeConfig(TorchConfig):
    """A Ray Train backend that creates no process group.

    torch's TCP store listens on every interface and makes DNS queries, so workers on one node
    rendezvous through a file instead, in `_WorkerConfig.train_worker`.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _SingleNodeBackend


@dataclass(kw_only=True)
class _WorkerConfig:
    """The inputs of each worker in one attempt."""

    job: TrainingJob
    directory: Path
    thread_count: int
    rendezvous_path: Path

    def train_worker(self, rank: int, worker_count: int) -> None:
        """Join the process group as `rank`, and train."""
        configure_process()  # A cluster started by other means has no preload module.
        device = get_device()
        torch.set_num_threads(self.thread_count)
        if worker_count > 1 and not torch.distributed.is_initialized():
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if psutil.MACOS else "lo")
            torch.distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=torch.distributed.FileStore(str(self.rendezvous_path), worker_count),
                rank=rank,
                world_size=worker_count,
            )
        run_training(self.job, self.directory, device, rank=rank, worker_count=worker_count)


def _run_worker(train_loop_config: dict[str, _WorkerConfig]) -> None:
    """Run one Ray Train worker, and raise any of its exceptions as a classified `WorkerError`."""
    config = train_loop_config["worker"]
    context = ray.train.get_context()
    rank = context.get_world_rank()
    worker_count = context.get_world_size()
    try:
        with export_worker_logs(config.directory, rank):
            config.train_worker(rank, worker_count)
    except BaseException as error:
        failure = to_failure(error, classify_exception(error))
        # Ray Train ends the attempt at the first failure that it polls. If another rank caused
        # this error, the delay lets that rank's failure be reported first.
        if failure.category is FailureCategory.TRANSIENT and worker_count > 1:
            time.sleep(TRANSIENT_ERROR_DELAY_SECONDS)
        raise WorkerError(failure) from None


class _OutputRelay:
    """Forward the metrics and log records that workers write in `directory` to the driver."""

    def __init__(self, directory: Path, final_step: int, on_metrics: MetricsCallback) -> None:
        self.directory = directory
        self.final_step = final_step
        self.on_metrics = on_metrics
        self.last_step = 0

    def forward_output(self, is_finished: bool = False) -> None:
        """Forward the output written since the previous call.

        The record of `final_step` is withheld until `is_finished`, because a resumed job replaces
        its validation metrics.
        """
        relay_worker_logs(self.directory)
        for record in read_history(self.directory):
            step = int(record["step"])
            if step > self.last_step and (is_finished or step < self.final_step):
                self.last_step = step
                self.on_metrics(record)


def run_job_on_ray(
    job: TrainingJob,
    directory: Path,
    plan: ResourcePlan,
    on_metrics: MetricsCallback,
    replan: Callable[[], ResourcePlan],
) -> None:
    """Train `job` on Ray Train, restarting from the last checkpoint after a transient failure.

    Args:
        job: The job to train.
        directory: The checkpoint directory, which every node must be able to access.
        plan: The resources of the first attempt.
        on_metrics: Receives each metrics record once, in step order.
        replan: Waits for resources, and returns the plan for a restart.

    Raises:
        VpegError: If a worker raises one, or the disk is full.
        TrainingFailedError: After any other deterministic exception, or when `MAX_RESTART_COUNT`
            consecutive restarts have recorded no new step.
    """
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # Failures are reported below.
    relay = _OutputRelay(directory, job.schedule.step_count, on_metrics)
    restart_count = 0
    while True:
        previous_step = relay.last_step
        try:
            return _run_attempt(job=job, directory=directory, plan=plan, relay=relay)
        except (ray.train.WorkerGroupError, ray.train.ControllerError) as error:
            failure = AttemptFailure.from_ray_error(error)
        if not failure.is_retryable:
            raise failure.to_exception(f"Training of the {job.name} failed")
        restart_count = 1 if relay.last_step > previous_step else restart_count + 1
        if restart_count > MAX_RESTART_COUNT:
            raise failure.to_exception(
                f"Training of the {job.name} made no progress in {MAX_RESTART_COUNT} restarts"
            )
        logger.warning(
            "Restarting workers (attempt %d of %d): %s",
            restart_count,
            MAX_RESTART_COUNT,
            failure.summary,
        )
        logger.debug("Tracebacks of the failed attempt:\n%s", failure.traceback_text)
        plan = replan()


def _run_attempt(
    *, job: TrainingJob, directory: Path, plan: ResourcePlan, relay: _OutputRelay
) -> None:
    """Run one group of workers until it finishes or fails. Ctrl-C saves a checkpoint first."""
    run_name = f"{job.name}-{uuid.uuid4().hex[:8]}"  # Ray Train skips a run whose name it knows.
    config = _WorkerConfig(
        job=job,
        directory=directory,
        # A spinning thread pool stalls whenever the index actors use one of its cores.
        thread_count=max(1, plan.cpus_per_worker - job.loader.uses_index),
        rendezvous_path=Path(tempfile.gettempdir()) / f"vpeg-{run_name}",
    )
    clear_stop_signal(directory)
    thread_pool = ThreadPoolExecutor(1)
    try:
        with override_environment(RAY_TRAIN_ENVIRONMENT):
            future = thread_pool.submit(_fit_trainer, _build_trainer(config, plan, run_name))
            while not wait([future], timeout=POLL_INTERVAL_SECONDS).done:
                relay.forward_output()
        relay.forward_output(is_finished=future.exception() is None)
        future.result()
    except KeyboardInterrupt:
        request_stop(directory)
        relay.forward_output()
        raise
    finally:
        thread_pool.shutdown(wait=False)
        config.rendezvous_path.unlink(missing_ok=True)


def _fit_trainer(trainer: TorchTrainer) -> None:
    # After Ctrl-C this thread can outlive the session, and must not connect to any cluster then.
    with disable_auto_init():
        trainer.fit()


def _build_trainer(config: _WorkerConfig, plan: ResourcePlan, run_name: str) -> TorchTrainer:
    """Return a trainer without Ray's retries, which cannot classify failures or shrink `plan`."""
    filesystem = None
    if is_remote(config.directory):
        filesystem = PyFileSystem(FSSpecHandler(get_filesystem(config.directory)))
    return TorchTrainer(
        _run_worker,
        train_loop_config={"worker": config},
        torch_config=_SingleNodeConfig() if plan.single_node else TorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=plan.worker_count,
            use_gpu=plan.uses_gpu,
            resources_per_worker={"CPU": plan.cpus_per_worker},
        ),
        run_config=ray.train.RunConfig(
            name=run_name,
            storage_path=str(config.directory / "ray").removeprefix("s3://"),
            storage_filesystem=filesystem,
            # mypy resolves `ray.train.FailureConfig` to the class of Ray Train V1.
            failure_config=ray.train.FailureConfig(  # type: ignore[call-arg]
                max_failures=0, controller_failure_limit=0
            ),
        ),
    )
