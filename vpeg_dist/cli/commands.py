"""Command handlers: parse the arguments, call a workflow, and print its result.

Each handler validates its settings before it imports torch, Ray or MLflow, so errors appear fast.
"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, make_dataclass
from typing import Any

from vpeg_dist.config.fields import define_setting
from vpeg_dist.config.loader import parse_overrides, resolve_settings
from vpeg_dist.config.schema import EvaluateSettings, PredictSettings, UiSettings
from vpeg_dist.data.importers.registry import IMPORTERS
from vpeg_dist.families.settings import parse_train_arguments
from vpeg_dist.storage.files import resolve_path
from vpeg_dist.storage.workspace import get_workspace
from vpeg_dist.studies.settings import (
    HoldoutSettings,
    SearchSettings,
    StudyBaseSettings,
    read_study_arguments,
)
from vpeg_dist.studies.space import read_search_space
from vpeg_dist.utils.console import build_table, console
from vpeg_dist.utils.errors import require, require_choice


@dataclass(frozen=True, kw_only=True)
class Command:
    """A subcommand's help text, and the `handler` that receives its arguments."""

    usage: str
    description: str
    handler: Callable[[list[str]], Any]


def run_prepare_command(arguments: list[str]) -> dict[str, Any]:
    """Import the dataset that `arguments` describe, and return its manifest."""
    require(arguments, f"prepare: KIND is required. Choose from: {', '.join(IMPORTERS.names)}.")
    kind, *overrides = arguments
    require_choice("prepare", kind, IMPORTERS.names)
    output_field = ("out", str | None, define_setting(None, "The output directory."))
    settings_class = make_dataclass(
        "PrepareSettings", [output_field], bases=(IMPORTERS.get_entry(kind).settings_class,)
    )
    settings: Any = resolve_settings(settings_class, parse_overrides(overrides))
    require(settings.out, "out: is required. Set out=DIR to the output directory.")
    from vpeg_dist.workflows.prepare import prepare_dataset

    dataset = prepare_dataset(kind, settings, resolve_path(settings.out))
    for reason in dataset.manifest["skipped"].values():
        console.print(f"Skipped: {reason}")
    training_count = sum(dataset.manifest["splits"]["train"].values())
    test_count = sum(dataset.manifest["splits"]["test"].values())
    console.print(
        f"Wrote {training_count:,} training and {test_count:,} test clips to {dataset.directory}."
    )
    console.print(f"Classes: {', '.join(dataset.classes)}.")
    return dataset.manifest


def run_train_command(arguments: list[str]) -> dict[str, Any]:
    """Train the model that `arguments` describe, and return the content of result.json."""
    settings = parse_train_arguments(arguments)
    from vpeg_dist.workflows.train import train_model

    result = train_model(settings)
    _print_run_result(result)
    return result


def run_evaluate_command(arguments: list[str]) -> dict[str, Any]:
    """Evaluate the model that `arguments` name, and return the content of result.json."""
    settings = resolve_settings(EvaluateSettings, parse_overrides(arguments))
    from vpeg_dist.workflows.evaluate import evaluate_model

    result = evaluate_model(settings)
    _print_run_result(result)
    return result


def run_predict_command(arguments: list[str]) -> None:
    """Write predictions for the input file that `arguments` name."""
    settings = resolve_settings(PredictSettings, parse_overrides(arguments))
    from vpeg_dist.workflows.predict import predict_file

    predict_file(settings)
    console.print(f"Wrote {settings.out}.")


def run_promote_command(arguments: list[str]) -> dict[str, Any]:
    """Move `@champion` to the version that `arguments` name, and return the old and new version."""
    require(
        len(arguments) == 1,
        f"promote: got {len(arguments)} arguments; expected one, models:/NAME/VERSION.",
    )
    from vpeg_dist.tracking.registry import promote_version

    result = promote_version(arguments[0])
    previous_version = result["previous_version"]
    previous_state = f"version {previous_version}" if previous_version else "unset"
    console.print(
        f"models:/{result['name']}@champion is version {result['version']}. "
        f"It was {previous_state}."
    )
    return result


def run_search_command(arguments: list[str]) -> dict[str, Any]:
    """Run the search that `arguments` describe, and return the content of result.json."""
    settings, layers = read_study_arguments(SearchSettings, arguments)
    space = read_search_space(layers)
    from vpeg_dist.studies.search import run_search

    result = run_search(settings, StudyBaseSettings(layers), space)
    console.print(build_table(result["trials"]))
    _print_run_result(result)
    console.print(f"Search:   {result['search_folder']}/report.html")
    console.print(f"Retrain:  vpeg train {result['search_folder']}/best.yaml")
    return result


