"""A complete model family in one module: linear regression of each pose on the previous one."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from vpeg_dist.config.fields import Settings, define_setting
from vpeg_dist.config.protocols import Objective
from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.evaluation.report import build_metrics_table
from vpeg_dist.families.base import Family
from vpeg_dist.families.model import ServingSignature, SingleNetworkModel
from vpeg_dist.families.pipeline import SingleNetworkPipeline
from vpeg_dist.families.registry import FAMILIES
from vpeg_dist.storage.versions import StageVersion
from vpeg_dist.training.task import SingleNetworkTask

VERSION = StageVersion("linear")


@dataclass
class LinearSettings(Settings):
    bias: bool = define_setting(False, "Add a constant term.")


@dataclass
class LinearTrainSettings(TrainSettings):
    linear: LinearSettings = field(default_factory=LinearSettings)


class LinearTask(SingleNetworkTask):
    def __init__(self, settings, optimizer_settings):
        super().__init__(nn.Linear(2, 2, settings.bias), optimizer_settings)
        self.loss_weights = {"error": 1.0}

    def forward(self, batch, context):
        previous, current = batch["clip"].unbind(1)
        is_visible = ~(previous + current).isnan()
        errors = (self.network(previous.nan_to_num()) - current.nan_to_num()).abs()
        return {"error": (errors * is_visible).mean((1, 2))}


class LinearModel(SingleNetworkModel):
    def build_network(self):
        return nn.Linear(2, 2, self.settings.linear.bias)

    @torch.no_grad()
    def predict(self, poses):
        return self.network(torch.tensor(poses, device=self.device)).cpu().numpy()

    def get_signature(self):
        return ServingSignature({"poses": [-1, -1, 2]}, {"poses": [-1, -1, 2]}, {})

    def serve_request(self, arrays, **parameters):
        return {"poses": self.predict(arrays["poses"])}


class LinearPipeline(SingleNetworkPipeline):
    task_class = LinearTask
    version = VERSION

    @staticmethod
    def compute_validation_metrics(model, clips):
        errors = [model.predict(clip.keypoints[:-1]) - clip.keypoints[1:] for clip in clips]
        return {"error": float(np.nanmean(np.abs(np.concatenate(errors))))}


class LinearFamily(Family):
    settings_class = LinearTrainSettings

    def get_objective(self, settings):
        return Objective("next-pose", "error", higher_is_better=False)

    def get_window_length(self, settings):
        return 2

    def get_stage_versions(self, settings):
        return [VERSION]

    def get_pipeline_class(self, settings):
        return LinearPipeline

    def get_model_class(self, settings):
        return LinearModel

    def evaluate_model(self, model, context):
        clips = map(context.dataset.read_clip, context.test_records)
        metrics = {"test/error": LinearPipeline.compute_validation_metrics(model, clips)["error"]}
        return {
            "predictor": "linear",
            "protocol": context.protocol_name,
            "metrics": metrics,
            "table": build_metrics_table(metrics, {"error": "mean absolute error"}, "linear"),
            "facts": [f"{len(context.test_records)} test clips."],
        }


FAMILIES.add_entry("linear", LinearFamily)
