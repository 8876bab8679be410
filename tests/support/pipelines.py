"""Settings that make training take seconds, and pipelines that run in this process."""

from vpeg_dist.families.pipeline import create_pipeline, ignore_metrics
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.training.executor import LocalExecutor

TINY_OVERRIDES = (
    *("steps=12", "batch=6", "examples.k=6", "samples.n=4", "network.width=16"),
    *("network.depth=1", "precision=fp32", "validation.times=2"),
)
TINY_MNIST_OVERRIDES = (
    *TINY_OVERRIDES,
    *("moving_mnist.train_clips=24", "moving_mnist.train_frames=24", "moving_mnist.test_clips=4"),
    "features.steps=80",
)
SVG_OVERRIDES = ("features.width=4", "features.points=6", "motion.frame=image", "augment.rotate=0")


def build_pipeline(
    dataset,
    workspace,
    *overrides,
    recipe="penn_keypoints",
    executor=None,
    on_metrics=ignore_metrics,
):
    """Return the pipeline of `recipe` with `TINY_OVERRIDES`, and then `overrides`, applied."""
    arguments = [recipe, f"data={dataset.directory}", *TINY_OVERRIDES, *overrides]
    return create_pipeline(
        parse_train_arguments(arguments),
        dataset,
        executor=executor or LocalExecutor(),
        workspace=workspace,
        on_metrics=on_metrics,
    )
