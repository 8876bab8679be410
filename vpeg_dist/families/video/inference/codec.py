"""Chunked inference with a trained disentangler, for arrays of any length."""

import numpy as np
import torch
from torch import Tensor

from vpeg_dist.data.clip import Clip
from vpeg_dist.families.video.networks.disentangler import Disentangler, to_images

CPU_PIXELS_PER_CHUNK = 1 << 18  # Small enough to stay in the CPU cache.
GPU_CHUNK_FACTOR = 64


def scale_chunk_size(cpu_chunk_size: int, device: torch.device) -> int:
    """Return `cpu_chunk_size`, multiplied by `GPU_CHUNK_FACTOR` unless `device` is the CPU."""
    return cpu_chunk_size * (1 if device.type == "cpu" else GPU_CHUNK_FACTOR)


class FrameCodec:
    """Encode frames as motion features, and decode predicted features back to frames."""

    def __init__(self, disentangler: Disentangler) -> None:
        self.disentangler = disentangler

    @property
    def device(self) -> torch.device:
        """The device of the disentangler's parameters."""
        return next(self.disentangler.parameters()).device

    def _get_chunk_length(self, frames: np.ndarray) -> int:
        """Return how many frames of the size of `frames` [..., H, W, C] form one chunk."""
        pixel_count = scale_chunk_size(CPU_PIXELS_PER_CHUNK, self.device)
        return max(1, pixel_count // (frames.shape[-3] * frames.shape[-2]))

    @torch.inference_mode()
    def encode_frames(self, frames: np.ndarray) -> np.ndarray:
        """Return the keypoints [T, J, 2] of the uint8 `frames` [T, H, W, C]."""
        tensor = torch.tensor(np.ascontiguousarray(frames), device=self.device)
        chunks = tensor.split(self._get_chunk_length(frames))
        keypoints = [self.disentangler.locate_keypoints(to_images(chunk)) for chunk in chunks]
        return torch.cat(keypoints).cpu().numpy()

    @torch.inference_mode()
    def decode_frames(
        self, frame: np.ndarray, source_keypoints: np.ndarray, target_keypoints: np.ndarray
    ) -> Tensor:
        """Render `frame` with its keypoints moved to each of `target_keypoints`.

        Args:
            frame: The uint8 source frame [H, W, C].
            source_keypoints: The keypoints of `frame` [J, 2].
            target_keypoints: The keypoints of the output frames [..., J, 2].

        Returns:
            Frames [..., H, W, C] in [0, 1], quantized to the 256 levels of uint8 output.
        """
        device = self.device
        image = to_images(torch.tensor(frame, device=device)[None])
        source = torch.tensor(source_keypoints, device=device)[None]
        flat_targets = target_keypoints.reshape(-1, *target_keypoints.shape[-2:])
        targets = torch.tensor(flat_targets, device=device)[None]
        decoded = torch.empty(len(flat_targets), *frame.shape, device=device)
        chunk_length = self._get_chunk_length(frame)
        chunks = zip(targets.split(chunk_length, dim=1), decoded.split(chunk_length), strict=True)
        for target_chunk, output_chunk in chunks:
            images = self.disentangler.decode_frames(image, source, target_chunk)[0].movedim(1, -1)
            torch.div(images.mul_(255).round_(), 255, out=output_chunk)
        return decoded.view(*target_keypoints.shape[:-2], *frame.shape)

    def decode_into_array(
        self,
        frame: np.ndarray,
        source_keypoints: np.ndarray,
        target_keypoints: np.ndarray,
        *,
        output: np.ndarray,
    ) -> None:
        """Write `decode_frames` to the contiguous uint8 `output`, holding one chunk as floats."""
        frame = np.ascontiguousarray(frame)
        targets = target_keypoints.reshape(-1, *target_keypoints.shape[-2:])
        output_frames = output.reshape(-1, *frame.shape, copy=False)
        chunk_length = self._get_chunk_length(frame)
        for start in range(0, len(targets), chunk_length):
            rows = slice(start, start + chunk_length)
            decoded = self.decode_frames(frame, source_keypoints, targets[rows])
            output_frames[rows] = to_uint8_frames(decoded)


def to_uint8_frames(frames: Tensor) -> np.ndarray:
    """Convert float `frames` in [0, 1] to a uint8 array."""
    return (frames * 255).round_().byte().cpu().numpy()


def to_feature_clip(clip: Clip, codec: FrameCodec | None) -> Clip:
    """Return `clip` with motion features only: those of `codec`, or else the clip's keypoints."""
    keypoints = clip.keypoints if codec is None else codec.encode_frames(clip.arrays["frames"])
    return Clip(
        name=clip.name, label=clip.label, split=clip.split, source=clip.source, keypoints=keypoints
    )
