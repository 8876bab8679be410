"""Langevin sampling and the training losses of the energy-based models."""

from collections.abc import Callable

import torch
from torch import Tensor

from vpeg_dist.nn.noise import NoiseStream


def run_langevin(
    log_density: Callable[[Tensor], Tensor],
    start: Tensor,
    *,
    step_count: int,
    step_size: float | Tensor,
    noise: NoiseStream | None = None,
    bound: float | None = None,
    max_drift: float | None = None,
    differentiable: bool = False,
) -> Tensor:
    """Iterate x + step_size^2 / 2 grad f(x) + step_size eps, and return the final x.

    Args:
        log_density: The unnormalized log-density f. It must treat rows independently.
        start: The initial x, [B, ...].
        step_count: The number of iterations.
        step_size: A scalar, or a tensor that broadcasts against `start`.
        noise: The source of eps. If None, the iteration is gradient ascent.
        bound: The maximum absolute value of each coordinate.
        max_drift: The maximum absolute drift of each coordinate in one step.
        differentiable: Whether gradients propagate to `start`, including through the Hessian of f.
    """
    points = start
    for _ in range(step_count):
        with torch.enable_grad():
            keeps_graph = differentiable and points.requires_grad
            points = points if keeps_graph else points.detach().requires_grad_()
            total_log_density = log_density(points).sum()
            [gradient] = torch.autograd.grad(total_log_density, points, create_graph=keeps_graph)
        drift = step_size**2 / 2 * gradient
        if max_drift is not None:
            drift = drift.clamp(-max_drift, max_drift)
        points = (points if keeps_graph else points.detach()) + drift
        if noise is not None:
            points = points + step_size * noise.draw_normal(*points.shape[1:])
        if bound is not None:
            points = points.clamp(-bound, bound)
    return points


def compute_likelihood_loss(observed: Tensor, synthesized: Tensor) -> Tensor:
    """Return a loss [B] whose gradient is that of the negative log-likelihood.

    Its value stays near zero and does not measure the fit.

    Args:
        observed: The log-density f of the data, [B].
        synthesized: f of detached samples, [B, N].
    """
    return synthesized.mean(1) - observed


def compute_initializer_loss(initial: Tensor, refined: Tensor) -> Tensor:
    """Return the cooperative-training loss [B], the mean squared error of `initial`.

    `initial` is the initializer's output, and the target `refined` is the sampler's result.
    """
    return (initial - refined.detach()).square().flatten(1).mean(1)
