"""Random numbers keyed by a sample's index in the global order.

A row's numbers depend on the seed, its sample index and the number of earlier draws. They do not
depend on the other rows of the batch, so results are independent of batching and worker count.
"""

import copy
import math

import torch
from torch import Tensor

# SplitMix64's constants, as signed integers.
_INCREMENT = -7046029254386353131
_FIRST_MULTIPLIER = -4658895280553007687
_SECOND_MULTIPLIER = -7723592293110705685


def _mix_bits(state: Tensor) -> Tensor:
    """Apply SplitMix64's output function to the int64 tensor `state`."""
    for shift, multiplier in ((30, _FIRST_MULTIPLIER), (27, _SECOND_MULTIPLIER), (31, 1)):
        state = (state ^ ((state >> shift) & ((1 << (64 - shift)) - 1))) * multiplier
    return state


class NoiseStream:
    """One stream of random numbers for each of `sample_indices` [B], derived from `seed`."""

    def __init__(self, seed: int, sample_indices: Tensor) -> None:
        seed_hash = _mix_bits(torch.full_like(sample_indices, seed % 2**63))
        self.states = _mix_bits(seed_hash + sample_indices * _INCREMENT)

    def split_streams(self, stream_count: int) -> "NoiseStream":
        """Derive `stream_count` independent streams from each row, as consecutive rows."""
        return NoiseStream(0, self._draw_bits(stream_count).flatten())

    def select_rows(self, rows: slice) -> "NoiseStream":
        """Return a copy of the streams at `rows`. Drawing from it does not advance this object."""
        selected = copy.copy(self)
        selected.states = self.states[rows]
        return selected

    def _draw_bits(self, value_count: int) -> Tensor:
        """Advance every stream and return random int64 values [B, value_count]."""
        # The mask changes no value, but stops torch.compile from multiplying in 32 bits.
        counters = torch.arange(1, value_count + 2, device=self.states.device) & (2**62 - 1)
        bits = _mix_bits(self.states[:, None] + counters * _INCREMENT)
        self.states = bits[:, 0]
        return bits[:, 1:]

    def draw_uniform(self, *shape: int) -> Tensor:
        """Draw [B, *shape] from the uniform distribution on the open interval (0, 1)."""
        mantissa = self._draw_bits(math.prod(shape)) & (2**23 - 1)
        return ((mantissa + 0.5) / 2**23).view(len(self.states), *shape)

    def draw_normal(self, *shape: int) -> Tensor:
        """Draw [B, *shape] from the standard normal distribution."""
        return torch.erfinv(2 * self.draw_uniform(*shape) - 1) * math.sqrt(2)
