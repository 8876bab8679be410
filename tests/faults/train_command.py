"""A small `vpeg train` command that runs every stage, and access to its progress and outputs."""

import json
import os
from contextlib import contextmanager

from mlflow import MlflowClient
from support.processes import BIN_DIRECTORY, start_process, wait_until

from vpeg_dist.storage.files import read_optional_bytes, resolve_path

STEP_COUNTS = {"disentangler": 1200, "predictor": 600}
OVERRIDES = (
    f"features.steps={STEP_COUNTS['disentangler']}",
    f"steps={STEP_COUNTS['predictor']}",
    *("batch=6", "horizon=5", "motion.unit=16", "examples.k=6", "examples.shards=2", "samples.n=4"),
    *("network.width=16", "network.depth=1", "checkpoint_seconds=0.5", "workers=2", "name=job"),
    *("loss.discriminator=1", "loss.generator=0.01"),
)


class TrainCommand:
    """`vpeg train` on `dataset_path`, with its terminal log and outputs in `directory`.

    `workspace` defaults to a subdirectory of `directory`. `variables` extend the environment.
    """

    def __init__(self, directory, dataset_path, workspace=None, **variables):
        self.log_path = directory / "log"
        self.output_directory = directory / "out"
        self.workspace = str(workspace or directory / "workspace")
        self.arguments = (
            "moving_mnist",
            f"data={dataset_path}",
            f"out={self.output_directory}",
            *OVERRIDES,
        )
        self.environment = os.environ | {"VPEG_HOME": self.workspace, **variables}

    @contextmanager
    def start_process(self, *overrides, prefix=()):
        """Run the command during the block. `prefix` is a wrapper command, such as strace."""
        command = (*prefix, BIN_DIRECTORY / "vpeg", "train", *self.arguments, *overrides)
        with self.log_path.open("a") as log_file:
            options = {"env": self.environment, "stdout": log_file, "stderr": log_file}
            try:
                with start_process(*command, **options) as process:
                    yield process
            finally:
                print(self.read_log()[-6000:])

    def run_to_completion(self, *overrides):
        with self.start_process(*overrides) as process:
            assert process.wait(400) == 0

    def read_log(self):
        return self.log_path.read_text()

    def get_latest_step(self, stage_name):
        """Return the last step in the history of the unfinished stage `stage_name`, or 0."""
        paths = resolve_path(self.workspace).glob(f"stages/{stage_name}-checkpoint-*/history.json")
        histories = (json.loads(read_optional_bytes(path) or "[]") for path in paths)
        return max((record["step"] for history in histories for record in history), default=0)

    def wait_for_progress(self, stage_name, fraction, process):
        """Wait until `process` has completed `fraction` of the steps of `stage_name`."""
        target_step = fraction * STEP_COUNTS[stage_name]
        wait_until(lambda: self.get_latest_step(stage_name) >= target_step, process)

    def read_weights(self):
        """Return the contents of the disentangler's and the predictor's weight files."""
        paths = sorted(resolve_path(self.workspace).glob("stages/*/weights.safetensors"), key=str)
        assert len(paths) == 2
        return [path.read_bytes() for path in paths]

    def read_result(self):
        return json.loads((self.output_directory / "result.json").read_text())

    def get_metric_steps(self):
        """Return each MLflow metric's steps, and assert that there is one run and one version."""
        uri = self.environment.get("MLFLOW_TRACKING_URI", f"sqlite:///{self.workspace}/mlflow.db")
        client = MlflowClient(uri, uri)
        [run] = client.search_runs([client.get_experiment_by_name("vpeg").experiment_id])
        [version] = client.search_model_versions()
        assert run.info.status == "FINISHED"
        assert version.run_id == run.info.run_id
        return {
            name: sorted(metric.step for metric in client.get_metric_history(version.run_id, name))
            for name in run.data.metrics
        }

    def assert_outputs_equal(self, other):
        assert self.read_weights() == other.read_weights()
        assert self.read_result()["metrics"] == other.read_result()["metrics"]
        assert self.get_metric_steps() == other.get_metric_steps()
