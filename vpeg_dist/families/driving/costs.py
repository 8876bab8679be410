"""Driving features, and the learnt cost function over them."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from vpeg_dist.config.energy import ControlSettings
from vpeg_dist.families.driving.dynamics import STEERING_UNIT, STEP_SECONDS, STEPS_PER_STAGE
from vpeg_dist.families.driving.traffic import CONTEXT_SIZE, STAGE_COUNT, TrafficState
from vpeg_dist.nn.recurrent import run_lstm

# Each feature is divided by its typical magnitude. Stored weights depend on the order.
FEATURE_SCALES = {
    "acceleration": 1.0,
    "speed_change": 4.0,
    "jerk": 1.0,
    "steering": 2 * STEERING_UNIT,
    "steering_change": 1.0,
    "lane_offset": 1.5,
    "heading": 0.05,
    "speed_limit": 200.0,
    "goal": 1000.0,
    "closing_speed": 4.0,
    "headway": 40.0,
    "collision": 0.4,
    "reversing": 2.0,
}
# Distances between vehicle centers, in metres.
LONGITUDINAL_CLEARANCE = 7.0
LATERAL_CLEARANCE = 2.0
STANDSTILL_GAP = 8.0
TIME_GAP_SECONDS = 1.3


def compute_features(
    traffic: TrafficState, *, stage_states: Tensor, controls: Tensor, speed_limit: float
) -> Tensor:
    """Return each stage's signed, scaled deviations from ideal driving: [..., B, A, T, F].

    Neighbors keep their speed and lane. The vehicles of one scene also avoid each other's
    planned positions.

    Args:
        traffic: The state before the first stage.
        stage_states: The state at the end of each stage, [..., B, A, T, 6].
        controls: The control of each stage, [..., B, A, T, 2].
        speed_limit: In metres per second.
    """
    x, y, speed, heading, acceleration, steering = stage_states.unbind(-1)
    initial_state = traffic.ego_state[..., None]
    stage_seconds = STEPS_PER_STAGE * STEP_SECONDS
    elapsed_seconds = torch.arange(1, STAGE_COUNT + 1, device=x.device) * stage_seconds
    neighbors = traffic.neighbors[..., None]
    neighbor_x = neighbors[..., 0, :] + neighbors[..., 2, :] * elapsed_seconds
    proximity = _compute_proximity(
        neighbor_x - x[..., None, :], neighbors[..., 1, :] - y[..., None, :]
    ).sum(-2)
    vehicle_count = x.shape[-2]
    if vehicle_count > 1:
        # A large offset on the diagonal excludes each vehicle's distance to itself.
        diagonal_offset = 1e4 * torch.eye(vehicle_count, device=x.device)[..., None]
        x_gaps = x[..., None, :, :] - x[..., None, :] + diagonal_offset
        y_gaps = y[..., None, :, :] - y[..., None, :] + diagonal_offset
        proximity = proximity + _compute_proximity(x_gaps, y_gaps).sum(-2)
    has_leader = traffic.has_leader[..., None]
    features = {
        "acceleration": acceleration,
        "speed_change": speed - initial_state[..., 2, :],
        "jerk": controls[..., 0],
        "steering": steering,
        "steering_change": controls[..., 1],
        "lane_offset": y - traffic.lane_center[..., None],
        "heading": heading,
        "speed_limit": speed - speed_limit,
        "goal": x - initial_state[..., 0, :] - speed_limit * elapsed_seconds,
        "closing_speed": has_leader * (speed - neighbors[..., 0, 2, :]),
        "headway": has_leader * _compute_excess_gap(neighbor_x[..., 0, :] - x, speed),
        "collision": proximity,
        "reversing": (-speed).relu(),
    }
    return torch.stack([features[name] / scale for name, scale in FEATURE_SCALES.items()], dim=-1)


def _compute_excess_gap(gap: Tensor, speed: Tensor) -> Tensor:
    """Return `gap` minus the desired following distance at `speed`, up to 30 m."""
    return (gap - STANDSTILL_GAP - TIME_GAP_SECONDS * speed).clamp(max=30)


def _compute_proximity(x_gap: Tensor, y_gap: Tensor) -> Tensor:
    """Return an inverse distance that is finite at zero and negligible in the adjacent lane."""
    squared_distance = (x_gap / LONGITUDINAL_CLEARANCE) ** 2 + (y_gap / LATERAL_CLEARANCE) ** 2
    return 1 / (0.5 + squared_distance**2)


class CostFunction(nn.Module):
    """A positively weighted sum of squared features, plus a network unless `cost` is `linear`."""

    stored_names: ClassVar[dict[str, str]] = {
        "linear_term_projection": "tilt",
        "context_encoder": "read_cues",
        "feature_projection": "read",
        "stage_embedding": "stage",
        "output_projection": "write",
        "hidden_layer": "mix",
    }

    def __init__(self, settings: ControlSettings) -> None:
        super().__init__()
        self.architecture = settings.cost
        self.has_fixed_scale = settings.solver != "langevin"
        self.log_weights = nn.Parameter(torch.zeros(len(FEATURE_SCALES)))
        if self.architecture == "linear":
            return
        width = settings.width
        # Coefficients of each stage's acceleration and speed change. The context reaches this
        # layer both directly and through `context_encoder`.
        self.linear_term_projection = nn.Linear(CONTEXT_SIZE + width, 2 * STAGE_COUNT)
        self.context_encoder = nn.Sequential(nn.Linear(CONTEXT_SIZE, width), nn.SiLU())
        self.feature_projection = nn.Linear(len(FEATURE_SCALES), width)
        self.stage_embedding = nn.Parameter(torch.zeros(STAGE_COUNT, width))
        self.output_projection = nn.Linear(width, 1, bias=False)
        self.hidden_layer: nn.Module = nn.Linear(width, width)
        if self.architecture == "cnn":
            self.hidden_layer = nn.Conv1d(width, width, 3, padding=1)
        elif self.architecture == "lstm":
            self.hidden_layer = nn.LSTM(width, width, batch_first=True)
        nn.init.zeros_(self.linear_term_projection.weight)
        nn.init.zeros_(self.linear_term_projection.bias)
        nn.init.zeros_(self.output_projection.weight)

    @property
    def feature_weights(self) -> Tensor:
        """The weight of each feature, [F].

        A deterministic solver leaves the cost's scale unconstrained, and training would shrink it
        to zero, so `has_fixed_scale` holds the geometric mean of the weights at 1.
        """
        return (self.log_weights - self.has_fixed_scale * self.log_weights.mean()).exp()

    def compute_residuals(self, features: Tensor) -> Tensor:
        """Scale `features` so that the linear cost is half their sum of squares."""
        return features * self.feature_weights.sqrt()

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        """Return each stage's cost [B, A, T] from `features` [B, A, T, F] and `context`."""
        cost = self.compute_residuals(features).square().sum(-1) / 2
        if self.architecture == "linear":
            return cost
        encoded_context = self.context_encoder(context)
        coefficients = self.linear_term_projection(torch.cat([context, encoded_context], dim=-1))
        coefficients = coefficients.unflatten(-1, (STAGE_COUNT, 2))
        hidden = self.feature_projection(features) / 4 + encoded_context[..., None, :]
        hidden = self._apply_hidden_layer((hidden + self.stage_embedding).tanh().flatten(0, 1))
        # The correction is bounded: otherwise it learns gradients too large for the Langevin
        # step size.
        width = self.output_projection.in_features
        correction = (self.output_projection(hidden.tanh()) / width).tanh().view_as(cost)
        return cost + (coefficients * features[..., :2]).sum(-1) + correction

    def _apply_hidden_layer(self, hidden: Tensor) -> Tensor:
        """Apply the convolution, LSTM or linear layer to `hidden` [B A, T, width]."""
        if self.architecture == "cnn":
            return self.hidden_layer(hidden.mT).mT
        if isinstance(self.hidden_layer, nn.LSTM):
            outputs, _ = run_lstm(self.hidden_layer, hidden)
            return outputs
        return self.hidden_layer(hidden)
