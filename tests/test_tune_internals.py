"""The private Ray Tune behaviour that distributed/tune_internals.py relies on."""

from ray.tune.logger import TBXLoggerCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vpeg_dist.distributed.tune_internals import TensorBoardLogger


class FakeTrial:
    def __init__(self, directory):
        self.local_path = str(directory)
        self.config = {"examples.k": 2}
        self.evaluated_params = {}

    def init_local_path(self):
        """Do nothing: `local_path` already exists."""


def test_tune_logger_has_the_overridden_hparams_hook():
    assert callable(TBXLoggerCallback._try_log_hparams)


def test_logger_writes_trial_hparams_without_an_experiment_summary(tmp_path):
    logger = TensorBoardLogger()
    trial = FakeTrial(tmp_path)
    logger.on_trial_start(0, [trial], trial)
    logger.log_trial_result(0, trial, {"timesteps_total": 1, "val/error_best": 0.5})
    logger.log_trial_end(trial)
    summaries = EventAccumulator(str(tmp_path)).Reload().PluginTagToContent("hparams")
    assert b"examples.k" in summaries["_hparams_/session_start_info"]
    assert "_hparams_/experiment" not in summaries
