"""A trained example-guided model: a motion predictor, its frame codec and its example bank."""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import nn

from vpeg_dist.config.schema import EvaluateSettings, TrainSettings
from vpeg_dist.data.dataset import ClipRecord, Dataset, read_clip
from vpeg_dist.data.missing_joints import mask_missing_joints
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.families.input_validation import validate_served_count
from vpeg_dist.families.model import ModelCard, ServingSignature
from vpeg_dist.families.video.inference.builders import (
    build_catalog,
    build_forecaster,
    build_inference_predictor,
)
from vpeg_dist.families.video.inference.codec import FrameCodec, to_feature_clip
from vpeg_dist.families.video.inference.examples import describe_examples
from vpeg_dist.families.video.inference.forecast import Forecaster, ForecastRequest
from vpeg_dist.families.video.inference.model import Prediction, PredictionRequest, VideoModel
from vpeg_dist.families.video.inference.request_validation import broadcast_names
from vpeg_dist.families.video.networks.disentangler import build_disentangler
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.families.video.predictors.base import MotionPredictor, PredictorDimensions
from vpeg_dist.retrieval.bank import ExampleBank, ShardedBank
from vpeg_dist.retrieval.catalog import BankCatalog
from vpeg_dist.retrieval.geometry import compute_coordinate_frame
from vpeg_dist.storage.files import remove_directory
from vpeg_dist.utils.errors import require, require_choice

if TYPE_CHECKING:
    from vpeg_dist.training.executor import LocalExecutor

CLIPS_PER_BATCH = 64
MAX_SERVED_QUERY_COUNT = 50_000
MAX_EMBEDDED_BANK_BYTES = 1 << 30
BANK_DIRECTORY_NAME = "bank"


