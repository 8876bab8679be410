"""The executor that runs stages on Ray."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vpeg_dist.distributed.plan import NodeResources, ResourcePlan, get_local_resources, shrink_plan
from vpeg_dist.distributed.session import (
    fetch_result,
    get_cluster_resources,
    has_cluster,
    open_ray_session,
)
from vpeg_dist.distributed.visibility import verify_paths_on_nodes
from vpeg_dist.retrieval.bank import ExampleBank
from vpeg_dist.retrieval.catalog import BankCatalog
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.training.worker import MetricsCallback, TrainingJob
from vpeg_dist.utils.errors import VpegError, require

if TYPE_CHECKING:
    from vpeg_dist.distributed.index import IndexService

logger = logging.getLogger(__name__)

MAX_TASK_RETRIES = 10
RESOURCE_RELEASE_TIMEOUT_SECONDS = 15  # Ray frees a finished task's resources asynchronously.
NO_CAPACITY_TIMEOUT_SECONDS = 3600
POLL_INTERVAL_SECONDS = 0.2

Planner = Callable[[list[NodeResources]], ResourcePlan]


class RayExecutor(LocalExecutor):
    """Run stages on Ray. A private instance starts only when a stage first needs it.

    Args:
        planner: Returns the resource plan for the given nodes. It is called during construction.
        dashboard: Whether a private instance serves Ray's dashboard.
        replacement_timeout_seconds: How long training waits for the replacement of a lost node
            before it continues with fewer workers.

    Attributes:
        driver_node_only: Set this to schedule mapped tasks on the driver's node.
    """

    def __init__(
        self, planner: Planner, *, dashboard: bool = False, replacement_timeout_seconds: float = 0
    ) -> None:
        super().__init__()
        self.dashboard = dashboard
        self.replacement_timeout_seconds = replacement_timeout_seconds
        self.driver_node_only = False
        try:
            if has_cluster():
                self.start_ray()
                self.plan = _plan_on_cluster(planner)
            else:
                self.plan = planner([get_local_resources()])
        except BaseException:
            self.close()
            raise
        self.worker_count = self.plan.worker_count

    def start_ray(self) -> None:
        """Start or connect to Ray, unless this process is already connected."""
        self.enter_context(open_ray_session(self.dashboard))

    def verify_shared_paths(self, shared_directory: Path, *input_paths: Path) -> None:
        if not self.plan.single_node:
            verify_paths_on_nodes(shared_directory, input_paths)

    @cached_property
    def index(self) -> IndexService:
        """The index service, started on first use and closed with the executor."""
        from vpeg_dist.distributed.index import IndexService

        self.start_ray()
        service = IndexService(self.plan)
        self.callback(service.close)
        return service

    def open_bank(self, catalog: BankCatalog) -> ExampleBank:
        return self.index.open_bank(catalog)

    def map_items[T, R](
        self, function: Callable[[T], R], items: Sequence[T], max_in_flight: int | None = None
    ) -> Iterator[R]:
        """Yield `function(item)` in order, with at most `max_in_flight` unfinished Ray tasks."""
        import ray

        self.start_ray()
        max_in_flight = max_in_flight or 4 * self.plan.concurrent_tasks
        max_pending_count = 8 * self.plan.concurrent_tasks
        # A lambda is pickled by value, so a worker imports only the modules that `function` needs.
        task: Any = ray.remote(**self._build_task_options())(lambda function, item: function(item))
        function_reference = ray.put(function)
        pending: deque[Any] = deque()
        running: list[Any] = []
        for item in items:
            # Replace the first task to finish immediately: Ray soon kills a surplus idle worker.
            if len(running) == max_in_flight:
                _, running = ray.wait(running, fetch_local=False)
            pending.append(task.remote(function_reference, item))
            running.append(pending[-1])
            while pending[0] not in running or len(pending) > max_pending_count:
                yield fetch_result(pending.popleft())
        while pending:
            yield fetch_result(pending.popleft())

    def _build_task_options(self) -> dict[str, Any]:
        """Return the `ray.remote` options of a mapped task."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options: dict[str, Any] = {
            "num_cpus": 1,
            "num_gpus": int(self.plan.uses_gpu),
            "max_calls": 0,
            "max_retries": MAX_TASK_RETRIES,
        }
        if self.driver_node_only:
            node_id = ray.get_runtime_context().get_node_id()
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_id, soft=False)
            options["num_cpus"] = 0  # A head node may have no CPU resource.
        return options

    def map_retrieval_items[T, R](
        self, function: Callable[[T], R], items: Sequence[T]
    ) -> Iterator[R]:
        # Ray lends a blocked task's CPU to a new worker, which spends seconds importing torch.
        return self.map_items(function, items, self.plan.concurrent_tasks + 1)

    def run_job(self, job: TrainingJob, directory: Path, on_metrics: MetricsCallback) -> None:
        self.start_ray()
        from vpeg_dist.distributed.train import run_job_on_ray

        replan = partial(wait_for_capacity, self.plan, self.replacement_timeout_seconds)
        run_job_on_ray(job, directory, plan=replan(), on_metrics=on_metrics, replan=replan)


def wait_for_capacity(plan: ResourcePlan, replacement_timeout_seconds: float) -> ResourcePlan:
    """Return `plan` once all its workers fit on the cluster.

    After `replacement_timeout_seconds`, return a plan with the workers that do fit.

    Raises:
        VpegError: If no worker fits for a further `NO_CAPACITY_TIMEOUT_SECONDS`.
    """
    start_time = time.monotonic()
    shrink_after_seconds = max(replacement_timeout_seconds, RESOURCE_RELEASE_TIMEOUT_SECONDS)
    while True:
        feasible_plan = shrink_plan(plan, get_cluster_resources(available_only=True))
        elapsed_seconds = time.monotonic() - start_time
        if feasible_plan.worker_count == plan.worker_count:
            return feasible_plan
        if feasible_plan.worker_count and elapsed_seconds > shrink_after_seconds:
            logger.warning(
                "Continuing with %d of %d workers.", feasible_plan.worker_count, plan.worker_count
            )
            return feasible_plan
        require(
            elapsed_seconds < NO_CAPACITY_TIMEOUT_SECONDS + replacement_timeout_seconds,
            f"Timed out after {elapsed_seconds:.0f} s waiting for resources for "
            f"{plan.worker_count} worker(s): the cluster has capacity for none.",
        )
        time.sleep(POLL_INTERVAL_SECONDS)


def _plan_on_cluster(planner: Planner) -> ResourcePlan:
    """Apply `planner` to the available resources, after finished tasks have released theirs."""
    idle_cluster_plan = planner(get_cluster_resources(available_only=False))
    deadline = time.monotonic() + RESOURCE_RELEASE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(VpegError):
            plan = planner(get_cluster_resources(available_only=True))
            if plan.concurrent_runs == idle_cluster_plan.concurrent_runs:
                break
        time.sleep(POLL_INTERVAL_SECONDS)
    return planner(get_cluster_resources(available_only=True))
