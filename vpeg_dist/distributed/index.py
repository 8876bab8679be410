"""The index service: one actor that routes requests to the FAISS shard actors.

It serves any number of banks. Each request carries its bank's key and an object reference to the
catalog, so an actor that has not loaded that bank, or has been restarted, loads it first.
"""

import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import faiss
import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vpeg_dist.distributed.plan import ResourcePlan
from vpeg_dist.distributed.session import fetch_result
from vpeg_dist.retrieval.bank import ShardedBank
from vpeg_dist.retrieval.catalog import BankCatalog, Queries, RetrievalResult
from vpeg_dist.retrieval.ranking import Hits
from vpeg_dist.retrieval.shard import FAISS_FAILURE_MESSAGE, SearchRequest, Shard
from vpeg_dist.utils.errors import VpegError

MAX_TASK_RETRIES = 8
ACTOR_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "max_restarts": -1,
    "max_task_retries": MAX_TASK_RETRIES,
}
BANKS_PER_RUN = 3  # Training, validation and test.


class BankReference(NamedTuple):
    """Identifies a bank. Ray does not resolve an object reference that is nested in a tuple."""

    key: str
    catalog_reference: Any


class _BankCache[T]:
    """A thread-safe LRU cache of `capacity` banks or shards, which calls `load_item` on a miss."""

    def __init__(self, capacity: int, load_item: Callable[[BankReference], T]) -> None:
        self._capacity = capacity
        self._load_item = load_item
        self._items: OrderedDict[str, T] = OrderedDict()
        self._lock = threading.Lock()

    def get_item(self, reference: BankReference) -> T:
        with self._lock:
            if reference.key not in self._items:
                if len(self._items) == self._capacity:
                    self._items.popitem(last=False)
                self._items[reference.key] = self._load_item(reference)
            self._items.move_to_end(reference.key)
            return self._items[reference.key]


class ShardActor:
    """Serve the methods of `Shard` for shard `shard_index` of up to `capacity` banks."""

    def __init__(
        self, *, capacity: int, shard_index: int, shard_count: int, gpu_index: int | None
    ) -> None:
        self._shard_index = shard_index
        self._shard_count = shard_count
        self._gpu_index = gpu_index if gpu_index is not None and faiss.get_num_gpus() else None
        self._shards = _BankCache(capacity, self._load_shard)

    def _load_shard(self, reference: BankReference) -> Shard:
        return Shard(
            ray.get(reference.catalog_reference),
            shard_index=self._shard_index,
            shard_count=self._shard_count,
            gpu_index=self._gpu_index,
        )

    def search_entries(self, reference: BankReference, request: SearchRequest) -> Hits:
        return self._shards.get_item(reference).search_entries(request)

    def fetch_windows(self, reference: BankReference, entries: np.ndarray) -> np.ndarray | None:
        return self._shards.get_item(reference).fetch_windows(entries)

    def list_entries(self, reference: BankReference, group: int) -> np.ndarray:
        return self._shards.get_item(reference).list_entries(group)

    def measure_recall(self, reference: BankReference) -> float:
        return self._shards.get_item(reference).measure_recall()


