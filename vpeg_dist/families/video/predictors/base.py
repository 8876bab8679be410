"""The interface of motion predictors, and the tensor operations that they share.

Shapes: B queries, M context frames, H predicted frames, K examples, N samples, J joints and
D coordinates. Coordinates are canonical, and NaN marks a missing joint.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from vpeg_dist.nn.noise import NoiseStream

# The typical magnitude of a canonical displacement. Networks compute in this unit.
DISPLACEMENT_SCALE = 0.1

# From each field of `PredictorDimensions` to its key in model.json and in stage hashes.
_STORED_DIMENSION_KEYS = {
    "context_length": "context",
    "segment_length": "reach",
    "joint_count": "joints",
    "coordinate_count": "dims",
    "example_count": "examples",
    "sample_count": "samples",
    "class_count": "classes",
}


@dataclass(kw_only=True)
class PredictorDimensions:
    """The sizes that a predictor is built for."""

    context_length: int  # M
    segment_length: int  # H, the number of frames predicted from one retrieval.
    joint_count: int  # J
    coordinate_count: int  # D
    example_count: int  # K
    sample_count: int  # N
    class_count: int

    @property
    def pose_size(self) -> int:
        """J * D, the number of values in one pose."""
        return self.joint_count * self.coordinate_count

    @property
    def trajectory_size(self) -> int:
        """H * D, the number of values in one joint's predicted trajectory."""
        return self.segment_length * self.coordinate_count

    def to_stored(self) -> dict[str, int]:
        """Return the fields under their stored keys."""
        return {key: getattr(self, name) for name, key in _STORED_DIMENSION_KEYS.items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, int]) -> Self:
        """Create dimensions from `stored`, a result of `to_stored`."""
        return cls(**{name: stored[key] for name, key in _STORED_DIMENSION_KEYS.items()})


class PredictorInput(NamedTuple):
    """A batch of queries and their retrieved examples."""

    past: Tensor  # [B, M, J, D]
    label: Tensor  # [B]; 0 for a class that the predictor was not trained on.
    examples: Tensor | None = None  # [B, K, M + H, J, D], nearest first.
    distances: Tensor | None = None  # [B, K]
    truth: Tensor | None = None  # [B, H, J, D]; set only in training, for a posterior.


class PredictorOutput(NamedTuple):
    """N predicted futures for each query."""

    displacements: Tensor  # [B, N, H, J, D], from each joint's last visible position.
    logits: Tensor  # [B, N]
    divergence: Tensor | None = None  # [B]: Eq. 6, from a variational predictor.


class MotionPredictor(nn.Module):
    """Base class of learned and training-free motion predictors.

    A learned predictor is constructed from `(dimensions, network)`, a `PredictorDimensions` and a
    `NetworkSettings`.

    Attributes:
        example_count: The number of examples to retrieve for each query.
        ranks_samples: Whether the first sample is the predictor's best estimate.
        uses_posterior: Whether training must set `PredictorInput.truth`.
        supports_compile: Whether torch.compile traces `forward` as one graph.
        supports_variable_example_count: Whether the weights accept any `example_count`.
    """

    example_count: int = 0
    ranks_samples: ClassVar[bool] = False
    uses_posterior: ClassVar[bool] = False
    supports_compile: ClassVar[bool] = True
    supports_variable_example_count: ClassVar[bool] = False

    def forward(
        self, inputs: PredictorInput, sample_count: int, noise: NoiseStream
    ) -> PredictorOutput:
        """Predict `sample_count` futures for each query of `inputs`, drawing from `noise`."""
        raise NotImplementedError


def get_last_visible_pose(poses: Tensor) -> Tensor:
    """Return each joint's last visible position in `poses` [..., T, J, D]: [..., J, D]."""
    last_pose = poses[..., 0, :, :]
    for pose in poses.unbind(-3)[1:]:
        last_pose = torch.where(pose.isnan(), last_pose, pose)
    return last_pose


def to_joint_vectors(values: Tensor) -> Tensor:
    """Convert `values` [..., T, J, D] to one vector per joint: [..., J, T * D]."""
    return values.transpose(-3, -2).flatten(-2)


def to_trajectories(joint_vectors: Tensor, coordinate_count: int) -> Tensor:
    """Convert `joint_vectors` [B, J, N, H * D] to the output layout [B, N, H, J, D]."""
    return joint_vectors.unflatten(-1, (-1, coordinate_count)).permute(0, 2, 3, 1, 4)


def compute_context_displacements(past: Tensor) -> Tensor:
    """Return the displacement from each earlier frame of `past` to its last: [..., M - 1, J, D]."""
    return past[..., -1:, :, :] - past[..., :-1, :, :]


def compute_last_velocity(past: Tensor) -> Tensor:
    """Return the displacement between the last two frames of `past` [B, M, J, D], 0 if missing."""
    return (past[:, -1] - past[:, max(-2, -past.shape[1])]).nan_to_num()