def run_holdout_command(arguments: list[str]) -> dict[str, Any]:
    """Run the hold-out study that `arguments` describe, and return the content of result.json."""
    settings, layers = read_study_arguments(HoldoutSettings, arguments)
    base_settings = StudyBaseSettings(layers)
    base_settings.resolve_settings()  # Raises on invalid training settings.
    from vpeg_dist.studies.holdout import run_holdout

    result = run_holdout(settings, base_settings)
    console.print("", build_table(result["table"]), "")
    class_verdicts = [class_result["verdict"] for class_result in result["classes"].values()]
    verdict_lines = class_verdicts[0] if len(class_verdicts) == 1 else result["verdict"]
    console.print(*verdict_lines, *result["facts"], sep="\n")
    for trial_name, error in result["failed"].items():
        console.print(f"Failed: {trial_name}: {error}")
    console.print(f"\nReport: {result['folder']}/report.html")
    return result


def run_ui_command(arguments: list[str]) -> None:
    """Serve MLflow and TensorBoard on the ports in `arguments`, until interrupted."""
    settings = resolve_settings(UiSettings, parse_overrides(arguments))
    from vpeg_dist.tracking.ui import serve_dashboards

    serve_dashboards(settings)


def run_cluster_command(arguments: list[str]) -> None:
    """Start the local Ray head if `arguments` is ["up"], or stop it if ["down"]."""
    require(
        arguments in (["up"], ["down"]),
        f"cluster: got '{' '.join(arguments)}'; expected `vpeg cluster up` or `vpeg cluster down`.",
    )
    from vpeg_dist.distributed.head import start_head, stop_head

    console.print(start_head() if arguments == ["up"] else stop_head())


def _print_run_result(result: dict[str, Any]) -> None:
    """Print the metrics and output paths in `result`, and the URI of a registered model."""
    console.print("", *result["facts"], sep="\n")
    console.print(build_table(result["table"]))
    console.print(f"\nReport:   {result['folder']}/report.html")
    console.print(f"Images:   {result['folder']}/pictures")
    if champion := result.get("champion"):
        console.print(f"Registered {result['model_uri']} in the workspace {get_workspace()}.")
        state = f"version {champion['version']}" if champion["version"] else "unset"
        console.print(f"@champion is {state}: {champion['reason']}.")
        if champion["version"] != result["model_uri"].rpartition("/")[2]:
            console.print(f"Promote:  vpeg promote {shlex.quote(result['model_uri'])}")
        console.print(f'Load it:  vpeg_dist.load("{result["model_uri"]}")')


COMMANDS = {
    "prepare": Command(
        usage="vpeg prepare KIND [source=PATH] out=DIR [key=value ...]",
        description=f"Write a dataset as shards. KIND is one of {', '.join(IMPORTERS.names)}. "
        "Repeating the command resumes an interrupted import.",
        handler=run_prepare_command,
    ),
    "train": Command(
        usage="vpeg train [RECIPE | FILE.yaml] [key=value ...]",
        description="Train, evaluate and register a model. RECIPE is moving_mnist (the default, "
        "which generates its data), penn_keypoints, videos, or another recipe in the manual. "
        "Repeating the command resumes an interrupted run.",
        handler=run_train_command,
    ),
    "evaluate": Command(
        usage="vpeg evaluate model=URI data=DIR [protocol=NAME] [classes.test=[a]] "
        "[classes.bank=[a]]",
        description="Evaluate a model and the baselines on the test split.",
        handler=run_evaluate_command,
    ),
    "predict": Command(
        usage="vpeg predict model=URI input=FILE out=FILE [key=value ...]",
        description="Predict the future of the clips in a file.",
        handler=run_predict_command,
    ),
    "promote": Command(
        usage="vpeg promote models:/NAME/VERSION",
        description="Move the alias @champion to a version. Training moves it only to a version "
        "with a better score on the same validation clips and protocol.",
        handler=run_promote_command,
    ),
    "search": Command(
        usage="vpeg search FILE.yaml [key=value ...]",
        description="Rank settings by a validation metric, then test and register the best model. "
        "`space.KEY=[a,b]` searches any key of `vpeg train`, and `KEY=value` fixes it.",
        handler=run_search_command,
    ),
    "holdout": Command(
        usage="vpeg holdout FILE.yaml [key=value ...]",
        description="Measure how well the predictor generalizes to classes that it was not trained "
        "on. Any key of `vpeg train` can be set too. Repeating the command resumes an interrupted "
        "study.",
        handler=run_holdout_command,
    ),
    "ui": Command(
        usage="vpeg ui [port=5000] [tensorboard_port=6006]",
        description="Serve MLflow and TensorBoard for this workspace on loopback, until Ctrl-C.",
        handler=run_ui_command,
    ),
    "cluster": Command(
        usage="vpeg cluster up | down",
        description="Start or stop a local Ray head. Run `up` in the repository's root, and then "
        "`ray job submit jobs/train.py`.",
        handler=run_cluster_command,
    ),
}