class _RemoteShardSet:
    """A `ShardSet` that calls the shard `actors` in parallel, for the bank of `reference`."""

    def __init__(self, actors: list[Any], reference: BankReference, uses_gpu: bool) -> None:
        self._actors = actors
        self._reference = reference
        self._uses_gpu = uses_gpu

    def __len__(self) -> int:
        return len(self._actors)

    def search_entries(self, request: SearchRequest) -> list[Hits]:
        return self._fetch_results(
            [actor.search_entries.remote(self._reference, request) for actor in self._actors]
        )

    def fetch_windows(self, entries_by_shard: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        assignments = zip(self._actors, entries_by_shard, strict=True)
        return self._fetch_results(
            [actor.fetch_windows.remote(self._reference, entries) for actor, entries in assignments]
        )

    def list_entries(self, group: int) -> list[np.ndarray]:
        return self._fetch_results(
            [actor.list_entries.remote(self._reference, group) for actor in self._actors]
        )

    def measure_recall(self) -> list[float]:
        return self._fetch_results(
            [actor.measure_recall.remote(self._reference) for actor in self._actors]
        )

    def _fetch_results(self, futures: list[Any]) -> list[Any]:
        try:
            return list(fetch_result(futures))
        except ray.exceptions.RayActorError as error:
            cause = FAISS_FAILURE_MESSAGE if self._uses_gpu else str(error)
            raise VpegError(
                f"Index shard actor failed (max_task_retries={MAX_TASK_RETRIES}): {cause}"
            ) from None


class IndexActor:
    """Serve the methods of `ExampleBank` for up to `capacity` banks, using the shard actors."""

    def __init__(self, capacity: int, shard_actor_names: list[str], uses_gpu: bool) -> None:
        # Ray cannot guarantee to restart an actor whose constructor received actor handles.
        self._shard_actors = [ray.get_actor(name) for name in shard_actor_names]
        self._uses_gpu = uses_gpu
        self._banks = _BankCache(capacity, self._load_bank)

    def _load_bank(self, reference: BankReference) -> ShardedBank:
        shards = _RemoteShardSet(self._shard_actors, reference, self._uses_gpu)
        return ShardedBank(ray.get(reference.catalog_reference), shards)

    def search_examples(
        self, reference: BankReference, queries: Queries, k: int, *, training: bool
    ) -> RetrievalResult:
        return self._banks.get_item(reference).search_examples(queries, k, training)

    def draw_random_examples(
        self, reference: BankReference, queries: Queries, k: int, *, seed: int
    ) -> RetrievalResult:
        return self._banks.get_item(reference).draw_random_examples(queries, k, seed)

    def measure_recall(self, reference: BankReference) -> float:
        return self._banks.get_item(reference).measure_recall()


class RemoteBank:
    """An `ExampleBank` that forwards each call to `index_actor`. It can be sent to any worker."""

    def __init__(self, index_actor: Any, catalog: BankCatalog) -> None:
        self.catalog = catalog
        self._actor = index_actor
        self._reference = BankReference(catalog.key, ray.put(catalog))

    def search_examples(self, queries: Queries, k: int, training: bool = False) -> RetrievalResult:
        return fetch_result(
            self._actor.search_examples.remote(self._reference, queries, k, training=training)
        )

    def draw_random_examples(self, queries: Queries, k: int, seed: int) -> RetrievalResult:
        return fetch_result(
            self._actor.draw_random_examples.remote(self._reference, queries, k, seed=seed)
        )

    def measure_recall(self) -> float:
        return float(fetch_result(self._actor.measure_recall.remote(self._reference)))


class IndexService:
    """Start one shard actor for each of `plan.shards`, and the index actor that calls them."""

    def __init__(self, plan: ResourcePlan) -> None:
        capacity = BANKS_PER_RUN * plan.concurrent_runs
        actor_names = [f"vpeg-shard-{uuid.uuid4().hex}" for _ in plan.shards]
        self.shard_actors: list[Any] = []
        for shard_index, (node_id, gpu_index) in enumerate(plan.shards):
            options = ACTOR_OPTIONS | {"name": actor_names[shard_index]}
            if node_id:
                options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node_id, soft=True)
            if gpu_index is not None:
                environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
                options["runtime_env"] = {"env_vars": environment}
            shard_class: Any = ray.remote(ShardActor).options(**options)
            shard_actor = shard_class.remote(
                capacity=capacity,
                shard_index=shard_index,
                shard_count=len(plan.shards),
                gpu_index=gpu_index,
            )
            self.shard_actors.append(shard_actor)
        index_class = ray.remote(IndexActor).options(**ACTOR_OPTIONS, max_concurrency=16)
        uses_gpu = plan.shards[0].gpu_index is not None
        self.index_actor: Any = index_class.remote(capacity, actor_names, uses_gpu)

    def open_bank(self, catalog: BankCatalog) -> RemoteBank:
        """Return a handle to the bank of `catalog`, which the actors load on first use."""
        return RemoteBank(self.index_actor, catalog)

    def close(self) -> None:
        """Kill the index actor and the shard actors."""
        for actor in (self.index_actor, *self.shard_actors):
            ray.kill(actor)
