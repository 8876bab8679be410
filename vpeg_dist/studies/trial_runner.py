"""The part of a study that runs inside each trial's process."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from vpeg_dist.config.schema import TrainSettings
from vpeg_dist.data.dataset import Dataset
from vpeg_dist.distributed.tune import TrialExecutor
from vpeg_dist.storage.files import is_remote, make_directory, write_atomically
from vpeg_dist.storage.workspace import get_local_directory
from vpeg_dist.studies.settings import StudyBaseSettings
from vpeg_dist.studies.trial_records import (
    ERROR_NAME,
    JOB_RECORD_NAME,
    TrialConfig,
    format_trial_name,
    get_trial_directory,
)
from vpeg_dist.training.executor import LocalExecutor
from vpeg_dist.utils.errors import VpegError
from vpeg_dist.utils.logs import LOG_NAME, log_to_file

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrialRunner(ABC):
    """The definition of a study's trials. It is pickled to the process of each trial."""

    base: StudyBaseSettings
    dataset: Dataset
    workspace: Path
    holds_out_whole_share: bool = False  # See `select_clips`. `open_study` sets it.

    @abstractmethod
    def resolve_settings(self, config: TrialConfig) -> TrainSettings:
        """Return the training settings of the trial with `config`."""

    @abstractmethod
    def run_trial(self, config: TrialConfig, executor: LocalExecutor, directory: Path) -> None:
        """Run the trial with `config`, report its metrics, and write its outputs to `directory`."""


def run_recorded_trial(
    config: TrialConfig, executor: TrialExecutor, *, runner: TrialRunner, study_directory: Path
) -> None:
    """Run the trial with `config`, saving its log and any error message in its directory."""
    directory = get_trial_directory(study_directory, config)
    make_directory(directory)
    (directory / ERROR_NAME).unlink(missing_ok=True)
    executor.job_record_path = directory / JOB_RECORD_NAME
    try:
        with _record_trial_log(directory):
            logger.debug("Starting trial %s.", format_trial_name(config))
            runner.run_trial(config, executor, directory)
    except Exception as error:  # Tune tells its callbacks that a trial failed, but not why.
        message = str(error) if isinstance(error, VpegError) else f"{type(error).__name__}: {error}"
        (directory / ERROR_NAME).write_text(message, encoding="utf-8")
        raise


@contextmanager
def _record_trial_log(directory: Path) -> Iterator[None]:
    """Log to a file in the trial's `directory`. On S3, the file is written when the block exits."""
    local_path = get_local_directory(directory) / LOG_NAME
    with ExitStack() as stack:
        if is_remote(directory):
            stack.callback(lambda: write_atomically(directory / LOG_NAME, local_path.read_bytes()))
        stack.enter_context(log_to_file(local_path))
        try:
            yield
        except SystemExit:
            logger.debug("Tune stopped the trial.")
            stack.close()  # Otherwise `log_to_file` would record the stop as an error.
            raise
