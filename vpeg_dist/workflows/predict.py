"""`vpeg predict`: read clips from a file, and write their predicted futures to another."""

import shutil
import tempfile
from collections import deque
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np

from vpeg_dist.config.importers import KeypointSettings, VideoSettings
from vpeg_dist.config.schema import PredictSettings
from vpeg_dist.data.arrays import load_array
from vpeg_dist.data.dataset import MANIFEST_NAME
from vpeg_dist.data.importing import import_dataset
from vpeg_dist.data.media.encoding import write_mp4
from vpeg_dist.data.media.frames import read_frames
from vpeg_dist.data.missing_joints import mask_missing_joints
from vpeg_dist.families.video.evaluation.images import (
    FRAME_DURATION_MS,
    CaptionedClip,
    draw_skeletons,
    render_animation,
    save_animation,
    save_filmstrip,
)
from vpeg_dist.families.video.inference.guided_model import GuidedVideoModel
from vpeg_dist.families.video.inference.model import Prediction, VideoModel
from vpeg_dist.storage.files import open_atomically, resolve_path
from vpeg_dist.tracking.loading import load_model
from vpeg_dist.utils.errors import VpegError, require, require_choice

MAX_DRAWN_COUNT = 8  # Of clips in an image, and of samples of each clip.
ARRAY_SUFFIXES = (".npy", ".npz")
OUTPUT_SUFFIXES = (".mp4", ".gif", ".png", *ARRAY_SUFFIXES)


def predict_file(settings: PredictSettings) -> None:
    """Predict from `settings.input`, and write `settings.out` in the format of its extension."""
    input_path = Path(str(settings.input))
    output_path = Path(str(settings.out))
    require(input_path.exists(), f"input: {input_path} does not exist.")
    require(
        input_path.resolve() != output_path.resolve(),
        f"out: {output_path} would overwrite the input.",
    )
    require_choice("out's extension", output_path.suffix.lower(), OUTPUT_SUFFIXES)
    model = load_model(str(settings.model))
    if not isinstance(model, VideoModel):
        raise VpegError(f"model: {settings.model} does not predict video. Use it from Python.")
    clips = _read_input_clips(input_path, model, settings.start)
    if settings.bank is not None:
        if not isinstance(model, GuidedVideoModel):
            raise VpegError(f"bank: '{model.settings.predictor}' uses no examples.")
        model = _replace_bank(model, resolve_path(settings.bank), settings.classes)
    takes_frames = model.input_name == "frames"
    prediction = model.predict(
        frames=clips if takes_frames else None,
        keypoints=None if takes_frames else clips,
        horizon=settings.horizon,
        samples=settings.samples.n,
        seed=settings.seed,
        labels=settings.label,
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    if output_path.suffix.lower() in ARRAY_SUFFIXES:
        _write_arrays(output_path, prediction, model.input_name)
    else:
        context = clips[:, -model.settings.resolved_protocol.context :]
        _write_images(output_path, _build_clip_grid(model, context, prediction), context.shape[1])


def _replace_bank(
    model: GuidedVideoModel, source: Path, classes: list[str] | None
) -> GuidedVideoModel:
    """Take examples from a prepared `source`, or import it as the model's training data was."""
    require(source.exists(), f"bank: {source} does not exist.")
    if (source / MANIFEST_NAME).exists():
        return model.with_examples(source, classes)
    settings: KeypointSettings | VideoSettings
    if model.input_name == "frames":
        kind = "videos"
        settings = VideoSettings(source=str(source), test_share=0, **asdict(model.card.framing))
    else:
        kind = "keypoints"
        settings = KeypointSettings(source=str(source), test_share=0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        dataset = import_dataset(kind, settings, Path(temporary_directory) / "bank")
        return model.with_examples(dataset.directory, classes)


def _read_input_clips(path: Path, model: VideoModel, start: int | None) -> np.ndarray:
    """Return clips [B, T, ...] that end with the context: from `start`, or the last frames.

    A video is resampled to the model's frame rate, and `start` counts the resampled frames.
    """
    context_length = model.settings.resolved_protocol.context
    input_shape = model.card.input_shape
    takes_frames = model.input_name == "frames"
    rate_description = ""
    stop = None if start is None else start + context_length
    if path.suffix.lower() in ARRAY_SUFFIXES:
        array = load_array(path, model.input_name)
        if takes_frames and input_shape[-1] == 1 and list(array.shape[-2:]) == input_shape[:2]:
            array = array[..., None]  # Grey frames are often saved without a channel axis.
        clips = array[None] if array.ndim == len(input_shape) + 1 else array
        if list(clips.shape[2:]) != input_shape or clips.dtype.kind not in "fiu":
            return clips  # `predict` refuses it, and names the expected shape or dtype.
        if not takes_frames:  # As in an import, every frame is evidence of a placeholder.
            clips = mask_missing_joints(clips)
        frame_count = clips.shape[1]
        clips = clips[:, :stop]
    else:
        require(takes_frames, "input: this model predicts from keypoints, in a .npy or .npz file.")
        numbered_frames = islice(enumerate(read_frames(path, model.card.framing), 1), stop)
        frame_numbers, frames = zip(*deque(numbered_frames, context_length), strict=True)
        frame_count = frame_numbers[-1]
        clips = np.stack(frames)[None]
        if model.card.framing.fps and path.is_file():
            rate_description = f" at the model's frame rate of {model.card.framing.fps:g} fps"
    required_count = stop or context_length
    require(
        frame_count >= required_count,
        f"input: {path} has {frame_count} frames, and {required_count} are needed"
        f"{rate_description}.",
    )
    return clips


def _write_arrays(path: Path, prediction: Prediction, input_name: str) -> None:
    """Write every array of `prediction` as .npz, or only the array `input_name` as .npy."""
    arrays = prediction.to_arrays()
    with open_atomically(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, arrays[input_name])
        else:
            np.savez_compressed(file, allow_pickle=False, **arrays)


def _build_clip_grid(
    model: VideoModel, context: np.ndarray, prediction: Prediction
) -> list[list[CaptionedClip]]:
    """Return a row for each input clip, holding its `context` followed by each sample."""
    futures = prediction.to_arrays()[model.input_name][:MAX_DRAWN_COUNT, :MAX_DRAWN_COUNT]
    grid = []
    for past, samples in zip(context[:MAX_DRAWN_COUNT], futures, strict=True):
        clips = np.stack([np.concatenate([past, sample]) for sample in samples])
        if prediction.frames is None:
            clips = draw_skeletons(clips, model.card.skeleton.bones)
        grid.append(
            [CaptionedClip(f"sample {number}", clip) for number, clip in enumerate(clips, 1)]
        )
    return grid


def _write_images(path: Path, grid: list[list[CaptionedClip]], context_length: int) -> None:
    """Write `grid` as a video, a GIF or a filmstrip, according to the extension of `path`."""
    suffix = path.suffix.lower()
    with tempfile.TemporaryDirectory(prefix="vpeg-images-") as temporary_directory:
        encoded_path = Path(temporary_directory) / f"futures{suffix}"
        if suffix == ".mp4":
            frames = np.stack(render_animation(grid, context_length))
            write_mp4(encoded_path, frames, 1000 / FRAME_DURATION_MS)
        elif suffix == ".gif":
            save_animation(encoded_path, grid, context_length)
        else:
            save_filmstrip(encoded_path, [clip for row in grid for clip in row], context_length)
        with encoded_path.open("rb") as reader, open_atomically(path) as writer:
            shutil.copyfileobj(reader, writer)
