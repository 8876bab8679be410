"""The iterative linear-quadratic regulator (Li and Todorov, 2004), for a batch of problems.

Shapes: B problems of T stages, with states of size n and controls of size m.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# A function of states [B, T, n] and controls [B, T, m] that treats each stage independently.
StageFunction = Callable[[Tensor, Tensor], Tensor]
LINE_SEARCH_STEP_SIZES = (1.0, 0.4, 0.1)


class _Trajectory(NamedTuple):
    """A candidate solution."""

    states: Tensor  # [B, T, n]: the state before each stage.
    controls: Tensor  # [B, T, m]
    total_cost: Tensor  # [B, 1, 1]


def _compute_jacobian(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Return the Jacobian of `outputs` [B, T, p] with respect to `inputs` [B, T, q]: [B, T, p, q].

    Problems and stages are independent, so one backward pass per output coordinate suffices.
    """
    rows = [
        torch.autograd.grad(output.sum(), inputs, retain_graph=True)[0]
        for output in outputs.unbind(-1)
    ]
    return torch.stack(rows, dim=-2)


def _select_lower_cost(candidate: _Trajectory, best: _Trajectory) -> _Trajectory:
    """Return `candidate` for the problems where it costs less than `best`, otherwise `best`."""
    is_lower = candidate.total_cost < best.total_cost
    return _Trajectory(
        states=candidate.states.where(is_lower, best.states),
        controls=candidate.controls.where(is_lower, best.controls),
        total_cost=candidate.total_cost.where(is_lower, best.total_cost),
    )


@dataclass(kw_only=True)
class IlqrSolver:
    """Minimizes the sum of `stage_cost` over the stages of trajectories from `initial_state`."""

    transition: StageFunction  # From the state before a stage to the state after it.
    stage_cost: StageFunction  # Of the state after a stage and its control: [B, T].
    initial_state: Tensor  # [B, n]

    @torch.no_grad()
    def optimize_controls(self, controls: Tensor, iteration_count: int) -> Tensor:
        """Return `controls` [B, T, m] after `iteration_count` damped iLQR iterations."""
        best = self._simulate_policy(lambda stage, _: controls[:, stage, None], controls.shape[1])
        damping = self.initial_state.new_full([len(self.initial_state)], 1e-6)
        for _ in range(iteration_count):
            nominal = best
            gains = self._run_backward_pass(nominal, damping)
            for step_size in LINE_SEARCH_STEP_SIZES:
                best = _select_lower_cost(self._run_forward_pass(nominal, gains, step_size), best)
            has_improved = best.total_cost[:, 0, 0] < nominal.total_cost[:, 0, 0]
            damping = torch.where(has_improved, damping / 10, 10 * damping + 0.1)
        return best.controls

    def _simulate_policy(
        self, policy: Callable[[int, Tensor], Tensor], stage_count: int
    ) -> _Trajectory:
        """Simulate `policy`, which maps a stage index and a state [B, 1, n] to a control."""
        stage_states = [self.initial_state[:, None]]
        stage_controls = []
        for stage in range(stage_count):
            control = policy(stage, stage_states[-1])
            stage_controls.append(control)
            stage_states.append(self.transition(stage_states[-1], control))
        states = torch.cat(stage_states, dim=1)
        controls = torch.cat(stage_controls, dim=1)
        total_cost = self.stage_cost(states[:, 1:], controls).sum(1)[:, None, None]
        return _Trajectory(states[:, :-1], controls, total_cost)

    def _run_forward_pass(
        self, nominal: _Trajectory, gains: Tensor, step_size: float
    ) -> _Trajectory:
        """Simulate `gains` around `nominal`, with the feedforward term scaled by `step_size`."""

        def compute_control(stage: int, state: Tensor) -> Tensor:
            feedforward = gains[:, stage, None, :, -1]
            feedback = gains[:, stage, :, :-1]
            deviation = state - nominal.states[:, stage, None]
            control = nominal.controls[:, stage, None]
            return control + step_size * feedforward + deviation @ feedback.mT

        return self._simulate_policy(compute_control, gains.shape[1])

    def _compute_derivatives(self, nominal: _Trajectory) -> tuple[Tensor, Tensor, Tensor]:
        """Return the transition's Jacobian, and the cost's gradient and convexified Hessian."""
        with torch.enable_grad():
            inputs = torch.cat([nominal.states, nominal.controls], dim=-1).detach().requires_grad_()
            states, controls = inputs.tensor_split([nominal.states.shape[-1]], dim=-1)
            next_states = self.transition(states, controls)
            total_cost = self.stage_cost(next_states, controls).sum()
            [gradient] = torch.autograd.grad(total_cost, inputs, create_graph=True)
            jacobian = _compute_jacobian(next_states, inputs)
            hessian = _compute_jacobian(gradient, inputs)
        # The cost is concave near another vehicle, and an indefinite quadratic has no minimum.
        eigenvalues, eigenvectors = torch.linalg.eigh(hessian)
        hessian = eigenvectors * eigenvalues.clamp_min(0)[..., None, :] @ eigenvectors.mT
        return jacobian, gradient.detach()[..., None], hessian

    def _run_backward_pass(self, nominal: _Trajectory, damping: Tensor) -> Tensor:
        """Return the feedback gains, with the feedforward term as last column: [B, T, m, n + 1]."""
        _, stage_count, state_size = nominal.states.shape
        jacobians, cost_gradients, cost_hessians = self._compute_derivatives(nominal)
        value_gradient = torch.zeros_like(cost_gradients[:, 0, :state_size])
        value_hessian = torch.zeros_like(cost_hessians[:, 0, :state_size, :state_size])
        identity = torch.eye(nominal.controls.shape[-1], device=nominal.controls.device)
        gains = []
        for stage in reversed(range(stage_count)):
            jacobian = jacobians[:, stage]
            q_gradient = cost_gradients[:, stage] + jacobian.mT @ value_gradient
            q_hessian = cost_hessians[:, stage] + jacobian.mT @ value_hessian @ jacobian
            q_x = q_gradient[:, :state_size]
            q_u = q_gradient[:, state_size:]
            q_xx = q_hessian[:, :state_size, :state_size]
            q_ux = q_hessian[:, state_size:, :state_size]
            q_uu = q_hessian[:, state_size:, state_size:]
            inverse = torch.linalg.inv_ex(q_uu + damping[:, None, None] * identity).inverse
            feedforward = -inverse @ q_u
            feedback = -inverse @ q_ux
            value_gradient = q_x + feedback.mT @ (q_uu @ feedforward + q_u) + q_ux.mT @ feedforward
            value_hessian = q_xx + feedback.mT @ (q_uu @ feedback + q_ux) + q_ux.mT @ feedback
            # Without symmetrization, rounding errors grow from stage to stage.
            value_hessian = (value_hessian + value_hessian.mT) / 2
            gains.append(torch.cat([feedback, feedforward], dim=-1))
        return torch.stack(gains[::-1], dim=1)
