"""Helpers that run small searches and read or edit a study's stored state."""

import json
from pathlib import Path

import vpeg_dist
from support.pipelines import TINY_OVERRIDES
from support.processes import REPOSITORY_ROOT

TUNE_DIRECTORY = REPOSITORY_ROOT / "tune"
CLASS_OVERRIDES = ("classes.train=[kick,wave]", "classes.test=[bow]")


def run_tiny_search(file_name, dataset, *overrides):
    """Run tune/`file_name` on `dataset`. K and N stay unset, so that they can be searched."""
    tiny_overrides = [
        override
        for override in TINY_OVERRIDES
        if not override.startswith(("examples.k", "samples.n"))
    ]
    arguments = [f"data={dataset.directory}", *tiny_overrides, *CLASS_OVERRIDES, *overrides]
    return vpeg_dist.search(str(TUNE_DIRECTORY / file_name), *arguments)


def get_study_directory(result):
    """Return the directory of the search or hold-out study that returned `result`."""
    return Path(result.get("search_folder", result["folder"])).parent


def read_trials(result):
    """Return the entries of trials.json for the study that returned `result`."""
    return json.loads((get_study_directory(result) / "trials.json").read_text())


def write_trials(result, trials):
    """Replace trials.json with `trials` for the study that returned `result`."""
    (get_study_directory(result) / "trials.json").write_text(json.dumps(trials))
