"""Example-guided video prediction at scale.

Each function imports its implementation when it is called, so that the command line and Ray's index
actors start without torch or MLflow.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vpeg_dist.utils.errors import VpegError

if TYPE_CHECKING:
    from vpeg_dist.data.clip import Clip

__version__ = "0.1.0"
__all__ = [
    "VpegError",
    "evaluate",
    "holdout",
    "load",
    "prepare",
    "promote",
    "read",
    "search",
    "train",
]

# MLflow sends telemetry, and its AWS client probes the cloud metadata address, unless these are set
# before they are imported. Values that the user has set take precedence.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
# By default the idle threads of torch, FAISS and NumPy busy-wait for milliseconds. Training steps
# are so short that two processes on the same cores would then starve each other.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")


def load(uri: str | Path) -> Any:
    """Load the model at `uri`, without starting Ray.

    Args:
        uri: `models:/NAME@champion`, `models:/NAME/VERSION`, or a run's directory.

    Returns:
        A `VideoModel` for a video predictor, or the model class of an energy-based family.
    """
    from vpeg_dist.tracking.loading import load_model

    return load_model(str(uri))


def read(directory: str | Path) -> Iterator["Clip"]:
    """Iterate over every clip of the prepared dataset in `directory`."""
    from vpeg_dist.data.dataset import Dataset

    return iter(Dataset(directory))


def _run_command(command_name: str, arguments: tuple[str, ...]) -> dict[str, Any]:
    from vpeg_dist.cli.commands import COMMANDS
    from vpeg_dist.utils.logs import configure_logging

    configure_logging()
    result: dict[str, Any] = COMMANDS[command_name].handler(list(arguments))
    return result


def prepare(*arguments: str) -> dict[str, Any]:
    """Run `vpeg prepare` with `arguments`, and return the dataset's manifest."""
    return _run_command("prepare", arguments)


def train(*arguments: str) -> dict[str, Any]:
    """Run `vpeg train` with `arguments`, and return the content of result.json."""
    return _run_command("train", arguments)


def evaluate(*arguments: str) -> dict[str, Any]:
    """Run `vpeg evaluate` with `arguments`, and return the content of result.json."""
    return _run_command("evaluate", arguments)


def promote(uri: str) -> dict[str, Any]:
    """Move `@champion` to `uri`, which has the form `models:/NAME/VERSION`.

    Returns:
        The model's `name`, the promoted `version`, and the `previous_version` or None.
    """
    return _run_command("promote", (uri,))


def search(*arguments: str) -> dict[str, Any]:
    """Run `vpeg search` with `arguments`, and return the content of result.json."""
    return _run_command("search", arguments)


def holdout(*arguments: str) -> dict[str, Any]:
    """Run `vpeg holdout` with `arguments`, and return the content of result.json."""
    return _run_command("holdout", arguments)
