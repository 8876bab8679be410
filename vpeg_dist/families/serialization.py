"""Model format 1: a directory of JSON, safetensors and feature shards, with nothing pickled."""

from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from vpeg_dist.config.importers import Framing
from vpeg_dist.config.loader import flatten_mapping
from vpeg_dist.data.clip import Skeleton
from vpeg_dist.families.model import ModelCard, TrainedModel
from vpeg_dist.families.registry import get_family
from vpeg_dist.families.settings import resolve_train_settings
from vpeg_dist.nn.stored_names import export_stored_state, load_stored_state
from vpeg_dist.storage.files import read_versioned_json, write_json
from vpeg_dist.utils.errors import VpegError

FORMAT_VERSION = 1
DESCRIPTION_NAME = "model.json"


def save_model(model: TrainedModel, directory: Path) -> None:
    """Write `model` to the new local `directory`."""
    directory.mkdir(parents=True)
    for name, network in model.get_networks().items():
        weights = {key: value.contiguous() for key, value in export_stored_state(network).items()}
        save_file(weights, directory / f"{name}.safetensors")
    description = {
        "format_version": FORMAT_VERSION,
        "settings": asdict(model.settings),
        "card": asdict(model.card),
        **model.write_assets(directory),
    }
    write_json(directory / DESCRIPTION_NAME, description)


def read_model(directory: Path) -> TrainedModel:
    """Read the model that `save_model` wrote to the local `directory`."""
    description = read_versioned_json(directory / DESCRIPTION_NAME, FORMAT_VERSION)
    settings = resolve_train_settings(flatten_mapping(description["settings"]))
    card_fields = description["card"] | {
        "skeleton": Skeleton(**description["card"]["skeleton"]),
        "framing": Framing(**description["card"]["framing"]),
    }
    model_class = get_family(settings).get_model_class(settings)
    model = model_class.from_description(
        settings, ModelCard(**card_fields), description=description, directory=directory
    )
    for name, network in model.get_networks().items():
        path = directory / f"{name}.safetensors"
        try:
            load_stored_state(network, load_file(path))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise VpegError(f"{path} does not hold this model's weights: {error}") from None
    return model
