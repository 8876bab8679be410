"""Chunked inference with a baseline that predicts pixels directly."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vpeg_dist.families.video.baselines.base import FramePredictor
from vpeg_dist.families.video.inference.codec import scale_chunk_size, to_uint8_frames
from vpeg_dist.families.video.networks.disentangler import to_images
from vpeg_dist.nn.noise import NoiseStream

CPU_PIXELS_PER_CHUNK = 1 << 17


@torch.inference_mode()
def sample_future_frames(
    predictor: FramePredictor,
    past: np.ndarray,
    *,
    noise_keys: np.ndarray,
    horizon: int,
    sample_count: int,
    seed: int,
) -> Iterator[Tensor]:
    """Yield each clip's future frames [P, horizon, S, S, C], quantized to 256 levels in [0, 1].

    Args:
        predictor: The trained network.
        past: The uint8 context frames [B, M, S, S, C].
        noise_keys: Selects each clip's noise stream [B].
        horizon: The number of frames to predict.
        sample_count: P, for a stochastic `predictor`. Otherwise P is 1.
        seed: The seed of the noise.
    """
    device = next(predictor.parameters()).device
    distinct_count = sample_count if predictor.is_stochastic else 1
    pixel_count = scale_chunk_size(CPU_PIXELS_PER_CHUNK, device)
    chunk_length = max(1, pixel_count // (distinct_count * past.shape[2] * past.shape[3]))
    frame_chunks = torch.tensor(past, device=device).split(chunk_length)
    key_chunks = torch.tensor(noise_keys, device=device).split(chunk_length)
    for frames, keys in zip(frame_chunks, key_chunks, strict=True):
        noise = NoiseStream(seed, keys)
        images = predictor.sample_frames(to_images(frames), horizon, distinct_count, noise)
        quantized = (images.clamp(0, 1) * 255).round_().div_(255).movedim(2, -1)
        yield from quantized.unflatten(0, (-1, distinct_count))


@torch.inference_mode()
def predict_uint8_frames(
    predictor: FramePredictor, past: np.ndarray, *, horizon: int, sample_count: int, seed: int
) -> np.ndarray:
    """Return the futures [B, sample_count, horizon, S, S, C] of the uint8 context frames `past`.

    The noise is that of `sample_future_frames`, with each clip's index as its key. Only one time
    step of one chunk of samples is held as floats.
    """
    device = next(predictor.parameters()).device
    distinct_count = sample_count if predictor.is_stochastic else 1
    pixel_count = scale_chunk_size(CPU_PIXELS_PER_CHUNK, device)
    max_row_count = max(1, pixel_count // (past.shape[2] * past.shape[3]))
    clips_per_chunk = max(1, max_row_count // distinct_count)
    samples_per_chunk = min(max_row_count, distinct_count)
    output = np.empty((len(past), sample_count, horizon, *past.shape[2:]), np.uint8)
    for first_clip in range(0, len(past), clips_per_chunk):
        clips = slice(first_clip, first_clip + clips_per_chunk)
        images = to_images(torch.tensor(np.ascontiguousarray(past[clips]), device=device))
        clip_count = len(images)
        noise_keys = first_clip + torch.arange(clip_count, device=device)
        noise = NoiseStream(seed, noise_keys).split_streams(distinct_count)
        # A chunk is either all samples of several clips, or some samples of one clip.
        for start in range(0, distinct_count, samples_per_chunk):
            stop = min(start + samples_per_chunk, distinct_count)
            frames = predictor.generate_frames(
                images,
                horizon=horizon,
                sample_count=stop - start,
                noise=noise.select_rows(slice(start, clip_count * stop)),
            )
            samples = slice(start, stop) if predictor.is_stochastic else slice(None)
            for step, frame in enumerate(frames):
                pixels = frame.clamp(0, 1).movedim(1, -1).unflatten(0, (clip_count, -1))
                output[clips, samples, step] = to_uint8_frames(pixels)
    return output
