"""The base class of trained models: what serialization, evaluation and serving rely on."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from vpeg_dist.config.importers import Framing
from vpeg_dist.config.schema import EvaluateSettings, TrainSettings
from vpeg_dist.data.clip import Skeleton
from vpeg_dist.data.dataset import ClipRecord, Dataset
from vpeg_dist.utils.errors import require

if TYPE_CHECKING:
    from vpeg_dist.training.executor import LocalExecutor

FRAME_RATE_TOLERANCE = 0.01  # Relative: 29.97 and 30 frames per second are one rate.


@dataclass(kw_only=True)
class ModelCard:
    """A model's training data and scores. The field names are keys of model.json."""

    classes: list[str]
    input_shape: list[int]  # Of one frame or pose.
    skeleton: Skeleton
    framing: Framing  # How the training data was resized and cropped.
    data_fingerprint: str
    seen: list[str]  # Content hashes of the training and validation clips.
    weights: str  # The name of the stage that produced the weights.
    scores: dict[str, float]
    provenance: dict[str, Any] = field(default_factory=dict)  # See families/leak_guard.py.


class ServingSignature(NamedTuple):
    """Array shapes by name, with -1 for any length, and the defaults of the parameters."""

    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]
    parameters: dict[str, int | str]


@dataclass
class TrainedModel:
    """Settings, a card and one or more networks. The defaults suit a model without a bank."""

    settings: TrainSettings
    card: ModelCard
    # Keeps a temporary directory that the model reads from alive for as long as the model.
    temporary_directory: object = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def input_name(self) -> str:
        """The array of a clip that the model reads: `frames` or `keypoints`."""
        return "frames" if len(self.card.input_shape) == 3 else "keypoints"

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        network = next(iter(self.get_networks().values()))
        return next(network.parameters()).device

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise `VpegError` unless `dataset` has the model's input shape and frame rate."""
        self.validate_input_shape(dataset)
        self.validate_frame_rate(dataset)

    def validate_input_shape(self, dataset: Dataset) -> None:
        """Raise `VpegError` unless the arrays of `dataset` have the model's input shape."""
        shape = dataset.shapes.get(self.input_name)
        require(
            shape == self.card.input_shape,
            f"data: the model takes {self.input_name} of shape {self.card.input_shape}, and "
            f"{dataset.directory} has {shape or 'none'}.",
        )

    def validate_frame_rate(self, dataset: Dataset) -> None:
        """Raise `VpegError` if `dataset` and the model have known frame rates that differ."""
        model_rate = self.card.framing.fps
        dataset_rate = dataset.framing.fps
        if model_rate and dataset_rate:
            require(
                math.isclose(model_rate, dataset_rate, rel_tol=FRAME_RATE_TOLERANCE),
                f"data: the model takes a frame rate of {model_rate:g} fps, and "
                f"{dataset.directory} has {dataset_rate:g} fps. Import the source with "
                f"fps={model_rate:g}.",
            )

    def get_networks(self) -> dict[str, nn.Module]:
        """Return the modules that have weights, by the stem of their safetensors file."""
        raise NotImplementedError

    def write_assets(self, directory: Path) -> dict[str, Any]:
        """Write any files besides the weights to `directory`. Return more keys for model.json."""
        return {}

    @classmethod
    def from_description(
        cls,
        settings: TrainSettings,
        card: ModelCard,
        *,
        description: dict[str, Any],
        directory: Path,
    ) -> Self:
        """Build the model, with untrained networks, from model.json and the files beside it."""
        return cls(settings, card)

    def get_signature(self) -> ServingSignature:
        """Return the inputs, outputs and parameters of `serve_request`, for MLflow."""
        raise NotImplementedError

    def serve_request(
        self, arrays: dict[str, np.ndarray], **parameters: Any
    ) -> dict[str, np.ndarray]:
        """Compute the outputs of one MLflow request from its input `arrays`."""
        raise NotImplementedError

    @property
    def bank_records(self) -> list[ClipRecord]:
        """The clips of the example bank."""
        return []

    def estimate_bank_bytes(self) -> int:
        """Return the memory that the loaded example bank needs."""
        return 0

    def with_evaluation_bank(
        self, settings: EvaluateSettings, dataset: Dataset, records: list[ClipRecord] | None
    ) -> Self:
        """Return the model with `settings.examples.k`, and with `records` of `dataset` as its bank.

        None keeps the model's own bank. New records are not encoded until `publish_bank`.
        """
        require(
            not (settings.examples.k or settings.classes.bank),
            "examples.k and classes.bank: this model uses no examples.",
        )
        return self

    def publish_bank(self, executor: LocalExecutor, directory: Path, is_encoded: bool) -> None:
        """Write the bank's motion features to `directory`, which every node reads, and use them.

        `is_encoded` says that the bank holds features already, so that it is only copied, in this
        process. `directory` is removed when `executor` closes.
        """


@dataclass
class SingleNetworkModel(TrainedModel):
    """A model whose only state is the network that `build_network` returns."""

    def __post_init__(self) -> None:
        self.network: Any = self.build_network()

    def build_network(self) -> nn.Module:
        """Return an untrained network for `self.settings`."""
        raise NotImplementedError

    def get_networks(self) -> dict[str, nn.Module]:
        return {"network": self.network}
