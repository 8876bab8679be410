"""Report output: self-contained HTML pages with embedded images and charts, and CSV files."""

import base64
import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vpeg_dist.storage.files import write_atomically

FORMULA_PREFIXES = tuple("=+-@\t\r")
MIN_LOG_TICK_RATIO = 1.3  # The labels of closer ticks would overlap.
# A method has the same color in every chart. Other labels take `FALLBACK_COLORS` in order.
METHOD_COLORS = {
    "unguided": "tab:orange",
    "paper": "tab:red",
    "ridge": "tab:green",
    "copy": "tab:purple",
    "plain_copy": "tab:pink",
    "random": "tab:olive",
    "constant_velocity": "tab:cyan",
    "frozen": "tab:gray",
    "blank": "tab:brown",
}
FALLBACK_COLORS = ("tab:blue", "black", "gold", "navy", "lime")


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    """Render the template `template_name` to `path`, HTML-escaping all `variables`."""
    environment = Environment(
        loader=PackageLoader("vpeg_dist"), autoescape=True, undefined=StrictUndefined
    )
    write_atomically(path, environment.get_template(template_name).render(variables).encode())


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write `rows` to `path`, escaping text that a spreadsheet would evaluate as a formula."""
    buffer = io.StringIO(newline="")
    csv.writer(buffer).writerows([_escape_formula(cell) for cell in row] for row in rows)
    write_atomically(path, buffer.getvalue().encode())


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def _to_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def embed_image(path: Path) -> str:
    """Return the PNG or GIF file at `path` as a data URI."""
    return _to_data_uri(path.read_bytes(), path.suffix[1:])


def render_line_chart(
    lines: Mapping[str, tuple[Sequence[float], Sequence[Any]]],
    x_label: str,
    y_label: str,
    log_x: bool = False,
) -> str:
    """Return a line chart as a PNG data URI.

    Args:
        lines: The x values and y values of each line, by legend label. The first line is thicker.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        log_x: Whether the x axis is logarithmic.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    fallback_colors = cycle(FALLBACK_COLORS)
    for index, (label, (x_values, y_values)) in enumerate(lines.items()):
        color = METHOD_COLORS.get(label) or next(fallback_colors)
        line_width = 1.2 if index else 2.6
        axes.plot(x_values, y_values, ".-", label=label, color=color, linewidth=line_width)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if log_x:
        candidates = sorted({value for x_values, _ in lines.values() for value in x_values})
        ticks = [
            tick
            for tick, next_tick in pairwise([*candidates, math.inf])
            if next_tick > MIN_LOG_TICK_RATIO * tick
        ]
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize=8)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return _to_data_uri(buffer.getvalue(), "png")