@dataclass
class GuidedVideoModel(VideoModel):
    """Predict motion features from retrieved examples, and decode them if there is a `codec`."""

    dimensions: PredictorDimensions
    predictor: MotionPredictor
    codec: FrameCodec | None
    catalog: BankCatalog

    @cached_property
    def bank(self) -> ShardedBank:
        """The example bank, loaded into this process."""
        return ShardedBank.load_in_process(self.catalog)

    @property
    def bank_records(self) -> list[ClipRecord]:
        return self.catalog.records

    def estimate_bank_bytes(self) -> int:
        return self.catalog.estimate_bytes(self.dimensions.joint_count)

    def get_networks(self) -> dict[str, nn.Module]:
        networks: dict[str, nn.Module] = {"predictor": self.predictor}
        if self.codec is not None:
            networks["disentangler"] = self.codec.disentangler
        return networks

    def write_assets(self, directory: Path) -> dict[str, Any]:
        """Copy the bank to `directory`, or reference it if it exceeds `MAX_EMBEDDED_BANK_BYTES`."""
        bank_directory = self.catalog.directory
        records = self.catalog.records
        if sum(record.size for record in records) <= MAX_EMBEDDED_BANK_BYTES:
            clips = (read_clip(bank_directory, record) for record in records)
            dataset = write_dataset(directory / BANK_DIRECTORY_NAME, clips)
            reference: dict[str, Any] = {"uri": BANK_DIRECTORY_NAME, "clips": None}
        else:
            dataset = Dataset(bank_directory)
            reference = {"uri": str(bank_directory), "clips": [record.name for record in records]}
        reference["fingerprint"] = dataset.fingerprint
        return {"shape": self.dimensions.to_stored(), "bank": reference}

    @classmethod
    def from_description(
        cls,
        settings: TrainSettings,
        card: ModelCard,
        *,
        description: dict[str, Any],
        directory: Path,
    ) -> Self:
        dimensions = PredictorDimensions.from_stored(description["shape"])
        codec = None
        if settings.features.kind == "learnt":
            codec = FrameCodec(build_disentangler(card.input_shape, settings.features))
        reference = description["bank"]
        is_embedded = reference["clips"] is None
        dataset = Dataset(directory / BANK_DIRECTORY_NAME if is_embedded else reference["uri"])
        require(
            dataset.fingerprint == reference["fingerprint"],
            f"The bank {dataset.directory} has changed: its fingerprint is {dataset.fingerprint}; "
            f"expected {reference['fingerprint']}.",
        )
        clip_names = set(reference["clips"] or ())
        records = [
            record for record in dataset.records if not clip_names or record.name in clip_names
        ]
        catalog = build_catalog(
            settings, directory=dataset.directory, records=records, skeleton=card.skeleton
        )
        return cls(
            settings=settings,
            card=card,
            dimensions=dimensions,
            predictor=build_inference_predictor(settings, dimensions),
            codec=codec,
            catalog=catalog,
        )

    def get_signature(self) -> ServingSignature:
        signature = super().get_signature()
        pose_shape = [self.dimensions.joint_count, self.dimensions.coordinate_count]
        signature.outputs["keypoints"] = [-1, -1, -1, *pose_shape]
        return signature

    def with_examples(
        self, data: str | Path, classes: Sequence[str] | None = None, split: str = "train"
    ) -> Self:
        """Return this model with a new bank. The weights are unchanged.

        Args:
            data: The directory of a prepared dataset.
            classes: The classes to include. The default is all of them.
            split: `train` or `test`.
        """
        dataset = Dataset(data)
        self.validate_dataset(dataset)
        require_choice("split", split, ("train", "test"))
        requested_classes = [classes] if isinstance(classes, str) else classes
        selected_classes = dataset.resolve_classes("classes", requested_classes)
        records = dataset.select_records(split, selected_classes)
        catalog = self._build_catalog(dataset, records)  # Rejects an empty bank before encoding.
        temporary_directory = tempfile.TemporaryDirectory(prefix="vpeg-bank-")
        clips = (to_feature_clip(dataset.read_clip(record), self.codec) for record in records)
        features = write_dataset(Path(temporary_directory.name) / BANK_DIRECTORY_NAME, clips)
        return replace(
            self,
            catalog=replace(catalog, directory=features.directory, records=features.records),
            temporary_directory=temporary_directory,
        )

    def with_example_count(self, example_count: int) -> Self:
        """Return this model retrieving `example_count` examples, if its predictor supports that."""
        name = self.settings.predictor
        require(
            PREDICTORS.get_entry(name).load_class().supports_variable_example_count,
            f"examples.k: cannot be {example_count}, because the weights of the predictor "
            f"'{name}' are fixed to examples.k={self.dimensions.example_count}.",
        )
        predictor = copy.copy(self.predictor)
        predictor.example_count = example_count
        return replace(self, predictor=predictor)

    def with_evaluation_bank(
        self, settings: EvaluateSettings, dataset: Dataset, records: list[ClipRecord] | None
    ) -> Self:
        model = self
        example_count = settings.examples.k
        if example_count is not None and example_count != self.dimensions.example_count:
            model = model.with_example_count(example_count)
        if records is not None:
            model = replace(model, catalog=self._build_catalog(dataset, records))
        return model

    def publish_bank(self, executor: LocalExecutor, directory: Path, is_encoded: bool) -> None:
        # Imported here so that prediction does not depend on the training packages.
        from vpeg_dist.families.video.encoding import encode_dataset
        from vpeg_dist.training.executor import LocalExecutor

        features = encode_dataset(
            executor=LocalExecutor() if is_encoded else executor,
            codec=None if is_encoded else self.codec,
            directory=self.catalog.directory,
            records=self.catalog.records,
            output_directory=directory,
        )
        executor.callback(remove_directory, directory)
        self.catalog = replace(self.catalog, directory=features.directory, records=features.records)

    def create_forecaster(self, bank: ExampleBank | None) -> Forecaster:
        """Return a forecaster that runs this model's predictor on examples from `bank`."""
        return build_forecaster(
            self.settings, predictor=self.predictor, bank=bank, classes=self.card.classes
        )

    def _build_catalog(self, dataset: Dataset, records: list[ClipRecord]) -> BankCatalog:
        return build_catalog(
            self.settings, directory=dataset.directory, records=records, skeleton=self.card.skeleton
        )

    def _validate_served_work(self, request: PredictionRequest) -> None:
        super()._validate_served_work(request)
        # Every sample has its own query after the first segment.
        later_segment_count = (request.horizon - 1) // self.dimensions.segment_length
        validate_served_count(
            f"queries (1 per clip, and 1 per sample for each further "
            f"{self.dimensions.segment_length} frames of horizon)",
            len(request.clips) * (1 + request.sample_count * later_segment_count),
            MAX_SERVED_QUERY_COUNT,
        )

    def _validate_labels(self, labels: list[str | None]) -> None:
        """Raise `VpegError` for an unknown label, or for one that retrieval needs in the bank."""
        bank_labels = self.catalog.labels
        searches_by_class = self.predictor.example_count and self.catalog.examples.same_class
        for label in filter(None, dict.fromkeys(labels)):
            require_choice("labels", label, sorted({*bank_labels, *self.card.classes}))
            require(
                label in bank_labels or not searches_by_class,
                f"labels: the example bank has no clips of '{label}', only of "
                f"{', '.join(bank_labels)}. Use a bank that has that class, or omit the label to "
                "search the whole bank.",
            )

    def _predict_clips(self, request: PredictionRequest) -> Prediction:
        clips = request.clips
        labels = broadcast_names("labels", request.labels, len(clips))
        sources = broadcast_names("sources", request.sources, len(clips))
        self._validate_labels(labels)
        past = self._encode_context(request)

        example_count = self.predictor.example_count
        forecaster = self.create_forecaster(self.bank if example_count else None)
        output_shape = (len(clips), request.sample_count, request.horizon)
        keypoints = np.empty((*output_shape, *past.shape[2:]), np.float32)
        entries = np.empty((len(clips), example_count), int)
        distances = np.empty(entries.shape, np.float32)
        for start in range(0, len(clips), CLIPS_PER_BATCH):
            rows = slice(start, start + CLIPS_PER_BATCH)
            batch = ForecastRequest(
                past=past[rows],
                noise_keys=start + np.arange(len(past[rows])),
                labels=labels[rows],
                sources=sources[rows],
            )
            examples = forecaster.predict_motion(
                batch,
                horizon=request.horizon,
                sample_count=request.sample_count,
                seed=request.seed,
                output=keypoints[rows],
            ).examples
            if examples is not None:
                entries[rows] = examples.entries
                distances[rows] = examples.distances
        return Prediction(
            frames=self._decode_futures(clips, past, keypoints),
            keypoints=keypoints,
            examples=describe_examples(self.catalog, entries, distances),
        )

    def _encode_context(self, request: PredictionRequest) -> np.ndarray:
        """Return the motion features [B, M, J, D] of the clips, each of which must have a scale."""
        if self.codec is None:
            past: np.ndarray = np.empty(request.clips.shape, np.float32)
            for index, track in enumerate(request.inputs):
                past[index] = mask_missing_joints(track)[-past.shape[1] :]
        else:
            past = np.stack([self.codec.encode_frames(clip) for clip in request.clips])
        units = compute_coordinate_frame(past, self.settings.motion).unit
        invalid_indices = np.flatnonzero(np.isnan(units)).tolist()
        require(
            not invalid_indices,
            f"{self.input_name}: the clips at indices {invalid_indices[:10]} have too few distinct "
            "joints to define a coordinate frame.",
        )
        return past

    def _decode_futures(
        self, clips: np.ndarray, past: np.ndarray, keypoints: np.ndarray
    ) -> np.ndarray | None:
        """Render `keypoints` from the last frame of `clips`, whose features end `past`."""
        if self.codec is None:
            return None
        frames = np.empty((*keypoints.shape[:3], *clips.shape[2:]), np.uint8)
        for index, samples in enumerate(keypoints):
            self.codec.decode_into_array(
                clips[index, -1], past[index, -1], samples, output=frames[index]
            )
        return frames
