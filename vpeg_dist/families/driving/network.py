"""The energy over controls, the solvers that minimize or sample it, and their initializer.

Controls are [B, A, T, 2]. The A vehicles of a scene share one cost and are optimized jointly.
"""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from vpeg_dist.config.energy import ControlSettings
from vpeg_dist.families.driving.costs import CostFunction, compute_features
from vpeg_dist.families.driving.dynamics import select_stage_states, simulate_trajectory
from vpeg_dist.families.driving.gauss_newton import linearize_residuals
from vpeg_dist.families.driving.ilqr import IlqrSolver
from vpeg_dist.families.driving.traffic import CONTEXT_SIZE, STAGE_COUNT, TrafficState
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.sampling import run_langevin

NOISE_SIZE = 4
LANGEVIN_STEP_SIZE = 1.0
MAX_LANGEVIN_DRIFT = 20
# Planning runs the solver several times, each from the result of the last.
PLANNING_ROUND_COUNT = 5
DESCENT_STEPS_PER_ROUND = 8
ILQR_STEPS_PER_ROUND = 2


def _apply_preconditioner(origin: Tensor, preconditioner: Tensor, whitened: Tensor) -> Tensor:
    """Convert `whitened` offsets [B, 2 A T] from the controls `origin` into controls."""
    return origin + (whitened[:, None] @ preconditioner).view_as(origin)


def _advance_joint_state(states: Tensor, controls: Tensor) -> Tensor:
    """Apply one stage of `controls` [B, T, 2 A] to each of `states` [B, T, 6 A]."""
    vehicle_states = states.unflatten(-1, (-1, 6))
    vehicle_controls = controls.unflatten(-1, (-1, 2))[..., None, :]
    return simulate_trajectory(vehicle_states, vehicle_controls)[..., -1, :].flatten(-2)


