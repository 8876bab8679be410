"""The result.json and report.html of an evaluated model."""

from pathlib import Path
from typing import Any

from vpeg_dist.evaluation.pages import embed_image, render_line_chart, write_page
from vpeg_dist.storage.files import write_json

Result = dict[str, Any]
MODEL_METHOD_NAME = "test"  # The evaluated model's prefix in metric names.
# The x and y labels of each curve that a result may hold. A curve has one list per method.
CURVE_AXES = {
    "by_step": ("frames ahead", "score of the best sample"),
    "by_samples": ("samples", "score of the best sample"),
    "ssim_by_step": ("frames ahead", "SSIM of the best sample"),
    "ssim_by_samples": ("samples", "SSIM of the best sample"),
}


def build_metrics_table(
    metrics: dict[str, float], headings: dict[str, str], model_name: str
) -> list[list[str]]:
    """Return a header row followed by one row per method.

    Args:
        metrics: Values under keys of the form `method/metric`.
        headings: The column heading of each metric to show, in column order.
        model_name: The label of the row of `MODEL_METHOD_NAME`.
    """
    split_keys = [key.partition("/") for key in metrics]
    methods = dict.fromkeys(method for method, _, metric in split_keys if metric in headings)
    available_metrics = {metric for _, _, metric in split_keys}
    columns = [metric for metric in headings if metric in available_metrics]
    rows = [["method", *(headings[metric] for metric in columns)]]
    for method in methods:
        cells = (_format_cell(metric, metrics.get(f"{method}/{metric}")) for metric in columns)
        rows.append([_get_method_label(method, model_name), *cells])
    return rows


def _get_method_label(method: str, model_name: str) -> str:
    return model_name if method == MODEL_METHOD_NAME else method


def _format_cell(metric: str, value: float | None) -> str:
    decimal_count = 2 if metric.startswith(("psnr", "fvd")) else 4
    return "" if value is None else f"{value:.{decimal_count}f}"


def write_report(directory: Path, result: Result) -> None:
    """Write `result` to `directory` as result.json and report.html.

    The page embeds every GIF and PNG file under the subdirectory `pictures`.
    """
    charts = []
    for curve_name, (x_label, y_label) in CURVE_AXES.items():
        lines = {
            _get_method_label(method, result["predictor"]): (range(1, len(values) + 1), values)
            for method, values in result.get(curve_name, {}).items()
        }
        if lines:
            charts.append(render_line_chart(lines, x_label, y_label))
    images = {
        str(path.relative_to(directory)): embed_image(path)
        for pattern in ("*.gif", "*.png")
        for path in sorted((directory / "pictures").rglob(pattern))
    }
    write_page(
        directory / "report.html",
        "run.html",
        title=f"{result['name']} under {result['protocol']}",
        result=result,
        charts=charts,
        images=images,
    )
    write_json(directory / "result.json", result)
