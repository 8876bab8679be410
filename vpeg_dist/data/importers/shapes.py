"""Importer for meshes and point clouds."""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from pypcd4 import PointCloud

from vpeg_dist.config.importers import ShapeSettings
from vpeg_dist.data.geometry.ply import parse_ply
from vpeg_dist.data.geometry.text_meshes import parse_obj, parse_off
from vpeg_dist.data.geometry.triangulation import triangulate_polygons
from vpeg_dist.data.importers.base import UserDataImporter
from vpeg_dist.data.importers.item import ClipContent, SourceItem
from vpeg_dist.data.importers.layout import find_items
from vpeg_dist.utils.errors import VpegError, require

MAX_FILE_BYTES = 1 << 30
MESH_PARSERS = {".off": parse_off, ".ply": parse_ply, ".obj": parse_obj}
# Limits on the spacing of float32 values at a shape's position, as a fraction of its extent.
MAX_STORED_SPACING = 1e-4
MAX_SOURCE_SPACING = 1e-2


class ShapeImporter(UserDataImporter[ShapeSettings]):
    """Import each OFF, PLY, OBJ or PCD file as a one-frame clip with keypoints [1, points, 3]."""

    def list_items(self) -> list[SourceItem]:
        return find_items(self.source_path, (*MESH_PARSERS, ".pcd"), settings=self.settings)

    def read_item(self, item: SourceItem) -> ClipContent:
        path = item.paths[0]
        point_count = self.settings.points
        require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} exceeds the limit of 1 GiB.")
        try:
            points = _read_points(path, point_count)
        except Exception as error:  # The parsers raise arbitrary exception types on invalid input.
            raise VpegError(f"{path} cannot be read as a shape: {error}") from None
        # `resize` repeats the permutation if there are fewer than `point_count` points.
        indices = np.resize(np.random.default_rng(0).permutation(len(points)), point_count)
        return ClipContent(keypoints=points[None, indices])


def _read_points(path: Path, sample_count: int) -> np.ndarray:
    """Return float32 points [N, 3]: all of a point cloud's, or `sample_count` of a mesh surface."""
    vertices, polygons = _read_geometry(path)
    points = vertices[np.isfinite(vertices).all(axis=1)]  # Scanners store NaN for a missed ray.
    require(len(points) and (points != points[0]).any(), "it has fewer than two distinct points")
    if points.dtype.kind == "f" and points.dtype.itemsize == 4:
        require(
            _compute_relative_spacing(points) <= MAX_SOURCE_SPACING,
            f"its float32 coordinates reach {np.abs(points).max():g}, where their precision is "
            "too low for its size; export it in double precision, or near the origin",
        )
    vertices = vertices.astype(np.float64)
    triangles = triangulate_polygons(vertices, polygons)
    if len(triangles):
        mesh = trimesh.Trimesh(vertices, triangles, process=False)
        require(mesh.area > 0, "its faces have no area")
        points = np.asarray(trimesh.sample.sample_surface(mesh, sample_count, seed=0)[0])
    require(np.abs(points).max() <= np.finfo(np.float32).max, "it exceeds the range of float32")
    is_rounded = (points != points.astype(np.float32)).any()
    if is_rounded and _compute_relative_spacing(points) > MAX_STORED_SPACING:
        points = points - (points.min(axis=0) + np.ptp(points, axis=0) / 2)
    return points.astype(np.float32)


def _read_geometry(path: Path) -> tuple[np.ndarray, Any]:
    """Return the vertices [N, 3] in the file at `path`, and its polygons, if it has any."""
    if parse_mesh := MESH_PARSERS.get(path.suffix.lower()):
        return parse_mesh(path.read_bytes())
    cloud = PointCloud.from_path(path)
    require(
        cloud.pc_data.size == cloud.metadata.points,
        f"it has {cloud.pc_data.size} points, but its header specifies {cloud.metadata.points}",
    )
    return np.asarray(cloud.numpy(("x", "y", "z"))), []


def _compute_relative_spacing(points: np.ndarray) -> float:
    """Return the largest spacing of float32 values at `points` [N, 3], divided by their extent."""
    spacing = np.spacing(np.float32(np.abs(points).max()))
    return float(spacing / np.ptp(points, axis=0).max())
