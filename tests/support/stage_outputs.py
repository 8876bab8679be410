"""Seeded summaries of every stage's output, and the versions that they were recorded under.

`make stage-outputs` runs this module to record the summaries again. It keeps any summary whose
version is unchanged, so it cannot hide a change of output.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import vpeg_dist
from support.datasets import generate_pose_track, write_penn_source, write_video
from support.energy import generate_traffic_table, to_feet
from support.format_1 import (
    FIXTURE_DIRECTORY,
    extract_archive,
    read_cases,
    select_stage_metrics,
    train_case,
)
from vpeg_dist.families.driving import family as driving
from vpeg_dist.families.shapes import family as shapes
from vpeg_dist.families.video import versions as video
from vpeg_dist.families.video.family import VideoFamily
from vpeg_dist.families.video.settings_validation import is_pixel_predictor
from vpeg_dist.storage.hashing import compute_digest
from vpeg_dist.storage.versions import IMPORT_VERSION, PIPELINE_VERSION, TRAINER_VERSION
from vpeg_dist.storage.workspace import get_workspace
from vpeg_dist.training.checkpoints import read_history

SNAPSHOT_PATH = FIXTURE_DIRECTORY / "stage_outputs.json"
IMPORTED_KINDS = ("moving_mnist", "penn_action", "videos", "keypoints", "shapes", "ngsim")
EVALUATION_VERSIONS = {
    **dict.fromkeys(("energy_critic", "warp", "sv2p"), VideoFamily.evaluation_version),
    **dict.fromkeys(("gpointnet", "ebif"), shapes.ShapeFamily.evaluation_version),
    "ebioc_mlp": driving.DrivingFamily.evaluation_version,
}
NETWORK_VERSIONS = {
    "gpointnet": shapes.POINTNET_VERSION,
    "ebif": shapes.IMPLICIT_VERSION,
    "ebioc": driving.DRIVING_VERSION,
}


def build_summary(versions, values):
    return {"version": " ".join(version.key for version in versions), "values": values}


def summarize_weights(stage_directory):
    weights = load_file(stage_directory / "weights.safetensors").values()
    return {"weight_norm": float(torch.cat([tensor.flatten() for tensor in weights]).norm())}


def summarize_clips(clips):
    """Return a digest of the clips' metadata as a key, and position-weighted means of arrays."""
    clips = list(clips)
    metadata = [(clip.name, clip.label, clip.split, clip.source, len(clip)) for clip in clips]
    values = np.concatenate([array.ravel() for clip in clips for array in clip.arrays.values()])
    weights = np.random.default_rng(0).random(len(values)) ** 8
    return {
        f"clip_count {compute_digest(metadata)}": len(clips),
        "weighted_mean": float(np.average(np.nan_to_num(values), weights=weights)),
        "nan_count": int(np.isnan(values).sum()),
    }


def summarize_training(name, archive_directory, directory):
    """Train the case `name` from step 0, and summarize each of its stages."""
    pipeline, model, history = train_case(name, archive_directory, directory)
    versions = [TRAINER_VERSION, PIPELINE_VERSION]
    summaries = {}
    if pipeline.settings.task != "video":
        versions.append(NETWORK_VERSIONS[pipeline.settings.task])
    elif is_pixel_predictor(pipeline.settings):
        versions.append(video.PIXEL_PREDICTOR_VERSION)
    else:
        if pipeline.disentangler_stage is not None:
            versions.append(video.DISENTANGLER_VERSION)
            values = select_stage_metrics(history, "disentangler")
            values |= summarize_weights(pipeline.disentangler_stage)
            summaries[f"{name}/disentangler"] = build_summary(versions, values)
            versions.append(video.FEATURES_VERSION)
            summaries[f"{name}/features"] = build_summary(
                versions, summarize_clips(pipeline.features)
            )
        versions.append(video.MOTION_PREDICTOR_VERSION)
    values = select_stage_metrics(history, "predictor")
    values |= summarize_weights(directory / "stages" / model.card.weights)
    return summaries | {f"{name}/predictor": build_summary(versions, values)}


