"""The training step for every task. It does not depend on Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.stored_names import export_stored_state, load_stored_state
from vpeg_dist.nn.torch_internals import has_cpu_bfloat16
from vpeg_dist.training.cuda_graphs import CudaGraphRunner
from vpeg_dist.training.task import Batch, StepContext, Task
from vpeg_dist.utils.errors import VpegError

WARMUP_FRACTION = 0.05
MIN_COMPILE_STEP_COUNT = 20_000  # The approximate break-even point of torch.compile on an H100.

# Prefixes of the stored checkpoint keys.
TASK_PREFIX = "task/"
OPTIMIZER_PREFIX = "optimiser/"


@dataclass
class Schedule:
    """The length, global batch size (over all workers), seed and precision of a training job."""

    step_count: int
    batch_size: int
    seed: int
    precision: str = "auto"

    def to_stored(self) -> dict[str, int | str]:
        """Return the fields under the keys that stage hashes use."""
        return {
            "steps": self.step_count,
            "batch": self.batch_size,
            "seed": self.seed,
            "precision": self.precision,
        }


class NonFiniteLossError(VpegError):
    """A loss or a parameter is NaN or infinite."""


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 in hardware. Emulation is slow."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_cpu_bfloat16()


class Trainer:
    """Train `task` on `slots`, the row indices of each global batch that this worker holds."""

    def __init__(self, task: Task, schedule: Schedule, slots: range, device: torch.device) -> None:
        self.task = task.to(device)
        self.schedule = schedule
        self.device = device
        self.step = 0
        self.optimizers = task.build_optimizers()
        self.uses_bfloat16 = schedule.precision == "bf16" or (
            schedule.precision == "auto" and has_bfloat16(device)
        )
        self._peak_learning_rates = [group["lr"] for group in self._parameter_groups]
        self._parameters: list[Any] = list(task.parameters())
        self._clipping_groups = [
            parameters for network in task.children() if (parameters := [*network.parameters()])
        ]
        self._slots = torch.tensor(slots, device=device)
        self._step_tensor = torch.tensor(0, device=device)  # `step`, readable by a CUDA graph.
        self._loss_sums = torch.zeros(len(task.loss_weights), device=device)
        self._summed_step_count = 0
        self._worker_count = distributed.get_world_size() if distributed.is_initialized() else 1

        if device.type == "cuda" and schedule.step_count >= MIN_COMPILE_STEP_COUNT:
            for network in task.get_compile_targets():
                network.compile()
        self._model: nn.Module = task
        self._run_gradient_phase: Callable[..., None] = self._compute_gradients
        self._run_optimizer_phase: Callable[..., None] = self._step_optimizers
        self._flat_gradients: Tensor | None = None
        if device.type == "cuda" and task.supports_cuda_graphs:
            self._enable_cuda_graphs()
        elif self._worker_count > 1:
            # A loss weight of zero can leave part of a network unused.
            self._model = nn.parallel.DistributedDataParallel(task, find_unused_parameters=True)

    def _enable_cuda_graphs(self) -> None:
        """Run the gradient phase and the optimizer phase as two CUDA graphs."""
        gradient_runner = CudaGraphRunner(self._compute_gradients, self.device)
        self._run_gradient_phase = gradient_runner
        self._run_optimizer_phase = CudaGraphRunner(
            self._step_optimizers, self.device, dependency=gradient_runner
        )
        # DDP's hooks do not run during replay, so gradients are reduced between the two graphs.
        if self._worker_count > 1:
            element_count = sum(map(torch.numel, self._parameters))
            self._flat_gradients = torch.empty(element_count, device=self.device)

    @property
    def _parameter_groups(self) -> list[dict[str, Any]]:
        """The groups of all optimizers. Not cached: `load_state_dict` replaces them."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def train_step(self, batch: Batch) -> None:
        """Train on `batch`, which must be on the device, without synchronizing the device."""
        self._step_tensor.fill_(self.step)
        self._run_gradient_phase(**batch)
        if self._flat_gradients is not None:
            distributed.all_reduce(self._flat_gradients)
        self._run_optimizer_phase()
        self._summed_step_count += 1
        self.step += 1

    def _compute_gradients(self, **batch: Tensor) -> None:
        """Run the forward and backward passes on `batch`, and accumulate its losses."""
        step = self._step_tensor
        batch_size = self.schedule.batch_size
        loss_weights = self.task.loss_weights
        noise = NoiseStream(self.schedule.seed, step * batch_size + self._slots)
        for parameter in self._parameters:
            parameter.grad = None
        with self._create_autocast():
            losses = self._model(batch, StepContext(step, step / self.schedule.step_count, noise))
        # Dividing by the global batch size weights all rows equally under an uneven split.
        partial_means = [losses[name].float().sum() / batch_size for name in loss_weights]
        weighted_losses = [
            weight * mean for weight, mean in zip(loss_weights.values(), partial_means, strict=True)
        ]
        (torch.stack(weighted_losses).sum() * self._worker_count).backward()
        self._loss_sums += torch.stack(partial_means).detach()
        # Weight decay must apply to unused parameters too, on any number of workers.
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self._flat_gradients is not None:
            gradients = [parameter.grad.flatten() for parameter in self._parameters]
            torch.cat(gradients, out=self._flat_gradients)

    def _step_optimizers(self) -> None:
        """Set the learning rates (linear warm-up, then linear decay), clip gradients and update."""
        if self._flat_gradients is not None:
            sizes = [parameter.numel() for parameter in self._parameters]
            mean_gradients = (self._flat_gradients / self._worker_count).split(sizes)
            for parameter, gradient in zip(self._parameters, mean_gradients, strict=True):
                parameter.grad.copy_(gradient.view(parameter.shape))
        step = self._step_tensor
        step_count = self.schedule.step_count
        warmup_factor = (step + 1) / (WARMUP_FRACTION * step_count + 1)
        decay_factor = (step_count - step) / step_count / (1 - WARMUP_FRACTION)
        factor = warmup_factor.minimum(decay_factor)
        for group, peak_rate in zip(self._parameter_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak_rate * factor
            group["capturable"] = step.is_cuda
        for parameters in self._clipping_groups:
            nn.utils.clip_grad_norm_(parameters, self.task.max_gradient_norm, foreach=True)
        with self._create_autocast():
            for optimizer in self.optimizers:
                optimizer.step()

    def _create_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16)

    def collect_losses(self) -> dict[str, float]:
        """Return each loss's mean since the previous call. Every worker must call this."""
        means = self._sum_over_workers(self._loss_sums) / self._summed_step_count
        self._loss_sums.zero_()
        self._summed_step_count = 0
        self._require_finite([means])
        return dict(zip(self.task.loss_weights, means.tolist(), strict=True))

    def check_finite(self) -> None:
        """Raise `NonFiniteLossError` if a parameter or an uncollected loss is not finite."""
        self._require_finite([self._loss_sums, *self._parameters])

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise NonFiniteLossError(
                f"The loss is not finite at or before step {self.step}. Lower the learning rate."
            )

    def _sum_over_workers(self, tensor: Tensor) -> Tensor:
        """Return a new tensor with the sum of `tensor` over all workers."""
        total = tensor.to(self.device, copy=True)
        if self._worker_count > 1:
            distributed.all_reduce(total)
        return total

    def export_state(self) -> dict[str, Tensor]:
        """Return the weights, the optimizer state and the step, under stored keys.

        Data order and noise are functions of the step, so no random state is included.
        """
        state = {TASK_PREFIX + key: value for key, value in export_stored_state(self.task).items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
                prefix = f"{OPTIMIZER_PREFIX}{optimizer_index}/{parameter_index}/"
                state |= {prefix + name: value for name, value in parameter_state.items()}
        return state | {"step": torch.tensor(self.step)}

    def restore_state(self, state: dict[str, Tensor]) -> None:
        """Load a `state` that `export_state` returned."""
        self.step = int(state["step"])
        load_stored_state(self.task, select_prefixed(state, TASK_PREFIX))
        for optimizer_index, optimizer in enumerate(self.optimizers):
            prefix = f"{OPTIMIZER_PREFIX}{optimizer_index}/"
            parameter_states: dict[int, dict[str, Any]] = {}
            for key, value in select_prefixed(state, prefix).items():
                parameter_index, name = key.split("/")
                parameter_states.setdefault(int(parameter_index), {})[name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": parameter_states})


def select_prefixed(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries of `state` whose keys start with `prefix`, with the prefix removed."""
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }
