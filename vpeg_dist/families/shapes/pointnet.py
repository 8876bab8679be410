"""Generative PointNet (Xie et al., 2021): an energy over unordered point clouds [B, N, 3]."""

from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.config.energy import PointNetSettings
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.sampling import run_langevin

# Of the Gaussian reference density, which is also the initial distribution of the chains.
REFERENCE_STD = 0.3
INVERSION_STEP_COUNT = 24
INVERSION_STEP_SIZE = 0.15
INVERSION_STEP_DECAY = 0.88
MAX_WHOLE_CHAIN_POINT_COUNT = 4096  # Of a cloud whose inversion stores the whole chain's graph.


class PointwiseLayer(nn.Module):
    """A linear map of [B, C, N], optional normalization across the N points, and SiLU.

    `scale` and `shift` are per channel. Per-point values would break permutation invariance.
    """

    adam_attributes: ClassVar[tuple[str, ...]] = ("shift", "scale")

    def __init__(self, input_width: int, output_width: int, is_normalized: bool) -> None:
        super().__init__()
        weight_std = (2 / input_width) ** 0.5
        self.weight = nn.Parameter(torch.randn(output_width, input_width) * weight_std)
        self.shift = nn.Parameter(0.5 * torch.randn(output_width, 1))
        self.scale = nn.Parameter(torch.ones(output_width, 1)) if is_normalized else None

    def forward(self, features: Tensor) -> Tensor:
        projected = torch.bmm(self.weight.expand(len(features), -1, -1), features)
        shift = self.shift.to(projected.dtype)
        if self.scale is None:
            return functional.silu(projected + shift)
        normalized = functional.layer_norm(projected, projected.shape[-1:])
        return functional.silu(torch.addcmul(shift, normalized, self.scale.to(projected.dtype)))


class PointNetEnergy(nn.Module):
    """Pointwise layers, mean pooling, and an MLP head."""

    def __init__(self, settings: PointNetSettings) -> None:
        super().__init__()
        self.settings = settings
        # Normalizing the first layer would make the energy invariant to position and size.
        self.layers = nn.ModuleList(
            PointwiseLayer(input_width, output_width, is_normalized=index > 0)
            for index, (input_width, output_width) in enumerate(pairwise([3, *settings.widths]))
        )
        head_widths = [settings.widths[-1], *settings.head]
        self.head = nn.Sequential()
        for input_width, output_width in pairwise(head_widths):
            self.head.extend([nn.Linear(input_width, output_width), nn.SiLU()])
        self.head.append(nn.Linear(head_widths[-1], 1))

    def compute_features(self, clouds: Tensor) -> list[Tensor]:
        """Return each pointwise layer's output [B, C, N] for `clouds`."""
        hidden = clouds.mT / REFERENCE_STD
        features = []
        for layer in self.layers:
            hidden = layer(hidden)
            features.append(hidden)
        return features

    def forward(self, clouds: Tensor) -> Tensor:
        """Return the negative energy of `clouds`, divided by N and by `settings.gain`: [B]."""
        pooled = self.compute_features(clouds)[-1].mean(2, dtype=torch.float32)
        with torch.autocast(clouds.device.type, enabled=False):
            return self.head(pooled)[:, 0]

    def _compute_log_density(self, clouds: Tensor) -> Tensor:
        """Return the unnormalized log density [B], including the Gaussian reference."""
        reference_energy = clouds.square().sum((1, 2)) / (2 * REFERENCE_STD**2)
        return self.settings.gain * clouds.shape[1] * self(clouds) - reference_energy

    def run_chain(
        self,
        codes: Tensor,
        noise: NoiseStream | None = None,
        *,
        differentiable: bool = False,
        step_count: int | None = None,
    ) -> Tensor:
        """Run the short-run Langevin chain: a generator whose initial states are its `codes`."""
        return run_langevin(
            self._compute_log_density,
            codes,
            step_count=step_count or self.settings.chain,
            step_size=self.settings.step_size,
            noise=noise,
            bound=1,
            differentiable=differentiable,
        )

    def generate_clouds(self, point_count: int, noise: NoiseStream) -> Tensor:
        """Draw a cloud [B, point_count, 3] for each row of `noise`."""
        return self.run_chain(REFERENCE_STD * noise.draw_normal(point_count, 3), noise)

    def encode_clouds(self, clouds: Tensor) -> Tensor:
        """Find codes from which the noiseless chain reaches `clouds`, by sign gradient descent."""
        codes = clouds
        for step in range(INVERSION_STEP_COUNT):
            gradient = self._compute_inversion_gradient(codes, clouds)
            step_size = INVERSION_STEP_SIZE * INVERSION_STEP_DECAY**step
            codes = codes.detach() - step_size * gradient.sign()
        return codes

    def _compute_inversion_gradient(self, codes: Tensor, clouds: Tensor) -> Tensor:
        """Return the gradient at `codes` of the noiseless chain's squared error from `clouds`.

        For large clouds each step is recomputed in reverse order, so only one graph is stored.
        """
        is_large = clouds.shape[1] > MAX_WHOLE_CHAIN_POINT_COUNT
        step_count = 1 if is_large else self.settings.chain
        states = [codes]
        for _ in range(self.settings.chain - step_count):
            states.append(self.run_chain(states[-1], step_count=1))
        gradient = None
        for state in reversed(states):
            with torch.enable_grad():
                start = state.detach().requires_grad_()
                end = self.run_chain(start, differentiable=True, step_count=step_count)
                output = (end - clouds).square().sum() if gradient is None else end
                [gradient] = torch.autograd.grad(output, start, gradient)
        assert gradient is not None
        return gradient
