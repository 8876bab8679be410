"""Scatter plots of point clouds."""

from pathlib import Path

import numpy as np

AZIMUTH = np.radians(35)
ELEVATION = np.radians(18)
COLUMN_COUNT = 8  # Clouds in a row of a report's figure.


def _build_view_matrix() -> np.ndarray:
    """Return the camera's right, up and forward axes as columns. The world's z axis is up."""
    right = np.array([np.cos(AZIMUTH), np.sin(AZIMUTH), 0])
    forward = np.array(
        [
            -np.sin(AZIMUTH) * np.cos(ELEVATION),
            np.cos(AZIMUTH) * np.cos(ELEVATION),
            -np.sin(ELEVATION),
        ]
    )
    return np.stack([right, np.cross(right, forward), forward], axis=1)


def save_cloud_figure(
    output_path: Path, rows: dict[str, np.ndarray], part_labels: np.ndarray | None = None
) -> None:
    """Plot labeled `rows` of clouds [n, N, 3], colored by depth or `part_labels` [rows, n, N]."""
    from matplotlib.figure import Figure

    view_matrix = _build_view_matrix()
    column_count = max(map(len, rows.values()))
    figure = Figure((1.5 * column_count + 0.3, 1.6 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), column_count, squeeze=False)
    for axes in grid.flat:
        axes.set(xlim=(-1.2, 1.2), ylim=(-1.25, 1.25), xticks=[], yticks=[], frame_on=False)
    for row, (label, clouds) in enumerate(rows.items()):
        grid[row, 0].set_ylabel(label)
        for column, cloud in enumerate(clouds):
            x, y, depth = (cloud @ view_matrix).T
            order = np.argsort(-depth)
            colors = depth if part_labels is None else part_labels[row, column]
            grid[row, column].scatter(x[order], y[order], s=2.5, c=colors[order], linewidths=0)
    figure.savefig(output_path, dpi=100)
