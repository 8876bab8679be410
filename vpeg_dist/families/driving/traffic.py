"""Estimation of the traffic state at the end of a history.

Shapes: B scenes, each of A predicted vehicles with O neighbors apiece. A track [..., T, 1 + O, 3]
is in metres at 10 Hz. Row 0 is the ego vehicle: longitudinal position, lateral position and lane
center. The other rows are its neighbors, the leader first: both positions and an id, or NaN.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from vpeg_dist.families.driving.dynamics import STEP_SECONDS, STEPS_PER_STAGE

HISTORY_LENGTH = 10
FUTURE_LENGTH = 40
STAGE_COUNT = FUTURE_LENGTH // STEPS_PER_STAGE
# Typical magnitudes of speed, acceleration and the next two derivatives.
DERIVATIVE_SCALES = (5.0, 0.7, 1.5, 8.0)
# The derivatives of the ego vehicle and of its leader, and five features of the gap between them.
CONTEXT_SIZE = 2 * len(DERIVATIVE_SCALES) + 5


class TrafficState(NamedTuple):
    """A batch of scenes. Longitudinal positions are relative to each scene's first vehicle."""

    ego_state: Tensor  # [B, A, 6]
    lane_center: Tensor  # [B, A]
    neighbors: Tensor  # [B, A, O, 3]: both positions, and speed. Absent ones are far ahead.
    has_leader: Tensor  # [B, A]: 1 where neighbor 0 is present, otherwise 0.
    context: Tensor  # [B, A, CONTEXT_SIZE]: history features, each of about unit magnitude.


@cache
def _build_derivative_matrix(degree: int, device: torch.device) -> Tensor:
    """Return the least-squares map [HISTORY_LENGTH, degree] from samples to their derivatives."""
    times = torch.arange(1 - HISTORY_LENGTH, 1, dtype=torch.float64) * STEP_SECONDS
    orders = torch.arange(degree + 1)
    pseudoinverse = torch.linalg.pinv(times[:, None] ** orders / (orders + 1.0).lgamma().exp())
    return pseudoinverse[1:].T.to(device, torch.float32)


def _fit_derivatives(values: Tensor, degree: int) -> Tensor:
    """Fit a polynomial to `values` [..., HISTORY_LENGTH]; return `degree` final derivatives."""
    return (values - values[..., -1:]) @ _build_derivative_matrix(degree, values.device)


def _estimate_mean_derivatives(positions: Tensor) -> Tensor:
    """Return the scaled mean speed, acceleration and so on of `positions` [..., HISTORY_LENGTH].

    Each is the highest derivative of a separate fit, which makes them nearly uncorrelated.
    """
    derivatives = [
        _fit_derivatives(positions, index + 1)[..., index] / scale
        for index, scale in enumerate(DERIVATIVE_SCALES)
    ]
    return torch.stack(derivatives, -1)


def _center_speed(derivatives: Tensor) -> Tensor:
    """Subtract a typical scaled speed from the first column of `derivatives`."""
    return torch.cat([derivatives[..., :1] - 1.7, derivatives[..., 1:]], -1)


def estimate_traffic_state(history: Tensor) -> TrafficState:
    """Estimate the state from the positions in `history` [B, A, HISTORY_LENGTH, 1 + O, 3] only."""
    history = history.clone()
    history[..., 0] -= history[:, :1, -1:, :1, 0].clone()
    ego_track = history[..., 0, :]
    last_neighbors = history[:, :, -1, 1:]
    x = ego_track[..., -1, 0]
    y = ego_track[..., -1, 1]
    speed, acceleration, _ = _fit_derivatives(ego_track[..., 0], 3).unbind(-1)
    # An Euler step holds its initial speed constant, so start from the speed at its midpoint.
    speed = speed + acceleration * STEP_SECONDS / 2
    heading = torch.atan2(_fit_derivatives(ego_track[..., 1], 1)[..., 0], speed.clamp_min(3))
    steering = torch.zeros_like(acceleration)

    # A neighbor can change rows between frames, so its history is gathered by id.
    is_same_id = history[:, :, :, None, 1:, 2] == last_neighbors[:, :, None, :, None, 2]
    row_positions = history[:, :, :, None, 1:, 0].nan_to_num()
    neighbor_positions = (is_same_id * row_positions).sum(-1).movedim(2, -1)
    has_full_history = is_same_id.any(-1).all(2)
    neighbor_speeds = torch.where(
        has_full_history, _fit_derivatives(neighbor_positions, 2)[..., 0], speed[..., None]
    )
    neighbors = torch.cat([last_neighbors[..., :2].nan_to_num(1e4), neighbor_speeds[..., None]], -1)

    has_leader = 1 - last_neighbors[..., 0, 0].isnan().float()
    ego_derivatives = _estimate_mean_derivatives(ego_track[..., 0])
    leader_derivatives = torch.where(
        has_full_history[..., :1],
        _estimate_mean_derivatives(neighbor_positions[..., 0, :]),
        ego_derivatives,
    )
    gap = (neighbors[..., 0, 0] - x).clamp(1, 100)
    gap_features = [
        has_leader * ((gap / 20).log() * 2.5),
        has_leader * (gap / 10 - 2),
        has_leader * (gap / (speed.abs() + 2) - 2),
        has_leader * ((neighbors[..., 0, 2] - speed) / 1.2),
        has_leader - 1,
    ]
    context_parts = [
        _center_speed(ego_derivatives),
        _center_speed(leader_derivatives),
        torch.stack(gap_features, -1),
    ]
    return TrafficState(
        ego_state=torch.stack([x, y, speed, heading, acceleration, steering], -1),
        lane_center=ego_track[..., -1, 2],
        neighbors=neighbors,
        has_leader=has_leader,
        context=torch.cat(context_parts, dim=-1).clamp(-4, 4),
    )
