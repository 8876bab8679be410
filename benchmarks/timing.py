"""Time measurement and result tables, shared by all suites."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Workload = Callable[[], object]


@dataclass(kw_only=True)
class BenchmarkRow:
    """The duration of one operation, and that of its reference."""

    name: str
    seconds: float
    reference_name: str
    reference_seconds: float
    note: str = ""


def measure_seconds(
    *workloads: Workload, repeat_count: int = 5, warmup_count: int = 1
) -> list[float]:
    """Return the median duration of each of `workloads` over `repeat_count` calls.

    The calls are interleaved, so that machine noise affects all workloads equally. The first
    `warmup_count` calls of each are additional, and are discarded.
    """
    durations: list[list[float]] = [[] for _ in workloads]
    for _ in range(warmup_count + repeat_count):
        for workload, samples in zip(workloads, durations, strict=True):
            start_time = time.perf_counter()
            workload()
            samples.append(time.perf_counter() - start_time)
    return [statistics.median(samples[warmup_count:]) for samples in durations]


def measure_single_call(workload: Workload) -> float:
    """Return the duration in seconds of one call of `workload`, with no warmup."""
    [seconds] = measure_seconds(workload, repeat_count=1, warmup_count=0)
    return seconds


def print_table(rows: Iterable[BenchmarkRow]) -> None:
    """Print `rows` as a Markdown table, each as soon as it has been measured."""
    print("| benchmark | ms | reference | ms | ratio | |\n|---|---|---|---|---|---|")
    for row in rows:
        cells = [
            row.name,
            _format_milliseconds(row.seconds),
            row.reference_name,
            _format_milliseconds(row.reference_seconds),
            f"{row.reference_seconds / row.seconds:.2f}",
            row.note,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _format_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds > 0.1 else 1}f}"
