"""The kinematic bicycle model (Polack et al., 2017), integrated by Euler's method at 10 Hz.

A state [..., 6] holds the longitudinal and lateral position, speed, heading, acceleration and
steering angle. A control [..., 2] holds the changes in acceleration and steering angle over one
stage of `STEPS_PER_STAGE` time steps, in `CONTROL_UNITS`.
"""

import torch
from torch import Tensor

STEP_SECONDS = 0.1
STEPS_PER_STAGE = 5
HALF_WHEELBASE = 1.5
# Typical changes per stage: metres per second squared, and radians.
ACCELERATION_UNIT = 0.5
STEERING_UNIT = 0.01
CONTROL_UNITS = (ACCELERATION_UNIT, STEERING_UNIT)


def _integrate_increments(initial_value: Tensor, increments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value before and the value after each of `increments` [..., steps]."""
    next_values = initial_value + increments.cumsum(-1)
    return next_values - increments, next_values


def simulate_trajectory(state: Tensor, controls: Tensor) -> Tensor:
    """Apply `controls` [..., T, 2] to `state` [..., 6], and return every state: [..., 5 T, 6].

    No quantity's derivative depends on the quantity itself, so cumulative sums replace a loop
    over time steps.
    """
    x, y, speed, heading, acceleration, steering = state[..., None].unbind(-2)
    step_controls = controls.repeat_interleave(STEPS_PER_STAGE, dim=-2)
    acceleration_change, steering_change = step_controls.unbind(-1)
    _, acceleration = _integrate_increments(
        acceleration, acceleration_change * (ACCELERATION_UNIT / STEPS_PER_STAGE)
    )
    _, steering = _integrate_increments(
        steering, steering_change * (STEERING_UNIT / STEPS_PER_STAGE)
    )
    speed, next_speed = _integrate_increments(speed, acceleration * STEP_SECONDS)
    slip_angle = (steering.tan() / 2).atan()
    distance = speed * STEP_SECONDS
    heading, next_heading = _integrate_increments(
        heading, distance * slip_angle.sin() / HALF_WHEELBASE
    )
    x = x + (distance * (heading + slip_angle).cos()).cumsum(-1)
    y = y + (distance * (heading + slip_angle).sin()).cumsum(-1)
    return torch.stack([x, y, next_speed, next_heading, acceleration, steering], dim=-1)


def select_stage_states(states: Tensor) -> Tensor:
    """Return the last state of each stage of `states` [..., 5 T, 6]: [..., T, 6]."""
    return states[..., STEPS_PER_STAGE - 1 :: STEPS_PER_STAGE, :]
