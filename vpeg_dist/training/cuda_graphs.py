"""GPU throughput: asynchronous batch transfers and CUDA graph replay."""

import logging
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from vpeg_dist.training.task import Batch

# Eager calls before capture, in which libraries select kernels and optimizers allocate state.
WARMUP_CALL_COUNT = 3

logger = logging.getLogger(__name__)


def prefetch_to_device(device: torch.device, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Copy pinned `batches` to a CUDA `device` on a separate stream, overlapping queued steps."""
    if device.type != "cuda":
        yield from batches
        return
    copy_stream = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copy_stream):
            device_batch = {
                name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()
            }
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(copy_stream)
        for tensor in device_batch.values():
            tensor.record_stream(compute_stream)
        yield device_batch


class CudaGraphRunner:
    """Capture `function` as a CUDA graph and replay it, to avoid Python's kernel launch overhead.

    After capture, the Python code of `function` is not executed. Any value that varies must be an
    argument of constant shape, or a tensor that is updated in place.

    Args:
        function: Takes tensors as keyword arguments and returns nothing.
        device: The CUDA device to run on.
        dependency: A runner whose outputs `function` reads. `function` is captured only if that
            runner has been captured.
    """

    def __init__(
        self,
        function: Callable[..., None],
        device: torch.device,
        dependency: "CudaGraphRunner | None" = None,
    ) -> None:
        self.function = function
        self.stream = torch.cuda.Stream(device)
        self.dependency = dependency
        self.graph: torch.cuda.CUDAGraph | None = None
        self.call_count = 0
        self.static_inputs = Batch()
        # MAGMA does not support CUDA graph capture.
        torch.backends.cuda.preferred_linalg_library("cusolver")

    def __call__(self, **inputs: Tensor) -> None:
        self.call_count += 1
        # Warm-up calls read these buffers too: a change of strides would trigger recompilation
        # during capture.
        if not self.static_inputs:
            self.static_inputs = {name: torch.empty_like(tensor) for name, tensor in inputs.items()}
        for name, tensor in inputs.items():
            self.static_inputs[name].copy_(tensor)
        is_warm = self.call_count == WARMUP_CALL_COUNT + 1
        if is_warm and (self.dependency is None or self.dependency.graph):
            self._capture_graph()
        if self.graph:
            self.graph.replay()
            return
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.function(**self.static_inputs)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture_graph(self) -> None:
        """Set `graph`, or warn on failure. Capture runs no kernel, so failure changes no state."""
        graph = torch.cuda.CUDAGraph()
        # The batch loader's thread keeps pinning memory during capture.
        capture = torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self.stream), capture:
                self.function(**self.static_inputs)
            self.graph = graph
        except RuntimeError as error:
            logger.warning("CUDA graph capture failed; steps will be slower: %s", error)
