"""The line charts of reports."""

from matplotlib.figure import Figure

from vpeg_dist.evaluation.pages import render_line_chart


def test_method_has_the_same_color_in_every_chart(monkeypatch):
    chart_colors = []

    def record_colors(figure, *arguments, **options):
        chart_colors.append({line.get_label(): line.get_color() for line in figure.axes[0].lines})

    monkeypatch.setattr(Figure, "savefig", record_colors)
    for methods in (("anchored", "unguided", "ridge", "copy"), ("anchored", "copy", "unguided")):
        render_line_chart(dict.fromkeys(methods, ([1, 2], [1, 2])), "x", "y")
    first_colors, second_colors = chart_colors
    assert len(set(first_colors.values())) == 4
    assert second_colors.items() < first_colors.items()
