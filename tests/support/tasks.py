"""A small prediction task with random inputs."""

import torch

from vpeg_dist.config.networks import NetworkSettings
from vpeg_dist.config.training import AugmentSettings, LossSettings, OptimizerSettings
from vpeg_dist.families.video.predictor_registry import PREDICTORS
from vpeg_dist.families.video.predictors.base import PredictorDimensions
from vpeg_dist.families.video.tasks.prediction import PredictionConfig, PredictionTask

PREDICTOR_NAMES = ["anchored", "paper", "unguided"]  # The predictors that support torch.compile.


def build_task_and_batch(predictor_name):
    """Return a seeded task for `predictor_name` with a discriminator, and a batch of 2 queries."""
    torch.manual_seed(0)
    config = PredictionConfig(
        predictor_class=PREDICTORS.get_entry(predictor_name).load_class(),
        dimensions=PredictorDimensions(
            context_length=2,
            segment_length=3,
            joint_count=3,
            coordinate_count=2,
            example_count=5,
            sample_count=4,
            class_count=1,
        ),
        network=NetworkSettings(width=16, depth=1),
        loss=LossSettings(variance=0.1, discriminator=1, generator=0.1),
        optimizer=OptimizerSettings(),
        augment=AugmentSettings(rotate=10, reflect=True),
        mirror_partners=[0, 2, 1],
    )
    batch = {
        "window": torch.randn(2, 5, 3, 2),
        "examples": torch.randn(2, 5, 5, 3, 2),
        "distances": torch.ones(2, 5),
        "label": torch.ones(2).long(),
    }
    return PredictionTask(config), batch
