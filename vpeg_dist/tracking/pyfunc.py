"""MLflow pyfunc loader and exporter, for `mlflow.pyfunc.load_model` and `mlflow models serve`.

Every exported MLmodel file stores this module's path, so the module must not be moved.
"""

import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from vpeg_dist.families.model import ServingSignature, TrainedModel
from vpeg_dist.families.serialization import read_model, save_model
from vpeg_dist.storage.workspace import PACKAGE_DIRECTORY
from vpeg_dist.utils.errors import VpegError

if TYPE_CHECKING:
    from mlflow.models import ModelSignature
    from mlflow.types import Schema

# The distributions, apart from FAISS, that the bundled copy of this package needs for inference.
INFERENCE_REQUIREMENTS = (
    "torch",
    "numpy",
    "safetensors",
    "omegaconf",
    "pyyaml",
    "filelock",
    "isal",
    "mlflow",
)


class InvalidRequestError(MlflowException, VpegError):
    """A `VpegError` for MLflow's server, which returns the message only of its own exceptions."""


class PyfuncAdapter:
    """Adapt a `TrainedModel` to MLflow's pyfunc interface."""

    def __init__(self, model: TrainedModel) -> None:
        self.model = model

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> dict[str, np.ndarray]:
        """Return the output arrays by name, for the named inputs `data` and options `params`."""
        try:
            return self.model.serve_request(data, **params or {})
        except VpegError as error:
            raise InvalidRequestError(str(error), INVALID_PARAMETER_VALUE) from None


def _load_pyfunc(path: str) -> PyfuncAdapter:
    """Load the model saved at `path`. MLflow looks this function up by name."""
    return PyfuncAdapter(read_model(Path(path)))


def save_mlflow_model(model: TrainedModel, output_directory: Path) -> None:
    """Write `model` to `output_directory` in MLflow's format, with a copy of this package."""
    import faiss
    import mlflow.pyfunc

    signature = _to_mlflow_signature(model.get_signature())
    pinned_requirements = [
        f"{name}=={metadata.version(name).partition('+')[0]}" for name in INFERENCE_REQUIREMENTS
    ]
    with tempfile.TemporaryDirectory() as staging_directory, warnings.catch_warnings():
        # MLflow recommends an input example to infer a signature, but this one is explicit.
        warnings.filterwarnings("ignore", ".*input example")
        model_directory = Path(staging_directory) / "vpeg"
        save_model(model, model_directory)
        mlflow.pyfunc.save_model(
            str(output_directory),
            loader_module=__name__,
            data_path=str(model_directory),
            code_paths=[str(PACKAGE_DIRECTORY)],
            signature=signature,
            pip_requirements=[*pinned_requirements, f"faiss-cpu>={faiss.__version__}"],
        )


def _to_mlflow_signature(signature: ServingSignature) -> ModelSignature:
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    param_specs = [
        ParamSpec(name, "string" if isinstance(default, str) else "long", default)
        for name, default in signature.parameters.items()
    ]
    param_schema: Any = ParamSchema(param_specs) if param_specs else None
    return ModelSignature(
        _to_tensor_schema(signature.inputs), _to_tensor_schema(signature.outputs), param_schema
    )


def _to_tensor_schema(shapes: dict[str, list[int]]) -> Schema:
    """Convert `shapes` by array name to a schema: `frames` is uint8, and the rest are float32."""
    from mlflow.types import Schema, TensorSpec

    return Schema(
        [
            TensorSpec(np.dtype("uint8" if name == "frames" else "float32"), tuple(shape), name)
            for name, shape in shapes.items()
        ]
    )
