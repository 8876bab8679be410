"""LSTM layers and the Gaussian output parameterization of the recurrent models."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

LstmState = tuple[Tensor, Tensor] | None  # Hidden state and cell state. None is all zeros.
LayerStates = list[tuple[Tensor, Tensor]]  # Each layer's hidden state and cell state.
_StepRecords = list[tuple[Tensor, Tensor]]  # Each step's inputs and output gradient.


def to_gaussian_parameters(values: Tensor) -> tuple[Tensor, Tensor]:
    """Convert `values` [..., 2 Z] to a mean and a positive standard deviation, each [..., Z]."""
    mean, raw_std = values.float().chunk(2, dim=-1)
    return mean, functional.softplus(raw_std) + 1e-3


def run_lstm(lstm: nn.LSTM, inputs: Tensor, state: LstmState = None) -> tuple[Tensor, LstmState]:
    """Run `lstm` on `inputs` from `state`, and return its outputs and final state.

    cuDNN is disabled, because its LSTM has no second derivative and autocasts to float16.
    """
    with torch.backends.cudnn.flags(enabled=False), torch.autocast("cuda", enabled=False):
        return lstm(inputs.float(), state)


class ProjectedLstm(nn.Module):
    """An LSTM between two linear layers, over sequences [B, T, input_size]."""

    stored_names: ClassVar[dict[str, str]] = {
        "input_projection": "read",
        "output_projection": "write",
        "lstm": "cells",
    }

    def __init__(self, *, input_size: int, width: int, depth: int, output_size: int) -> None:
        super().__init__()
        self.input_projection = nn.Linear(input_size, width)
        self.output_projection = nn.Linear(width, output_size)
        self.lstm = nn.LSTM(input_size=width, hidden_size=width, num_layers=depth, batch_first=True)

    def forward(self, inputs: Tensor, state: LstmState = None) -> tuple[Tensor, LstmState]:
        hidden, state = run_lstm(self.lstm, self.input_projection(inputs), state)
        return self.output_projection(hidden).float(), state


class UnrolledLinear:
    """A product with `weight` that every step of one unrolled pass applies.

    Autograd would allocate and accumulate a full weight gradient at each step, which on a CPU
    costs several times as much as the step. Here each step only records its inputs and output
    gradient, and one matrix product at the end computes the sum.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.dependency: Tensor | None = None
        if weight.device.type == "cpu" and weight.requires_grad and torch.is_grad_enabled():
            dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else weight.dtype
            self.step_records: _StepRecords = []
            self.dependency = _DeferredWeightGradient.apply(weight, self.step_records)
            self.weight = weight.detach().to(dtype)
            self.transposed_weight = self.weight.T.contiguous()

    def __call__(self, inputs: Tensor) -> Tensor:
        """Multiply `inputs` [n, in] by the weight: [n, out]."""
        if self.dependency is None:
            return functional.linear(inputs, self.weight)
        return _LinearStep.apply(
            inputs.to(self.weight.dtype),
            self.dependency,
            self.weight,
            self.transposed_weight,
            self.step_records,
        )


class _DeferredWeightGradient(torch.autograd.Function):
    """Compute the weight gradient of all steps at once.

    Every step depends on this function's empty output, so its backward pass runs after theirs.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, step_records: _StepRecords) -> Tensor:
        ctx.step_records = step_records
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        inputs, output_gradients = map(torch.cat, zip(*ctx.step_records, strict=True))
        ctx.step_records.clear()
        return (output_gradients.T @ inputs).float(), None


class _LinearStep(torch.autograd.Function):
    """One step's matrix product.

    The backward pass uses a contiguous transposed weight, which oneDNN multiplies much faster.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        dependency: Tensor,
        weight: Tensor,
        transposed_weight: Tensor,
        step_records: _StepRecords,
    ) -> Tensor:
        ctx.inputs = inputs.detach()
        ctx.transposed_weight = transposed_weight
        ctx.step_records = step_records
        return functional.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.step_records.append((ctx.inputs, output_gradient))
        input_gradient = functional.linear(output_gradient, ctx.transposed_weight)
        return input_gradient, output_gradient.new_empty(0).float(), None, None, None


class UnrolledLstm:
    """The cells of an `LstmStack`, whose gate projections are `layers`, for one unrolled pass."""

    def __init__(self, layers: list[Any]) -> None:
        self.projections = [(UnrolledLinear(layer.weight), layer.bias) for layer in layers]

    def run_step(self, inputs: Tensor, states: LayerStates) -> LayerStates:
        """Advance every layer from `states` by `inputs` [n, W], and return the new states."""
        next_states = []
        for (projection, bias), (hidden, cell) in zip(self.projections, states, strict=True):
            preactivations = projection(torch.cat([inputs, hidden], dim=1)) + bias
            gate_logits, candidate = preactivations.tensor_split([3 * cell.shape[1]], dim=1)
            input_gate, forget_gate, output_gate = gate_logits.sigmoid().chunk(3, dim=1)
            cell = torch.addcmul(forget_gate * cell, input_gate, candidate.tanh())
            inputs = output_gate * cell.tanh()
            next_states.append((inputs, cell))
        return next_states


class LstmStack(nn.Module):
    """Layers of LSTM cells, for a pass in which each input depends on the previous output."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * width, 4 * width) for _ in range(depth))

    def begin_pass(self) -> UnrolledLstm:
        """Return the cells for one forward pass. Each pass needs a separate call."""
        return UnrolledLstm(list(self.layers))
