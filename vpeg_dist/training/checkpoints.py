"""Checkpoints and the metrics history in a training job's directory."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from vpeg_dist.storage.files import read_json, read_optional_bytes, write_atomically
from vpeg_dist.utils.errors import require

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RETAINED_CHECKPOINT_COUNT = 2
HISTORY_NAME = "history.json"
METADATA_KEY = "about"  # The stored name of the uint8 tensor that holds the JSON metadata.

MetricsRecord = dict[str, float]  # The key "step", and the metrics recorded at that step.


@dataclass
class Checkpoint:
    """A loaded checkpoint: its file, `Trainer.export_state()`, and the records up to its step."""

    path: Path
    state: dict[str, Tensor]
    history: list[MetricsRecord]

    @property
    def step(self) -> int:
        """The number of completed training steps."""
        return int(self.state["step"])


def read_history(directory: Path) -> list[MetricsRecord]:
    """Return the records written to `directory` so far."""
    history: list[MetricsRecord] = read_json(directory / HISTORY_NAME, [])
    return history


def save_checkpoint(
    directory: Path, state: dict[str, Tensor], history: list[MetricsRecord]
) -> None:
    """Write a checkpoint named by its step and checksum, then delete the superseded ones."""
    step = int(state["step"])
    metadata = json.dumps({"format_version": FORMAT_VERSION, "history": history}).encode()
    tensors = {key: tensor.contiguous() for key, tensor in state.items()}
    tensors[METADATA_KEY] = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
    content = save(tensors)
    file_name = f"checkpoint-{step:010d}-{_compute_checksum(content)}.safetensors"
    write_atomically(directory / file_name, content)
    # Checkpoints of later steps are damaged, or training would have resumed from them, so they
    # do not count towards RETAINED_CHECKPOINT_COUNT.
    other_paths = [path for path in list_checkpoints(directory) if path.name != file_name]
    same_step_paths = [path for path in other_paths if _parse_step(path) == step]
    earlier_paths = [path for path in other_paths if _parse_step(path) < step]
    for path in same_step_paths + earlier_paths[RETAINED_CHECKPOINT_COUNT - 1 :]:
        path.unlink(missing_ok=True)


def load_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the newest checkpoint in `directory` that matches its checksum, or None."""
    for path in list_checkpoints(directory):
        content = read_optional_bytes(path)
        if content is None:  # Deleted after the listing.
            continue
        checksum = _compute_checksum(content)
        if not path.stem.endswith(checksum):
            logger.warning(
                "Skipping damaged checkpoint %s: its checksum %s does not match its file name.",
                path,
                checksum,
            )
            continue
        state = load(content)
        metadata = json.loads(state.pop(METADATA_KEY).numpy().tobytes())
        require(
            metadata["format_version"] == FORMAT_VERSION,
            f"{path} has format version {metadata['format_version']}, expected {FORMAT_VERSION}. "
            "Upgrade vpeg-dist.",
        )
        return Checkpoint(path, state, metadata["history"])
    return None


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint files in `directory`, in descending order of step."""
    paths = directory.glob("checkpoint-*.safetensors")
    return sorted(paths, key=lambda path: path.name, reverse=True)


def _parse_step(checkpoint_path: Path) -> int:
    return int(checkpoint_path.name.split("-")[1])


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
