"""Validation of the video family's training stages. It runs on rank 0."""

from dataclasses import dataclass
from pathlib import Path

import torch

from vpeg_dist.config.protocols import DEFAULT_SAMPLE_COUNT
from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.dataset import ClipRecord, read_clip
from vpeg_dist.families.video.evaluation.methods import (
    ForecastMethod,
    FrameMethod,
    PredictionMethod,
)
from vpeg_dist.families.video.evaluation.metrics import compute_psnr
from vpeg_dist.families.video.evaluation.scoring import WINDOW_LIMIT_METRIC, VideoEvaluator
from vpeg_dist.families.video.inference.builders import build_forecaster
from vpeg_dist.families.video.inference.codec import FrameCodec
from vpeg_dist.families.video.tasks.disentangling import DisentanglingTask
from vpeg_dist.families.video.tasks.pixel_prediction import PixelPredictionTask
from vpeg_dist.families.video.tasks.prediction import PredictionTask
from vpeg_dist.retrieval.bank import ExampleBank
from vpeg_dist.training.loaders import FramePairLoader
from vpeg_dist.training.task import Task

PAIR_BATCH_SIZE = 16


@torch.no_grad()
def validate_disentangler(loader: FramePairLoader, task: DisentanglingTask) -> dict[str, float]:
    """Return the mean PSNR of the frames of `loader`, reconstructed from their own keypoints."""
    device = next(task.parameters()).device
    squared_errors = [
        task({"pair": batch["pair"].to(device)})["reconstruction"]
        for batch in loader.get_validation_batches(PAIR_BATCH_SIZE)
    ]
    return {"psnr": compute_psnr(torch.cat(squared_errors)).mean().item()} if squared_errors else {}


@dataclass(kw_only=True)
class PredictorValidator[T: Task]:
    """Scores a task's predictor on `records` under the protocol, always with the same noise."""

    settings: TrainSettings
    directory: Path
    records: list[ClipRecord]
    codec: FrameCodec | None = None

    def build_method(self, task: T) -> PredictionMethod:
        """Wrap the predictor that `task` is training."""
        raise NotImplementedError

    def __call__(self, task: T) -> dict[str, float]:
        clip_lengths = [record.length for record in self.records]
        protocol = self.settings.resolved_protocol.to_validation_protocol(clip_lengths)
        evaluator = VideoEvaluator(
            protocol=protocol,
            methods={"val": self.build_method(task)},
            codec=self.codec,
            sample_count=DEFAULT_SAMPLE_COUNT,
            seed=0,
        )
        evaluator.move_to_device(next(task.parameters()).device)
        scores = evaluator.score_clips(read_clip(self.directory, record) for record in self.records)
        metrics = scores.compute_metrics()
        if protocol.count_capped_clips(clip_lengths):
            metrics[WINDOW_LIMIT_METRIC] = protocol.max_clip_window_count
        return {name.removeprefix("val/"): value for name, value in metrics.items()}


@dataclass(kw_only=True)
class MotionPredictorValidator(PredictorValidator[PredictionTask]):
    """Validates a predictor of motion features, with examples from `bank`."""

    bank: ExampleBank | None
    classes: list[str]

    def build_method(self, task: PredictionTask) -> PredictionMethod:
        predictor = task.get_inference_predictor()
        return ForecastMethod(
            build_forecaster(self.settings, predictor, bank=self.bank, classes=self.classes)
        )


class PixelPredictorValidator(PredictorValidator[PixelPredictionTask]):
    """Validates a predictor of pixels."""

    def build_method(self, task: PixelPredictionTask) -> PredictionMethod:
        return FrameMethod(task.predictor)
