"""Triangulation of a mesh's polygons, which may be concave."""

from collections import defaultdict
from typing import Any

import numpy as np

from vpeg_dist.utils.errors import require

MAX_CONCAVE_VERTEX_COUNT = 2000


def triangulate_polygons(vertices: np.ndarray, polygons: Any) -> np.ndarray:
    """Return triangles [F, 3] that cover `polygons`, a sequence of sequences of vertex indices.

    Points, edges and polygons with a non-finite vertex have no area, and are omitted.
    """
    polygons_by_length: dict[int, Any] = defaultdict(list)
    if isinstance(polygons, np.ndarray):
        polygons_by_length[polygons.shape[1]] = polygons
    else:
        for polygon in polygons:
            polygons_by_length[len(polygon)].append(polygon)
    is_finite = np.isfinite(vertices).all(axis=1)
    triangles = [np.zeros((0, 3), np.int64)]
    for length in sorted(length for length in polygons_by_length if length >= 3):
        indices = np.array(polygons_by_length[length], dtype=np.int64)
        require(
            indices.min() >= 0 and indices.max() < len(vertices),
            f"a face refers to a vertex that is not among its {len(vertices)} vertices",
        )
        triangles += _triangulate_equal_polygons(vertices, indices[is_finite[indices].all(axis=1)])
    return np.concatenate(triangles)


def _triangulate_equal_polygons(vertices: np.ndarray, polygons: np.ndarray) -> list[np.ndarray]:
    """Triangulate `polygons` [P, L] as fans, except those whose fan would overlap itself."""
    length = polygons.shape[1]
    if length == 3:
        return [polygons]
    spokes = vertices[polygons[:, 1:]] - vertices[polygons[:, :1]]
    fan_normals = np.cross(spokes[:, :-1], spokes[:, 1:])
    normals = fan_normals.sum(axis=1)
    signed_areas = np.einsum("plc,pc->pl", fan_normals, normals)
    is_concave = signed_areas.min(axis=1) < -1e-6 * signed_areas.sum(axis=1)
    convex = polygons[~is_concave]
    triangles = [convex[:, [0, 1, 2]]]
    triangles += [convex[:, [corner, corner + 1, 0]] for corner in range(2, length - 1)]
    for polygon, normal in zip(polygons[is_concave], normals[is_concave], strict=True):
        triangles.append(polygon[_clip_ears(vertices[polygon], normal)])
    return triangles


def _clip_ears(corners: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return triangles of indices into `corners` [L, 3], a polygon that faces along `normal`."""
    require(
        len(corners) <= MAX_CONCAVE_VERTEX_COUNT,
        f"a concave face has {len(corners)} vertices, which exceeds the limit of "
        f"{MAX_CONCAVE_VERTEX_COUNT:,}; triangulate the mesh",
    )
    remaining = list(range(len(corners)))
    triangles = []
    rejected_count = 0
    while len(remaining) > 3:
        ear = corners[remaining[:3]]
        inward_normals = np.cross(normal, np.roll(ear, -1, axis=0) - ear)
        others = corners[remaining[3:]]
        offsets = others[:, None] - ear  # [others, 3 edges, 3]
        is_inside = ((offsets * inward_normals).sum(axis=2) >= 0).all(axis=1)
        is_ear_corner = (
            (offsets == 0).all(axis=2).any(axis=1)
        )  # A bridge to a hole repeats corners.
        is_convex = inward_normals[0] @ (ear[2] - ear[0]) >= 0
        # A self-intersecting polygon may have no ear, so a full cycle forces progress.
        if (is_convex and not (is_inside & ~is_ear_corner).any()) or rejected_count > len(
            remaining
        ):
            triangles.append(remaining[:3])
            del remaining[1]
            rejected_count = 0
        else:
            rejected_count += 1
        remaining.append(remaining.pop(0))
    return np.array([*triangles, remaining])
