"""Model loading by URI or directory, without MLflow's loader, which executes stored code."""

import re
import tempfile
from pathlib import Path
from typing import Any

from vpeg_dist.families.model import TrainedModel
from vpeg_dist.families.serialization import DESCRIPTION_NAME, FORMAT_VERSION, read_model
from vpeg_dist.storage.files import copy_directory, is_remote, read_versioned_json, resolve_path
from vpeg_dist.storage.output_directory import MANIFEST_NAME, read_result
from vpeg_dist.storage.workspace import DATABASE_NAME, create_lock
from vpeg_dist.tracking.relocation import relocate_workspace
from vpeg_dist.utils.errors import VpegError, require

# The model's path within a saved model, an MLflow model and a run directory, respectively.
MODEL_SUBDIRECTORIES = ("", "data/vpeg", "model/data/vpeg")
REGISTRY_URI_PATTERN = re.compile(r"models:/([^/@]+)([/@])([^/]+)/?")
VERSION_URI_PATTERN = re.compile(r"models:/([^/@]+)/([0-9]+)/?")


def load_model(uri: str) -> TrainedModel:
    """Load `uri`: `models:/NAME@ALIAS`, `models:/NAME/VERSION`, `runs:/ID/model` or a directory."""
    temporary_directory = tempfile.TemporaryDirectory(prefix="vpeg-model-")
    download_directory = Path(temporary_directory.name)
    if uri.startswith(("models:/", "runs:/")):
        directory = _download_model(resolve_model_uri(uri), download_directory)
    else:
        directory = resolve_path(uri)
    require(
        directory.is_dir(),
        f"model: {directory} is not a directory or a URI such as models:/NAME@champion.",
    )
    model_directory = _find_model_directory(directory)
    # An `out` directory has no weights of its own, even if the user keeps a model in it.
    if model_directory is None or (directory / MANIFEST_NAME).exists():
        return load_model(_find_registered_uri(directory))
    if is_remote(model_directory):
        copy_directory(model_directory, download_directory)
        model_directory = download_directory
    else:
        _relocate_referenced_bank(model_directory)
    model = read_model(model_directory)
    model.temporary_directory = temporary_directory  # A guided model reads its bank lazily.
    return model


def resolve_model_uri(uri: str) -> str:
    """Convert `models:/NAME@ALIAS` to `models:/NAME/VERSION`. Return any other `uri` unchanged."""
    match = REGISTRY_URI_PATTERN.fullmatch(uri)
    if match is None or match[2] != "@":
        return uri
    from mlflow.exceptions import MlflowException

    from vpeg_dist.tracking.registry import describe_lookup_error
    from vpeg_dist.tracking.runs import Tracker

    name, _, alias = match.groups()
    client = Tracker().client
    try:
        return f"models:/{name}/{client.get_model_version_by_alias(name, alias).version}"
    except MlflowException as error:
        cause = describe_lookup_error(client, name, error)
        raise VpegError(f"model: cannot load {uri}. {cause}") from None


def _find_model_directory(directory: Path) -> Path | None:
    """Return the subdirectory of `directory` that contains a saved model, or None."""
    for subdirectory in MODEL_SUBDIRECTORIES:
        if (directory / subdirectory / DESCRIPTION_NAME).exists():
            return directory / subdirectory
    return None


def _relocate_referenced_bank(model_directory: Path) -> None:
    """Relocate the workspace that contains `model_directory`, if the model references its bank."""
    description = read_versioned_json(model_directory / DESCRIPTION_NAME, FORMAT_VERSION)
    bank_directory = Path(description.get("bank", {}).get("uri", ""))
    workspace = next(
        (parent for parent in model_directory.parents if (parent / DATABASE_NAME).is_file()), None
    )
    if workspace is None or not bank_directory.is_absolute():
        return
    is_in_run = model_directory.is_relative_to(workspace / "runs")
    if is_in_run and not bank_directory.is_relative_to(workspace):
        with create_lock(workspace / DATABASE_NAME):
            relocate_workspace(workspace)


def _find_registered_uri(directory: Path) -> str:
    """Return the URI of the model version that the result.json in `directory` describes."""
    result = read_result(directory)
    uri: str = result.get("model_version_uri", result.get("model_uri", ""))
    require(uri.startswith("models:/"), f"model: {directory} contains no vpeg-dist model.")
    match = VERSION_URI_PATTERN.fullmatch(uri)
    if match is None:
        raise VpegError(
            f"model: {directory} holds an evaluation of {uri}, and does not record which version "
            "that was. Load models:/NAME/VERSION instead."
        )
    require(
        _is_version_of_result(match[1], match[2], result),
        f"model: {directory} holds the results of run {result.get('run_id')}, and {uri} in the "
        "current registry is missing or is another model. Set VPEG_HOME or MLFLOW_TRACKING_URI as "
        f"they were for that run, whose directory was {result.get('folder')}.",
    )
    return uri


def _is_version_of_result(name: str, version: str, result: dict[str, Any]) -> bool:
    """Return whether the run of `result` trained or evaluated this registry's `version`."""
    from mlflow.exceptions import MlflowException

    from vpeg_dist.tracking.runs import Tracker

    client = Tracker().client
    try:
        model_version = client.get_model_version(name, version)
        if "champion" in result:
            return bool(model_version.run_id == result["run_id"])
        # A version that is newer than the evaluation has reused the number of a deleted one.
        evaluation_run = client.get_run(result["run_id"])
        return bool(model_version.creation_timestamp <= evaluation_run.info.start_time)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return False
        raise VpegError(f"MLflow: {error.message}") from None


def _download_model(uri: str, output_directory: Path) -> Path:
    """Download `models:/NAME/VERSION` or `runs:/ID/PATH`, and return its local path."""
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    from vpeg_dist.tracking.registry import describe_lookup_error
    from vpeg_dist.tracking.runs import Tracker

    tracker = Tracker()
    try:
        artifact_uri = uri
        if match := REGISTRY_URI_PATTERN.fullmatch(uri):
            # `download_artifacts` would resolve the name in a new store in the working directory.
            artifact_uri = tracker.client.get_model_version_download_uri(match[1], match[3])
        require(
            not artifact_uri.startswith("models:"), f"model: {uri} needs @champion or /VERSION."
        )
        local_path = download_artifacts(
            artifact_uri, dst_path=str(output_directory), tracking_uri=tracker.uri
        )
        return Path(local_path)
    except MlflowException as error:
        cause = describe_lookup_error(tracker.client, re.split("[/@]", uri)[1], error)
        raise VpegError(f"model: cannot load {uri}. {cause}") from None
