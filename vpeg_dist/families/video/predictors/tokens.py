"""The token network that the `anchored` and `unguided` predictors share.

There is one token for each joint of each sample: [B, J, N, W].
"""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from vpeg_dist.config.networks import NetworkSettings
from vpeg_dist.families.video.predictors.base import (
    DISPLACEMENT_SCALE,
    MotionPredictor,
    PredictorDimensions,
    PredictorOutput,
    compute_context_displacements,
    get_last_visible_pose,
    to_joint_vectors,
    to_trajectories,
)
from vpeg_dist.nn.masks import get_visibility_mask
from vpeg_dist.nn.noise import NoiseStream

ATTENTION_HEAD_COUNT = 4


def compress_outliers(values: Tensor) -> Tensor:
    """Compress large `values`, such as a mislocated joint's. Small ones are nearly unchanged."""
    return values * (1 + values.square() / 4).rsqrt().sqrt()


def _average_joints(tokens: Tensor) -> Tensor:
    """Average `tokens` over joints: [B, N, W]."""
    batch_size, joint_count, sample_count, width = tokens.shape
    # In bfloat16 on a CPU, a matrix product is much faster than Tensor.mean.
    weights = tokens.new_full((batch_size, 1, joint_count), 1 / joint_count)
    return (weights @ tokens.flatten(2)).view(batch_size, sample_count, width)


def _average_samples(tokens: Tensor) -> Tensor:
    """Average `tokens` over samples: [B, J, 1, W]."""
    batch_size, joint_count, sample_count, _ = tokens.shape
    return tokens.new_full((batch_size, joint_count, 1, sample_count), 1 / sample_count) @ tokens


