"""The metrics of the protocol shapes-256, on point clouds [N, 3] and sets of them [n, N, 3]."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import jensenshannon

POINT_COUNT = 256  # Per cloud, for Chamfer distance and JSD.
EMD_POINT_COUNT = 128
JSD_GRID_RESOLUTION = 28


def to_unit_ball(clouds: np.ndarray) -> np.ndarray:
    """Center each cloud's bounding box, and scale its farthest point to a distance of 1."""
    centered = clouds - (clouds.min(1, keepdims=True) + clouds.max(1, keepdims=True)) / 2
    return centered / np.linalg.norm(centered, axis=2, keepdims=True).max(1, keepdims=True)


def compute_chamfer_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the mean squared nearest-neighbor distance, summed over both directions.

    The leading axes of `first` [..., N, 3] and `second` [..., M, 3] broadcast.
    """
    squared_distances = torch.cdist(torch.tensor(first), torch.tensor(second)).square_()
    return (squared_distances.amin(-1).mean(-1) + squared_distances.amin(-2).mean(-1)).numpy()


def compute_emd(first: np.ndarray, second: np.ndarray) -> float:
    """Return the exact earth mover's distance: the mean distance under the optimal assignment."""
    distances = torch.cdist(torch.tensor(first), torch.tensor(second)).numpy()
    return float(distances[linear_sum_assignment(distances)].mean())


def _count_points(grid: KDTree, clouds: np.ndarray) -> np.ndarray:
    """Return the number of points of `clouds` nearest to each node of `grid`."""
    _, node_indices = grid.query(clouds.reshape(-1, 3))
    return np.bincount(node_indices, minlength=grid.n)


def compute_jsd(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Jensen-Shannon divergence, in bits, between two sets' point histograms."""
    coordinates = np.linspace(-1, 1, JSD_GRID_RESOLUTION)
    nodes = np.stack(np.meshgrid(coordinates, coordinates, coordinates), axis=-1).reshape(-1, 3)
    grid = KDTree(nodes[np.linalg.norm(nodes, axis=1) <= 1])
    distance = jensenshannon(_count_points(grid, first), _count_points(grid, second), base=2)
    return float(distance**2)


def compute_mmd_and_coverage(distances: np.ndarray) -> tuple[float, float]:
    """Return minimum matching distance and coverage, from `distances` [generated, reference]."""
    return float(distances.min(0).mean()), len(set(distances.argmin(1))) / distances.shape[1]


def _compute_emd_matrix(generated: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the earth mover's distance of every pair of clouds: [generated, reference]."""
    return np.array([[compute_emd(cloud, other) for other in reference] for cloud in generated])


def compute_set_metrics(
    generated: np.ndarray, reference: np.ndarray, *, include_emd: bool = True
) -> dict[str, float]:
    """Return the JSD, MMD and coverage of `generated` with respect to `reference`.

    Each cloud is fitted to the unit ball independently, so no statistic of `reference` rescales
    `generated`.
    """
    generated = to_unit_ball(generated[:, :POINT_COUNT])
    reference = to_unit_ball(reference[:, :POINT_COUNT])
    distance_matrices = {
        "cd": np.stack([compute_chamfer_distance(cloud[None], reference) for cloud in generated])
    }
    if include_emd:
        distance_matrices["emd"] = _compute_emd_matrix(
            generated[:, :EMD_POINT_COUNT], reference[:, :EMD_POINT_COUNT]
        )
    metrics = {"jsd": compute_jsd(generated, reference)}
    for name, distances in distance_matrices.items():
        metrics[f"mmd_{name}"], metrics[f"coverage_{name}"] = compute_mmd_and_coverage(distances)
    return metrics


def compute_reconstruction_error(reconstructed: np.ndarray, reference: np.ndarray) -> float:
    """Return the mean Chamfer distance from `reconstructed` to the last points of `reference`."""
    distances = compute_chamfer_distance(
        reconstructed[:, :POINT_COUNT], reference[:, -POINT_COUNT:]
    )
    return float(distances.mean())
