"""Synthetic scenes in which constant velocity causes a collision or a lane departure."""

import numpy as np

from vpeg_dist.families.driving.dynamics import STEP_SECONDS
from vpeg_dist.families.driving.traffic import HISTORY_LENGTH

LANE_CENTER = 5.49


def _build_track(
    *,
    position: float,
    speed: float,
    lateral_speed: float = 0,
    leader_position: float | None = None,
    leader_speed: float = 0,
) -> np.ndarray:
    """Return a constant-velocity history [10, 2, 3] that ends at the longitudinal `position`."""
    times = np.arange(1 - HISTORY_LENGTH, 1) * STEP_SECONDS
    track = np.full((HISTORY_LENGTH, 2, 3), np.nan, np.float32)
    track[:, 0, 0] = position + speed * times
    track[:, 0, 1] = LANE_CENTER + lateral_speed * (times + 1)
    track[:, 0, 2] = LANE_CENTER
    if leader_position is not None:
        track[:, 1, 0] = leader_position + leader_speed * times
        track[:, 1, 1] = LANE_CENTER
        track[:, 1, 2] = 1  # The leader's id.
    return track


def build_toy_scenes() -> dict[str, np.ndarray]:
    """Return three scenes [A, 10, 2, 3], each under the name of the maneuver that it requires."""
    braking_track = _build_track(position=0, speed=10, leader_position=24, leader_speed=4)
    drifting_track = _build_track(
        position=0, speed=10, lateral_speed=0.6, leader_position=22, leader_speed=10
    )
    rear_track = _build_track(position=0, speed=10)
    front_track = _build_track(position=12, speed=7, lateral_speed=0.1)
    return {
        "braking": braking_track[None],
        "lane keeping": drifting_track[None],
        "collision avoidance": np.stack([rear_track, front_track]),
    }