def get_evaluation_arguments(name, archive_directory):
    return (
        f"model={archive_directory / 'cases' / name / 'model'}",
        f"data={archive_directory / 'datasets' / read_cases()[name]['dataset']}",
    )


def select_portable_metrics(name, metrics):
    """Drop the scores of `random` on learned features, whose draws depend on their rounding."""
    if name != "warp":
        return metrics
    return {key: value for key, value in metrics.items() if not key.startswith("random/")}


def summarize_evaluation(name, archive_directory, directory):
    """Score the stored model of the case `name`."""
    metrics = vpeg_dist.evaluate(*get_evaluation_arguments(name, archive_directory))["metrics"]
    metrics = select_portable_metrics(name, metrics)
    return {f"{name}/evaluation": build_summary([EVALUATION_VERSIONS[name]], metrics)}


def summarize_classifier(name, archive_directory, directory):
    """Train the action classifier on the data of the case `name`."""
    arguments = get_evaluation_arguments(name, archive_directory)
    vpeg_dist.evaluate(*arguments, "metrics.action=true", "metrics.action_steps=2")
    [stage_directory] = get_workspace().glob("stages/classifier-*")
    # Its precision follows the hardware, so only the loss at the initial weights is portable.
    values = {"initial_loss": round(read_history(stage_directory)[0]["loss/cross_entropy"], 1)}
    values |= summarize_weights(stage_directory)
    versions = [TRAINER_VERSION, video.CLASSIFIER_VERSION]
    return {f"{name}/classifier": build_summary(versions, values)}


def write_import_source(kind, source):
    """Write a small source for the importer `kind`, and return the arguments that import it."""
    rng = np.random.default_rng(0)
    if kind == "moving_mnist":
        return ("train_clips=4", "test_clips=2", "train_frames=30", "digits=2")
    (source / "class").mkdir(parents=True)
    if kind == "penn_action":
        write_penn_source(source, train_count=1, test_count=1)
    elif kind == "ngsim":
        to_feet(generate_traffic_table(4, 20)).to_csv(source / "road.csv", index=False)
    for index in range(5):
        path = source / "class" / str(index)
        if kind == "videos":
            write_video(
                path.with_suffix(".mkv"), rng.integers(256, size=(6, 32, 48, 3), dtype="u1")
            )
        elif kind == "keypoints":
            np.save(path, generate_pose_track("bow", rng))
        elif kind == "shapes":
            vertices = "".join(f"v {x} {y} {z}\n" for x, y, z in rng.random((4, 3)))
            path.with_suffix(".obj").write_text(f"{vertices}f 1 2 3\nf 2 3 4\n")
    return (f"source={source}", *(["size=16"] if kind == "videos" else []))


def summarize_import(kind, archive_directory, directory):
    """Import a small generated source with the importer `kind`."""
    arguments = write_import_source(kind, directory / "source")
    vpeg_dist.prepare(kind, f"out={directory / 'data'}", *arguments)
    values = summarize_clips(vpeg_dist.read(directory / "data"))
    return {f"{kind}/import": build_summary([IMPORT_VERSION], values)}


# Each function takes its name, the extracted archive and an empty directory.
SUMMARIZERS = [
    *((summarize_training, name) for name in read_cases()),
    *((summarize_evaluation, name) for name in EVALUATION_VERSIONS),
    (summarize_classifier, "anchored"),
    *((summarize_import, kind) for kind in IMPORTED_KINDS),
]


def read_snapshot():
    return json.loads(SNAPSHOT_PATH.read_text())


def main():
    torch.set_num_threads(1)
    snapshot = read_snapshot()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ["VPEG_HOME"] = str(root / "workspace")
        archive_directory = extract_archive(root / "archive")
        for index, (summarize, name) in enumerate(SUMMARIZERS):
            for stage, summary in summarize(name, archive_directory, root / str(index)).items():
                if snapshot.get(stage, {}).get("version") != summary["version"]:
                    snapshot[stage] = summary
    lines = [f"{json.dumps(stage)}: {json.dumps(summary)}" for stage, summary in snapshot.items()]
    SNAPSHOT_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
