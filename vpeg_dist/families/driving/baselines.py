"""Baselines that predict longitudinal positions [n, 40] for windows [n, 50, 1 + O, 3]."""

import numpy as np

from vpeg_dist.families.driving.traffic import FUTURE_LENGTH, HISTORY_LENGTH


def predict_constant_velocity(windows: np.ndarray) -> np.ndarray:
    """Extrapolate the displacement between the last two history frames of `windows`."""
    previous_position = windows[:, HISTORY_LENGTH - 2, 0, :1]
    last_position = windows[:, HISTORY_LENGTH - 1, 0, :1]
    return last_position + (last_position - previous_position) * np.arange(1, FUTURE_LENGTH + 1)


def _build_design_matrix(windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the regressors of `windows`, and the positions [n, 1] that they are relative to."""
    history = windows[:, :HISTORY_LENGTH]
    origins = history[:, -1, 0, :1].astype(float)
    ego_positions = history[:, :, 0, 0] - origins
    leader_positions = history[:, :, 1, 0] - origins
    has_same_leader = (history[:, :, 1, 2] == history[:, -1:, 1, 2]).all(1)[:, None]
    columns = [
        ego_positions,
        np.where(has_same_leader, leader_positions, 0),
        has_same_leader,
        ~has_same_leader * ego_positions,
        np.ones_like(origins),
    ]
    return np.hstack(columns), origins


def predict_linear_regression(training_windows: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Regress futures on ego and leader histories in `training_windows`; apply to `windows`."""
    training_inputs, training_origins = _build_design_matrix(training_windows)
    inputs, origins = _build_design_matrix(windows)
    targets = training_windows[:, HISTORY_LENGTH:, 0, 0] - training_origins
    coefficients, *_ = np.linalg.lstsq(training_inputs, targets, rcond=1e-9)
    return origins + inputs @ coefficients