class DrivingEnergy(nn.Module):
    """The density p(controls | traffic), which is proportional to exp(-cost)."""

    stored_names: ClassVar[dict[str, str]] = {"initializer": "generator"}

    def __init__(self, settings: ControlSettings) -> None:
        super().__init__()
        self.settings = settings
        self.cost = CostFunction(settings)
        self.initializer = nn.Sequential(
            nn.Linear(CONTEXT_SIZE + NOISE_SIZE + 3, 2 * settings.width),
            nn.SiLU(),
            nn.Linear(2 * settings.width, 2 * STAGE_COUNT),
        )
        for parameter in self.initializer[-1].parameters():
            nn.init.zeros_(parameter)

    def compute_features(self, traffic: TrafficState, controls: Tensor) -> Tensor:
        """Simulate `controls`, and return the features of each stage: [..., B, A, T, F]."""
        return compute_features(
            traffic,
            stage_states=select_stage_states(simulate_trajectory(traffic.ego_state, controls)),
            controls=controls,
            speed_limit=self.settings.speed_limit,
        )

    def forward(self, traffic: TrafficState, controls: Tensor) -> Tensor:
        """Return the unnormalized log density [B]: minus the total cost of each scene."""
        return -self.cost(self.compute_features(traffic, controls), traffic.context).sum((1, 2))

    def initialize_controls(self, traffic: TrafficState, noise: NoiseStream | None) -> Tensor:
        """Return the initializer's controls, or zeros if `settings.initialiser` is false."""
        _, y, _, heading, acceleration, _ = traffic.ego_state.unbind(-1)
        ego_features = torch.stack([y - traffic.lane_center, 20 * heading, acceleration], dim=-1)
        ego_features = ego_features.clamp(-4, 4)
        scene_count, vehicle_count, _ = ego_features.shape
        if noise is None:
            latent = ego_features.new_zeros(scene_count, vehicle_count, NOISE_SIZE)
        else:
            latent = noise.draw_normal(vehicle_count, NOISE_SIZE)
        outputs = self.initializer(torch.cat([traffic.context, ego_features, latent], dim=-1))
        outputs = outputs.unflatten(-1, (STAGE_COUNT, 2))
        # Controls are differences of outputs, so that the error in one output does not persist
        # through every later stage.
        controls = outputs.diff(dim=-2, prepend=0 * outputs[..., :1, :])
        return controls * (0.2 * self.settings.initialiser)

    def refine_controls(
        self,
        traffic: TrafficState,
        controls: Tensor,
        *,
        step_count: int,
        noise: NoiseStream | None = None,
    ) -> Tensor:
        """Run `step_count` steps of `settings.solver`. Only the `langevin` solver uses `noise`."""
        controls = controls.detach()
        if self.settings.solver == "ilqr":
            return self._run_ilqr(traffic, controls, step_count)
        preconditioner = self._compute_preconditioner(traffic, controls)
        to_controls = partial(_apply_preconditioner, controls, preconditioner)
        whitened = run_langevin(
            lambda offsets: self(traffic, to_controls(offsets)),
            torch.zeros_like(controls).flatten(1),
            step_count=step_count,
            step_size=LANGEVIN_STEP_SIZE,
            noise=noise if self.settings.solver == "langevin" else None,
            max_drift=MAX_LANGEVIN_DRIFT,
        )
        return to_controls(whitened)

    def _compute_residuals(self, traffic: TrafficState, controls: Tensor) -> Tensor:
        """Return the residuals of the linear cost at `controls`."""
        return self.cost.compute_residuals(self.compute_features(traffic, controls))

    def _compute_preconditioner(self, traffic: TrafficState, controls: Tensor) -> Tensor:
        """Return the basis [B, 2 A T, 2 A T] in which the linear cost's Hessian is the identity.

        The problem is ill-conditioned without it: an early control displaces a vehicle thousands
        of times as far as a late one.
        """
        _, jacobian = linearize_residuals(partial(self._compute_residuals, traffic), controls)
        jacobian = jacobian.double()
        identity = torch.eye(jacobian.shape[1], device=controls.device, dtype=jacobian.dtype)
        cholesky_factor = torch.linalg.cholesky_ex(jacobian @ jacobian.mT + 0.1 * identity).L
        return torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).float()

    def _compute_joint_cost(
        self, traffic: TrafficState, states: Tensor, controls: Tensor
    ) -> Tensor:
        """Return the scene's cost [B, T] from `states` [B, T, 6 A] and `controls` [B, T, 2 A]."""
        features = compute_features(
            traffic,
            stage_states=states.unflatten(-1, (-1, 6)).transpose(1, 2),
            controls=controls.unflatten(-1, (-1, 2)).transpose(1, 2),
            speed_limit=self.settings.speed_limit,
        )
        return self.cost(features, traffic.context).sum(1)

    def _run_ilqr(self, traffic: TrafficState, controls: Tensor, step_count: int) -> Tensor:
        """Optimize `controls` by iLQR, with all the vehicles of a scene in one state vector."""
        solver = IlqrSolver(
            transition=_advance_joint_state,
            stage_cost=partial(self._compute_joint_cost, traffic),
            initial_state=traffic.ego_state.flatten(1),
        )
        joint_controls = solver.optimize_controls(controls.transpose(1, 2).flatten(2), step_count)
        return joint_controls.unflatten(-1, (-1, 2)).transpose(1, 2)

    @torch.no_grad()
    def plan_trajectory(self, traffic: TrafficState) -> Tensor:
        """Minimize the cost without noise, and return the resulting states [B, A, 40, 6]."""
        uses_ilqr = self.settings.solver == "ilqr"
        step_count = ILQR_STEPS_PER_ROUND if uses_ilqr else DESCENT_STEPS_PER_ROUND
        controls = self.initialize_controls(traffic, None)
        for _ in range(PLANNING_ROUND_COUNT):
            controls = self.refine_controls(traffic, controls, step_count=step_count)
        return simulate_trajectory(traffic.ego_state, controls)
