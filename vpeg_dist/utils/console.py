"""Tables and progress bars. Redirected output gets plain progress lines instead of a bar."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

PROGRESS_LINE_INTERVAL_SECONDS = 10
BURST_INTERVAL_SECONDS = 0.05

logger = logging.getLogger(__name__)
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
if not console.is_terminal:
    console.width = 200  # Redirected output has no width limit, so tables should not wrap.


def build_table(rows: Sequence[Sequence[str]]) -> Table:
    """Build a table whose header is `rows[0]`, with every column but the first right-aligned."""
    table = Table(box=None, header_style="bold")
    for column_index, heading in enumerate(rows[0]):
        table.add_column(heading, justify="right" if column_index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*row)
    return table


class _ProgressSample(NamedTuple):
    timestamp: float
    completed_count: int


class _ProgressReporter:
    """Update one task of a progress bar, and emit a progress line at a limited rate."""

    def __init__(self, progress_bar: Progress, title: str, total: int) -> None:
        self._progress_bar = progress_bar
        self._title = title
        self._total = total
        self._task_id = progress_bar.add_task(title, total=total, status="starting")
        self._samples: list[_ProgressSample] = []
        self._last_line_time = time.monotonic()

    def update_progress(self, completed_count: int, status: str) -> None:
        """Show `completed_count` and `status`, followed by the estimated remaining time."""
        now = time.monotonic()
        remaining_seconds = self._estimate_remaining_seconds(_ProgressSample(now, completed_count))
        if remaining_seconds is not None:
            status += f"  {remaining_seconds // 60}:{remaining_seconds % 60:02d} left"
        self._progress_bar.update(self._task_id, completed=completed_count, status=status)
        is_line_due = now - self._last_line_time > PROGRESS_LINE_INTERVAL_SECONDS
        if completed_count == self._total or is_line_due:
            line = f"{self._title} {completed_count}/{self._total}  {status}".rstrip()
            logger.debug("%s", line)
            if not console.is_terminal:
                console.print(line)
            self._last_line_time = now

    def _estimate_remaining_seconds(self, sample: _ProgressSample) -> int | None:
        """Extrapolate the rate between the second stored sample and `sample`, once there is one.

        A resumed run reports its completed steps in one burst, and start-up time follows that
        burst. Neither reflects the rate, so a burst is one sample and the first sample is skipped.
        """
        samples = self._samples
        if samples and sample.timestamp - samples[-1].timestamp < BURST_INTERVAL_SECONDS:
            samples[-1] = sample
            return None
        if len(samples) < 2:
            samples.append(sample)
            return None
        baseline = samples[1]
        if not baseline.completed_count < sample.completed_count < self._total:
            return None
        elapsed_seconds = sample.timestamp - baseline.timestamp
        remaining_count = self._total - sample.completed_count
        measured_count = sample.completed_count - baseline.completed_count
        return round(elapsed_seconds * remaining_count / measured_count)


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Show progress towards `total`, and yield the callback `(completed_count, status)`."""
    with Progress(
        TextColumn(title, markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        disable=not console.is_terminal,
    ) as progress_bar:
        yield _ProgressReporter(progress_bar, title, total).update_progress
