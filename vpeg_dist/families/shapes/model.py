"""The inference interfaces of the trained shape models.

Input clouds are [B, N, 3], in any units. Generated and interpolated clouds lie in [-1, 1]^3.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vpeg_dist.config.schema import MAX_SEED
from vpeg_dist.families.input_validation import (
    validate_array,
    validate_integer,
    validate_served_count,
)
from vpeg_dist.families.model import ServingSignature, SingleNetworkModel
from vpeg_dist.families.shapes.clouds import compute_center_and_scale, normalize_clouds
from vpeg_dist.families.shapes.implicit import ImplicitEnergy
from vpeg_dist.families.shapes.importance import build_grid
from vpeg_dist.families.shapes.matching import match_points
from vpeg_dist.families.shapes.pointnet import PointNetEnergy
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.storage.files import open_atomically
from vpeg_dist.utils.errors import require, require_choice

MAX_SHAPE_COUNT = 10_000
MAX_POINT_COUNT = 65_536
MAX_POINTS_PER_BATCH = 2048
MAX_SERVED_SHAPE_COUNT = 1024
MAX_SERVED_POINT_COUNT = 2 * MAX_POINT_COUNT
MESH_EXTENSIONS = (".obj", ".ply", ".off", ".stl")
MESH_PROBABILITY_MASS = 0.9  # The fraction of a density that its mesh encloses.
MESH_POINTS_PER_BATCH = 8192


class ShapeModel(SingleNetworkModel):
    """Generation, reconstruction and interpolation, over a subclass's encoder and decoder."""

    def _generate_clouds(self, point_count: int, noise: NoiseStream) -> Tensor:
        """Draw a cloud of `point_count` points for each row of `noise`."""
        raise NotImplementedError

    def _encode_clouds(self, clouds: Tensor) -> Tensor:
        """Return the latent code of each of the normalized `clouds`."""
        raise NotImplementedError

    def _decode_codes(self, codes: Tensor, point_count: int, noise: NoiseStream) -> Tensor:
        """Return a cloud of `point_count` points for each of `codes`."""
        raise NotImplementedError

    def _align_endpoints(self, endpoints: Tensor) -> Tensor:
        """Reorder the points of an interpolation's `endpoints` [2, N, 3], if the codes need it."""
        return endpoints

    def _to_cloud_tensor(self, clouds: Any) -> Tensor:
        """Validate a user's `clouds`, and copy them to the model's device."""
        array = validate_array("clouds", clouds, ["B", "N", 3])
        validate_integer("the point count of a cloud", array.shape[1], 2, MAX_POINT_COUNT)
        has_distinct_points = np.ptp(array, axis=1).any(axis=1)
        require(
            has_distinct_points.all(),
            f"clouds: cloud {has_distinct_points.argmin()} must have at least 2 distinct points, "
            "not 1.",
        )
        return torch.tensor(array, device=self.device)

    @torch.no_grad()
    def _map_batches(
        self,
        function: Callable[[Tensor, NoiseStream], Tensor],
        inputs: Tensor,
        *,
        point_count: int,
        seed: int = 0,
    ) -> Tensor:
        """Apply `function` to batches of `inputs`, each row of which has `point_count` points.

        A row's noise depends only on `seed` and the row's index, not on the batch size.
        """
        validate_integer("seed", seed, 0, MAX_SEED)
        batch_size = max(1, MAX_POINTS_PER_BATCH // point_count)
        batches = torch.arange(len(inputs), device=self.device).split(batch_size)
        return torch.cat(
            [function(inputs[indices], NoiseStream(seed, indices)) for indices in batches]
        )

    def generate(self, count: int = 8, points: int = 1024, seed: int = 0) -> np.ndarray:
        """Draw `count` new shapes: [count, points, 3]."""
        validate_integer("count", count, 1, MAX_SHAPE_COUNT)
        validate_integer("points", points, 2, MAX_POINT_COUNT)
        generated = self._map_batches(
            lambda _, noise: self._generate_clouds(points, noise),
            torch.empty(count, device=self.device),
            point_count=points,
            seed=seed,
        )
        return generated.cpu().numpy()

    def reconstruct(self, clouds: np.ndarray, seed: int = 0) -> np.ndarray:
        """Encode and decode `clouds` [B, N, 3]. The result is in the units of `clouds`."""
        inputs = self._to_cloud_tensor(clouds)
        center, scale = compute_center_and_scale(inputs)
        point_count = inputs.shape[1]
        reconstructed = self._map_batches(
            lambda batch, noise: self._decode_codes(self._encode_clouds(batch), point_count, noise),
            normalize_clouds(inputs),
            point_count=point_count,
            seed=seed,
        )
        return (reconstructed * scale + center).cpu().numpy()

    @torch.no_grad()
    def interpolate(self, first: np.ndarray, second: np.ndarray, steps: int = 8) -> np.ndarray:
        """Interpolate linearly between the codes of `first` and `second` [N, 3]: [steps, N, 3]."""
        validate_integer("steps", steps, 2, MAX_SHAPE_COUNT)
        endpoints = self._align_endpoints(normalize_clouds(self._to_cloud_tensor([first, second])))
        first_code, second_code = self._encode_clouds(endpoints)
        weights = np.linspace(0, 1, steps).tolist()
        point_count = endpoints.shape[1]
        interpolated = self._map_batches(
            lambda codes, noise: self._decode_codes(codes, point_count, noise),
            torch.stack([first_code.lerp(second_code, weight) for weight in weights]),
            point_count=point_count,
        )
        return interpolated.cpu().numpy()

    def get_signature(self) -> ServingSignature:
        return ServingSignature(
            inputs={"clouds": [-1, -1, 3]},
            outputs={"reconstructed": [-1, -1, 3], "generated": [-1, -1, 3]},
            parameters={"count": 1, "seed": 0},
        )

    def serve_request(
        self, arrays: dict[str, np.ndarray], **parameters: Any
    ) -> dict[str, np.ndarray]:
        clouds = validate_array("clouds", arrays["clouds"], ["B", "N", 3])
        cloud_count, point_count, _ = clouds.shape
        count = parameters.get("count", 1)
        seed = parameters.get("seed", 0)
        validate_integer("count", count, 1, MAX_SHAPE_COUNT)
        shape_count = cloud_count + int(count)
        validate_served_count("shapes (clouds + count)", shape_count, MAX_SERVED_SHAPE_COUNT)
        validate_served_count(
            "points in its input and generated shapes",
            shape_count * point_count,
            MAX_SERVED_POINT_COUNT,
        )
        reconstructed = self.reconstruct(clouds, seed)
        generated = self.generate(count, point_count, seed)
        return {"reconstructed": reconstructed, "generated": generated}


class PointNetModel(ShapeModel):
    """Generative PointNet. A shape's code is the initial state of the chain that reaches it."""

    def build_network(self) -> nn.Module:
        return PointNetEnergy(self.settings.gpointnet)

    def _generate_clouds(self, point_count: int, noise: NoiseStream) -> Tensor:
        return self.network.generate_clouds(point_count, noise)

    def _encode_clouds(self, clouds: Tensor) -> Tensor:
        return self.network.encode_clouds(clouds)

    def _decode_codes(self, codes: Tensor, point_count: int, noise: NoiseStream) -> Tensor:
        return self.network.run_chain(codes)

    def _align_endpoints(self, endpoints: Tensor) -> Tensor:
        """Match the points, or intermediate clouds collapse to the center."""
        first, second = endpoints
        return torch.stack([first, second[match_points(first, second)]])

    def _compute_features(self, clouds: Tensor, per_point: bool) -> Tensor:
        """Return the concatenated layer outputs for one batch of normalized `clouds`."""
        features = torch.cat(self.network.compute_features(clouds), dim=1)
        if per_point:
            return features.mT
        return torch.cat([features.amax(2), features.mean(2)], dim=1)

    def features(self, clouds: np.ndarray, per_point: bool = False) -> np.ndarray:
        """Return every layer's max- and mean-pooled features of `clouds`: [B, 2 F].

        With `per_point`, return the features before pooling: [B, N, F].
        """
        inputs = normalize_clouds(self._to_cloud_tensor(clouds))
        features = self._map_batches(
            lambda batch, _: self._compute_features(batch, per_point),
            inputs,
            point_count=inputs.shape[1],
        )
        return features.cpu().numpy()


class ImplicitModel(ShapeModel):
    """The energy-based implicit function. A shape's code is its posterior mean."""

    def build_network(self) -> nn.Module:
        return ImplicitEnergy(self.settings.ebif)

    def _generate_clouds(self, point_count: int, noise: NoiseStream) -> Tensor:
        return self._decode_codes(noise.draw_normal(self.settings.ebif.latent), point_count, noise)

    def _encode_clouds(self, clouds: Tensor) -> Tensor:
        # Max-pooled features grow with the point count, so subsample to that of training.
        permutation = torch.randperm(clouds.shape[1], generator=torch.Generator().manual_seed(0))
        mean, _ = self.network.encode_clouds(clouds[:, permutation[: self.settings.ebif.points]])
        return mean

    def _decode_codes(self, codes: Tensor, point_count: int, noise: NoiseStream) -> Tensor:
        return self.network.sample_clouds(codes, point_count, noise)

    @torch.no_grad()
    def export_mesh(self, cloud: np.ndarray, path: str | Path, resolution: int = 64) -> None:
        """Write the isosurface that encloses `MESH_PROBABILITY_MASS` of a shape's density.

        Args:
            cloud: The shape's points [N, 3]. The mesh has the same units.
            path: An OBJ, PLY, OFF or STL file.
            resolution: The number of marching-cubes cells along each axis.
        """
        from skimage.measure import marching_cubes
        from trimesh import Trimesh

        extension = Path(path).suffix.lower()
        require_choice("path's extension", extension, MESH_EXTENSIONS)
        validate_integer("resolution", resolution, 8, 256)
        inputs = self._to_cloud_tensor([cloud])
        code = self._encode_clouds(normalize_clouds(inputs))
        batches = build_grid(resolution, self.device).split(MESH_POINTS_PER_BATCH)
        log_densities = torch.cat([self.network(code, batch[None])[0] for batch in batches]).cpu()
        sorted_values = log_densities.sort(descending=True).values
        enclosed_count = (sorted_values.softmax(0).cumsum(0) < MESH_PROBABILITY_MASS).sum()
        level = float(sorted_values[enclosed_count])
        # A border below `level` closes the surface where it meets the edge of the grid.
        volume = np.pad(log_densities.view([resolution] * 3).numpy(), 1, constant_values=level - 10)
        grid_vertices, faces, *_ = marching_cubes(volume, level, gradient_direction="ascent")
        center, scale = compute_center_and_scale(inputs)
        vertices = (2 * grid_vertices - 1) / resolution - 1
        mesh = Trimesh(vertices * scale[0].cpu().numpy() + center[0].cpu().numpy(), faces)
        with open_atomically(Path(path).expanduser()) as file:
            mesh.export(file, extension.removeprefix("."))
