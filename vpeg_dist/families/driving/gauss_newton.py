"""Finite-difference linearization, and recovery of controls [B, A, T, 2] from positions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vpeg_dist.families.driving.dynamics import simulate_trajectory
from vpeg_dist.families.driving.traffic import STAGE_COUNT

FINITE_DIFFERENCE_STEP = 0.02
ITERATION_COUNT = 2
# The position errors, in metres, that cost as much as one unit of control.
LONGITUDINAL_TOLERANCE = 0.03
LATERAL_TOLERANCE = 0.1


@torch.no_grad()
def linearize_residuals(
    compute_residuals: Callable[[Tensor], Tensor], controls: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the residuals [B, R] at `controls`, and their transposed Jacobian [B, 2 A T, R].

    `compute_residuals` is called once, with every forward difference on a new leading axis.
    """
    control_size = controls[0].numel()
    offsets = FINITE_DIFFERENCE_STEP * torch.eye(
        control_size + 1, control_size, device=controls.device
    )
    perturbed_controls = controls + offsets.view(control_size + 1, 1, *controls.shape[1:])
    residuals = compute_residuals(perturbed_controls).flatten(2)
    jacobian = (residuals[:-1] - residuals[-1]) / FINITE_DIFFERENCE_STEP
    return residuals[-1], jacobian.transpose(0, 1)


def _compute_tracking_residuals(state: Tensor, path: Tensor, controls: Tensor) -> Tensor:
    """Return the scaled errors from `path`, followed by `controls` as a regularizer."""
    x_error, y_error = (simulate_trajectory(state, controls)[..., :2] - path).unbind(-1)
    return torch.cat(
        [x_error / LONGITUDINAL_TOLERANCE, y_error / LATERAL_TOLERANCE, controls.flatten(-2)],
        dim=-1,
    )


def recover_controls(state: Tensor, path: Tensor) -> Tensor:
    """Fit small controls that follow `path` [B, A, 40, 2] from `state`, by Gauss-Newton steps."""
    controls = state.new_zeros(*state.shape[:2], STAGE_COUNT, 2)
    compute_residuals = partial(_compute_tracking_residuals, state, path)
    for _ in range(ITERATION_COUNT):
        residuals, jacobian = linearize_residuals(compute_residuals, controls)
        residuals = residuals.double()
        jacobian = jacobian.double()
        solution = torch.linalg.solve_ex(jacobian @ jacobian.mT, jacobian @ residuals[..., None])
        controls = controls - solution.result.view_as(controls).float()
    return controls
