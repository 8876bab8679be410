"""Search strategies, which choose the configs of Ray Tune's trials and stop trials early."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import BasicVariantGenerator, SearchAlgorithm, Searcher

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

TrialConfig = dict[str, Any]

# The reported metric that ASHA uses as time: the number of validations so far.
VALIDATION_ROUND_KEY = "round"


class SearchStrategy(ABC):
    """The trials that one call of `run_trials` launches."""

    @property
    @abstractmethod
    def trial_count(self) -> int:
        """The number of trials to launch."""

    @abstractmethod
    def build_searcher(self) -> Searcher | SearchAlgorithm:
        """Return the Tune searcher that suggests the configs."""

    def build_param_space(self) -> dict[str, Any]:
        """Return Tune's parameter space. It is empty if the searcher defines the space."""
        return {}

    def build_scheduler(self) -> TrialScheduler | None:
        """Return the scheduler that stops trials early, or None to run each to its end."""
        return None


@dataclass
class ListedSearch(SearchStrategy):
    """Run exactly `configs`, in order. All of them have the same keys."""

    configs: list[TrialConfig]

    @property
    def trial_count(self) -> int:
        return len(self.configs)

    def build_searcher(self) -> SearchAlgorithm:
        return BasicVariantGenerator(points_to_evaluate=self.configs)

    def build_param_space(self) -> dict[str, Any]:
        return {
            key: tune.choice([config[key] for config in self.configs]) for key in self.configs[0]
        }


@dataclass(kw_only=True)
class OptunaAshaSearch(SearchStrategy):
    """Sample configs with Optuna, and stop the worse half at validations 1, 2, 4, ... with ASHA."""

    distributions: dict[str, BaseDistribution]
    metric: str
    higher_is_better: bool
    seed: int
    validation_count: int  # Per trial.
    total_trial_count: int  # Including `completed_trials`.
    completed_trials: list[tuple[TrialConfig, float]]  # Each config and its value of `metric`.
    queued_configs: list[TrialConfig]  # These run before any config is sampled.

    @property
    def trial_count(self) -> int:
        return self.total_trial_count - len(self.completed_trials)

    @property
    def _mode(self) -> str:
        return "max" if self.higher_is_better else "min"

    def build_searcher(self) -> Searcher:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        searcher = OptunaSearch(
            self.distributions,
            metric=self.metric,
            mode=self._mode,
            points_to_evaluate=self.queued_configs,
            seed=self.seed,
        )
        for config, score in self.completed_trials:
            searcher.add_evaluated_point(config, score)
        return searcher

    def build_scheduler(self) -> TrialScheduler:
        # ASHA stops every trial at `max_t`, so it lies beyond the last validation.
        return ASHAScheduler(
            time_attr=VALIDATION_ROUND_KEY,
            metric=self.metric,
            mode=self._mode,
            max_t=self.validation_count + 1,
            reduction_factor=2,
        )
