"""The sentences that state a hold-out study's conclusions."""

from typing import Any

import numpy as np

from vpeg_dist.config.protocols import Protocol
from vpeg_dist.evaluation.statistics import MIN_VIDEO_COUNT
from vpeg_dist.studies.holdout_scores import PRIMARY_ARM

ClassResult = dict[str, Any]  # One entry of `classes` in result.json.

# Each question is answered "Yes." only if `PRIMARY_ARM` is better than all of its control arms.
CONTROL_ARMS_BY_QUESTION = {
    "Does it work on a class that it never trained on?": (
        "frozen",
        "constant_velocity",
        "unguided",
    ),
    "Is it the examples that make it work?": ("anchored_random_examples", "anchored_seen_bank"),
    "Does learning add to the examples?": ("copy", "ridge"),
    "Is it better than the paper's predictor?": ("paper",),
    "Is it better than fine-tuning on the new videos?": ("unguided_finetuned",),
}
VERDICT_PHRASES = {
    "better": "better than",
    "unclear": "not significantly different from",
    "worse": "worse than",
}
HEADLINE_ARMS = ("unguided", "copy", "ridge", "unguided_finetuned")


def format_class_conclusions(class_result: ClassResult, protocol: Protocol) -> list[str]:
    """Answer each question for `class_result`, by the primary metric and the energy score."""
    if class_result["videos"] < MIN_VIDEO_COUNT:
        return [
            f"No verdict: {class_result['videos']} test video(s) are too few, and "
            f"{MIN_VIDEO_COUNT} are needed. The scores are reported, but their intervals are "
            "unreliable."
        ]
    return [
        f"{question} {_answer_question(class_result, control_arms, protocol)}"
        for question, control_arms in CONTROL_ARMS_BY_QUESTION.items()
    ]


def format_overall_conclusions(class_results: list[ClassResult], protocol: Protocol) -> list[str]:
    """Summarize two or more `class_results`, overall and against each of `HEADLINE_ARMS`.

    A class counts as better only under the rule for its own conclusions: the intervals of both the
    primary metric and the energy score exclude zero.
    """
    results = [result for result in class_results if PRIMARY_ARM in result["arms"]]
    arms = tuple(arm for arm in HEADLINE_ARMS if any(arm in result["arms"] for result in results))
    if len(results) < 2 or not arms:
        return []
    verdict_sets = _get_complete_verdict_sets(results, arms, protocol)
    headline = "No overall verdict: no class has enough test videos and a result for every arm."
    if verdict_sets:
        headline = (
            f"{PRIMARY_ARM} is significantly better than {_join_names(list(arms))}, in both "
            f"{_get_metric_label(protocol)} and energy score, on {verdict_sets.count({'better'})} "
            f"of {len(verdict_sets)} classes with enough videos."
        )
    return [headline, *(_summarize_comparison(results, arm, protocol) for arm in arms)]


def _summarize_comparison(class_results: list[ClassResult], arm: str, protocol: Protocol) -> str:
    """Count the classes on which `PRIMARY_ARM` is better or worse than `arm`, and give the gap."""
    results = [result for result in class_results if arm in result["arms"]]
    primary_scores = _get_mean_scores(results, PRIMARY_ARM, protocol.primary_metric)
    arm_scores = _get_mean_scores(results, arm, protocol.primary_metric)
    if protocol.scores_pixels:
        gap = f"{np.mean(primary_scores - arm_scores):+.2f} dB"
    else:
        gap = f"{np.mean(primary_scores / arm_scores):.3f} of its error"
    verdict_sets = _get_complete_verdict_sets(results, (arm,), protocol)
    if not verdict_sets:
        return f"Against {arm} it averages {gap}, with too few test videos for a verdict."
    worse_count = sum("worse" in verdicts for verdicts in verdict_sets)
    return (
        f"Against {arm} it averages {gap}. In both scores it is better on "
        f"{verdict_sets.count({'better'})} of {len(verdict_sets)} classes, and it is worse in one "
        f"or both on {worse_count}."
    )


def _get_complete_verdict_sets(
    class_results: list[ClassResult], arms: tuple[str, ...], protocol: Protocol
) -> list[set[str | None]]:
    """Return the distinct verdicts against `arms`, on both scores, of each class that has all."""
    verdict_sets = [
        {
            verdict
            for metric in (protocol.primary_metric, "energy")
            for verdict in _get_verdicts(result, arms, metric).values()
        }
        for result in class_results
    ]
    return [verdicts for verdicts in verdict_sets if None not in verdicts]


def _get_metric_label(protocol: Protocol) -> str:
    return "best-of-20 PSNR" if protocol.scores_pixels else "best-of-20 error"


def _answer_question(
    class_result: ClassResult, control_arms: tuple[str, ...], protocol: Protocol
) -> str:
    """Return the answer that the comparisons with `control_arms` support, and its evidence."""
    primary_verdicts = _get_verdicts(class_result, control_arms, protocol.primary_metric)
    energy_verdicts = _get_verdicts(class_result, control_arms, "energy")
    if missing_arms := [arm for arm, verdict in primary_verdicts.items() if verdict is None]:
        return f"Not answered: no paired result for {', '.join(missing_arms)}."
    distinct_verdicts = {*primary_verdicts.values(), *energy_verdicts.values()}
    if distinct_verdicts == {"better"}:
        answer = "Yes."
    elif "better" in distinct_verdicts:
        answer = "Partly."
    elif "worse" in distinct_verdicts:
        answer = "No."
    else:
        answer = "Not shown."
    metric_label = _get_metric_label(protocol)
    comparison = _format_verdicts(primary_verdicts)
    if primary_verdicts == energy_verdicts:
        return f"{answer} In both {metric_label} and energy score it is {comparison}."
    return (
        f"{answer} In {metric_label} it is {comparison}; in energy score, "
        f"{_format_verdicts(energy_verdicts)}."
    )


def _get_verdicts(
    class_result: ClassResult, arms: tuple[str, ...], metric: str
) -> dict[str, str | None]:
    """Return the verdict on `metric` against each of `arms`, or None where there is none."""
    return {arm: class_result["arms"].get(arm, {}).get(metric, {}).get("verdict") for arm in arms}


def _get_mean_scores(class_results: list[ClassResult], arm: str, metric: str) -> np.ndarray:
    return np.array([result["arms"][arm][metric]["mean"] for result in class_results])


def _format_verdicts(verdicts: dict[str, str | None]) -> str:
    """Group the arms of `verdicts` by verdict, as in "better than copy, but worse than ridge"."""
    clauses = []
    for verdict, phrase in VERDICT_PHRASES.items():
        if arms := [arm for arm in verdicts if verdicts[arm] == verdict]:
            clauses.append(f"{phrase} {_join_names(arms)}")
    return ", but ".join(clauses)


def _join_names(names: list[str]) -> str:
    """Join `names` as "a, b and c"."""
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