class TokenBlock(nn.Module):
    """Self-attention between samples, then an MLP conditioned on each token's sample and joint."""

    stored_names: ClassVar[dict[str, str]] = {
        "qkv_projection": "attend",
        "sample_projection": "from_sample",
        "joint_projection": "from_joint",
        "up_projection": "up",
        "down_projection": "down",
    }

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv_projection = nn.Linear(width, 3 * width)
        self.sample_projection = nn.Linear(2 * width, 2 * width)
        self.joint_projection = nn.Linear(width, 2 * width, bias=False)
        self.up_projection = nn.Linear(width, 2 * width, bias=False)
        self.down_projection = nn.Linear(2 * width, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = functional.layer_norm(tokens, tokens.shape[-1:])
        sample_means = _average_joints(normalized)
        heads = self.qkv_projection(sample_means).unflatten(-1, (3, ATTENTION_HEAD_COUNT, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        # torch's fused attention is slow at these sizes on a CPU.
        attended = ((query / key.shape[-1] ** 0.5) @ key.mT).softmax(-1) @ value
        attended = attended.transpose(1, 2).flatten(2)
        sample_features = self.sample_projection(torch.cat([sample_means, attended], dim=-1))
        hidden = self.up_projection(normalized).add_(sample_features[:, None])
        hidden = hidden.add_(self.joint_projection(_average_samples(normalized)))
        return tokens + self.down_projection(hidden.relu_())


class TokenPredictor(MotionPredictor):
    """Refine tokens, and project each to elementwise gates on `basis_count` basis trajectories."""

    stored_names: ClassVar[dict[str, str]] = {
        "joint_projection": "read_joint",
        "joint_embedding": "joint",
        "slot_embedding": "slot",
        "noise_projection": "read_noise",
        "class_embedding": "read_class",
        "gate_weights": "write",
        "logit_weights": "weigh",
    }
    adam_attributes: ClassVar[tuple[str, ...]] = (
        "joint_embedding",
        "slot_embedding",
        "class_embedding",
        "gate_weights",
        "logit_weights",
    )

    def __init__(
        self, dimensions: PredictorDimensions, network: NetworkSettings, basis_count: int
    ) -> None:
        super().__init__()
        self.dimensions = dimensions
        width = network.width
        joint_feature_size = dimensions.context_length * (dimensions.coordinate_count + 1) + 1
        self.joint_projection = nn.Linear(joint_feature_size, width)
        self.joint_embedding = nn.Parameter(0.1 * torch.randn(dimensions.joint_count, width))
        self.slot_embedding = nn.Parameter(0.3 * torch.randn(dimensions.sample_count, width))
        self.noise_projection = nn.Linear(network.noise, width, bias=False)
        self.class_embedding = (
            nn.Embedding(dimensions.class_count + 1, width) if network.conditional else None
        )
        self.blocks = nn.Sequential(*(TokenBlock(width) for _ in range(network.depth)))
        self.gate_weights = nn.Parameter(
            torch.zeros(basis_count, dimensions.trajectory_size, width)
        )
        self.logit_weights = nn.Parameter(torch.zeros(1, width))

    def get_sample_indices(self, sample_count: int) -> Tensor:
        """Return indices for `sample_count` samples, rounded up to a multiple of N."""
        padding = -sample_count % len(self.slot_embedding)
        return torch.arange(sample_count + padding, device=self.slot_embedding.device)

    def compute_joint_features(self, past: Tensor, motion_scale: Tensor) -> Tensor:
        """Return a feature vector [B, J, F] for each joint of `past`.

        `motion_scale` [B, 1, 1] is the unit in which displacements are expressed.
        """
        motion = to_joint_vectors(compute_context_displacements(past).nan_to_num())
        motion = motion * (self.dimensions.segment_length**0.5 / 2 / motion_scale)
        log_scale = (motion_scale / DISPLACEMENT_SCALE).log().expand(-1, past.shape[2], -1)
        pose = 3 * get_last_visible_pose(past).nan_to_num()
        visibility = to_joint_vectors(get_visibility_mask(past))
        return torch.cat([pose, compress_outliers(motion), visibility, log_scale], dim=-1)

    def decode_tokens(
        self,
        tokens: Tensor,
        *,
        bases: list[Tensor],
        label: Tensor,
        sample_indices: Tensor,
        noise: NoiseStream,
    ) -> tuple[Tensor, Tensor]:
        """Run the blocks on `tokens`, and combine `bases` with the resulting gates.

        Args:
            tokens: Broadcastable to [B, J, N, W].
            bases: `basis_count` tensors, each broadcastable to [B, J, N, H * D].
            label: [B], the class of each query.
            sample_indices: [N], from `get_sample_indices`.
            noise: The source of each sample's noise vector.

        Returns:
            The gated sum of the bases [B, J, N, H * D], and logits [B, N].
        """
        slot_count = len(self.slot_embedding)
        draws = noise.draw_normal(len(sample_indices), self.noise_projection.in_features)
        sample_features = self.noise_projection(0.3 * draws)
        sample_features = sample_features + self.slot_embedding[sample_indices % slot_count]
        if self.class_embedding is not None:
            sample_features = sample_features + self.class_embedding(label)[:, None]
        tokens = tokens + sample_features.to(tokens.dtype)[:, None]
        # Attention is trained on N samples, so larger counts are processed N at a time.
        groups = [self.blocks(group) for group in tokens.split(slot_count, dim=2)]
        tokens = groups[0] if len(groups) == 1 else torch.cat(groups, dim=2)
        tokens = functional.layer_norm(tokens, tokens.shape[-1:])
        gates = (functional.linear(tokens, weights) for weights in self.gate_weights)
        terms = [gate * basis.to(gate.dtype) for gate, basis in zip(gates, bases, strict=True)]
        logits = functional.linear(_average_joints(tokens), self.logit_weights)[..., 0]
        return sum(terms[1:], terms[0]).float(), logits.float()

    def build_output(
        self, displacements: Tensor, logits: Tensor, sample_count: int
    ) -> PredictorOutput:
        """Keep the first `sample_count` samples of `displacements` [B, J, N, H * D] and `logits`.

        The remaining samples only pad the last group of N.
        """
        trajectories = to_trajectories(displacements, self.dimensions.coordinate_count)
        return PredictorOutput(trajectories[:, :sample_count], logits[:, :sample_count])
