"""The adapter for Ray Tune's private APIs. tests/test_tune_internals.py checks their contract."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.logger import TBXLoggerCallback
from tensorboardX.summary import hparams


class TensorBoardLogger(TBXLoggerCallback):
    """Tune's TensorBoard logger, without the hparams summary that lists the experiment's columns.

    TensorBoard would apply one trial's list to every study in the workspace. Without any list, it
    shows the union of the columns.
    """

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        trial.evaluated_params = dict(trial.config)  # Tune leaves this empty for listed configs.
        super().on_trial_start(iteration, trials, trial, **info)

    def _try_log_hparams(self, trial: Trial, result: dict[str, Any]) -> None:
        _, session_start, session_end = hparams(trial.evaluated_params, {})
        for summary in (session_start, session_end):
            self._trial_writer[trial].file_writer.add_summary(summary)
