"""Usage: python -m benchmarks [SUITE ...]"""

import importlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.timing import BenchmarkRow, print_table
from vpeg_dist.utils.console import console
from vpeg_dist.utils.errors import require_choice
from vpeg_dist.utils.process import configure_process
from vpeg_dist.utils.system import override_environment

DEFAULT_SUITES = ("models", "training", "retrieval", "data", "prediction", "commands", "trials")
ALL_SUITES = (*DEFAULT_SUITES, "scale")


def run_suites(suite_names: Sequence[str]) -> Iterator[BenchmarkRow]:
    """Yield the rows of each of `suite_names`, run in a temporary workspace of its own."""
    for suite_name in suite_names:
        with tempfile.TemporaryDirectory() as directory:
            variables = {
                "VPEG_HOME": directory,
                "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db",
            }
            with override_environment(variables):
                suite = importlib.import_module(f"benchmarks.{suite_name}")
                yield from suite.run_suite(Path(directory))


def main() -> None:
    configure_process()  # As the `vpeg` command does. It applies to the references too.
    suite_names = sys.argv[1:] or DEFAULT_SUITES
    for suite_name in suite_names:
        require_choice("benchmark", suite_name, ALL_SUITES)
    console.quiet = True
    print_table(run_suites(suite_names))


if __name__ == "__main__":
    main()
