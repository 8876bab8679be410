"""Plots of predicted trajectories."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vpeg_dist.families.driving.metrics import FRAMES_PER_SECOND
from vpeg_dist.families.driving.traffic import FUTURE_LENGTH, HISTORY_LENGTH

HALF_LANE_WIDTH = 1.83


class ScenePrediction(NamedTuple):
    """The tracks of one scene, with or without their futures, and the paths predicted for it."""

    tracks: np.ndarray  # [A, T, 1 + O, 3]
    paths: np.ndarray  # [A, 40, 2]


def save_trajectory_figure(output_path: Path, scenes: dict[str, ScenePrediction]) -> None:
    """Plot each of `scenes` in one column: position against time, and a top view."""
    from matplotlib.figure import Figure

    figure = Figure((3.6 * len(scenes), 5), layout="constrained")
    grid = figure.subplots(2, len(scenes), squeeze=False, height_ratios=(2, 1))
    steps = np.arange(1, FUTURE_LENGTH + 1)
    for (time_axes, top_axes), (title, scene) in zip(grid.T, scenes.items(), strict=True):
        for track, predicted_path in zip(scene.tracks, scene.paths, strict=True):
            last_frame = track[HISTORY_LENGTH - 1]
            velocity = last_frame - track[HISTORY_LENGTH - 2]
            extrapolated = last_frame + velocity * steps[:, None, None]
            lines = {
                "constant velocity": (extrapolated[:, 0], "r:"),
                "leader, constant velocity": (extrapolated[:, 1], "C1--"),
                "ground truth": (track[HISTORY_LENGTH:, 0], "k-"),
                "predicted": (predicted_path, "g-"),
            }
            for label, (points, style) in lines.items():
                seconds = steps[: len(points)] / FRAMES_PER_SECOND
                time_axes.plot(seconds, points[:, 0], style, label=label)
                top_axes.plot(points[:, 0], points[:, 1], style)
        lane_center = scene.tracks[0, 0, 0, 2]
        for offset in (-HALF_LANE_WIDTH, HALF_LANE_WIDTH):
            top_axes.axhline(lane_center + offset, color="0.7")
        time_axes.set(title=title, xlabel="time (s)", ylabel="longitudinal position (m)")
        top_axes.set(xlabel="longitudinal position (m)", ylabel="lateral position (m)")
    grid[0, 0].legend(frameon=False, fontsize=8)
    figure.savefig(output_path, dpi=90)
