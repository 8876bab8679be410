"""Access to the files that release 0.1.0 wrote. See tests/fixtures/write_format_1.py."""

import json
import tarfile
from functools import cache
from pathlib import Path

from vpeg_dist.data.dataset import Dataset
from vpeg_dist.families.pipeline import create_pipeline
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.training.executor import LocalExecutor

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
ARCHIVE_PATH = FIXTURE_DIRECTORY / "format_1.tar.xz"


def extract_archive(directory):
    """Extract the whole archive into `directory`, and return that."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return directory


@cache
def read_cases():
    """Return each case's dataset name, arguments and training history, by name."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        return json.load(archive.extractfile("./cases.json"))


def train_case(name, archive_directory, workspace):
    """Train the case `name` in `workspace`. Return its pipeline, its model and its history."""
    case = read_cases()[name]
    dataset = Dataset(archive_directory / "datasets" / case["dataset"])
    history = []
    pipeline = create_pipeline(
        parse_train_arguments([*case["arguments"], f"data={dataset.directory}"]),
        dataset,
        executor=LocalExecutor(),
        workspace=workspace,
        on_metrics=lambda stage_name, record: history.append({"stage": stage_name, **record}),
    )
    return pipeline, pipeline.train_model(), history


def select_stage_metrics(history, stage_name):
    """Return the losses and validation scores of one stage in `history`, as `NAME@STEP`."""
    return {
        f"{name}@{record['step']}": value
        for record in history
        for name, value in record.items()
        if record["stage"] == stage_name and "/" in name
    }
