"""Pose datasets of a given composition, and in-process scoring."""

import numpy as np

from support.datasets import generate_pose_track
from vpeg_dist.data.clip import Clip
from vpeg_dist.data.writer import write_dataset
from vpeg_dist.families.base import EvaluationContext


def build_pose_clips(label, split, clip_count, frame_count=30, visible_joint_count=13):
    """Return clips that are each their own source, with all but the first joints unknown."""
    clips = []
    for index in range(clip_count):
        name = f"{label}-{split}-{frame_count}-{index}"
        track = generate_pose_track(label, np.random.default_rng(list(name.encode())), frame_count)
        track[:, visible_joint_count:] = np.nan
        clips.append(Clip(name=name, label=label, split=split, source=name, keypoints=track))
    return clips


def write_pose_dataset(directory, *groups):
    """Write the clips of `groups`, each a tuple of the arguments of `build_pose_clips`."""
    clips = [clip for group in groups for clip in build_pose_clips(*group)]
    return write_dataset(directory / "data", clips)


def score_pipeline(pipeline):
    """Train the model of `pipeline`, and return its family's part of result.json."""
    context = EvaluationContext(
        executor=pipeline.executor,
        workspace=pipeline.workspace,
        dataset=pipeline.dataset,
        test_records=pipeline.clips.test,
        settings=pipeline.settings,
        protocol_name=pipeline.settings.resolved_protocol.name,
        image_directory=pipeline.workspace / "pictures",
        sample_count=2,
    )
    return pipeline.family.evaluate_model(pipeline.train_model(), context)
