"""The page's charts, as SVG paths.

Matplotlib does not draw these: importing it takes most of the second in which ``qdaq report``
answers, and here every mark can name its trial under the pointer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from lightning_qdaq.analysis.display.curves import GREY, Curves, colour_of, spans_decades
from lightning_qdaq.analysis.display.summary import Summary
from lightning_qdaq.analysis.display.timing import Stay, call_limits, place_names
from lightning_qdaq.analysis.labels import row_labels
from lightning_qdaq.analysis.report.axes import Axis, category_axis, number_axis
from lightning_qdaq.analysis.values import drawable, shorten, show_mean
from lightning_qdaq.text import show_duration

STATUS_COLOURS = {
    "completed": "#4c9f70",
    "pruned": "#9aa5b1",
    "running": "#56b4e9",
    "interrupted": "#e6b800",
    "timeout": "#cc79a7",
    "failed": "#d1382c",
    "cancelled": "#52606d",
    "pending": "#e4e7eb",
}
_CHARACTER, _ROW, _ARM = 7, 22, 4  # Pixels.
_MOST_COLUMNS, _MOST_ROWS = 7, 24

Point = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Mark:
    """One path. ``kind`` is its class in the style sheet, and ``title`` its tooltip."""

    kind: str
    path: str
    colour: str
    title: str


@dataclass
class Chart:
    x: Axis
    y: Axis
    width: int = 500
    height: int = 290
    marks: list[Mark] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.left = 30 + _CHARACTER * max((len(label) for _, label in self.y.ticks), default=0)
        self.right, self.top, self.bottom = self.width - 14, 8, self.height - 40

    def across(self, x: float) -> float:
        return round(self.left + self.x.fraction(x) * (self.right - self.left), 1)

    def down(self, y: float) -> float:
        return round(self.bottom - self.y.fraction(y) * (self.bottom - self.top), 1)

    def draw(self, kind: str, points: Iterable[Point], colour: str, title: str = "") -> None:
        """Join the points, and leave a gap at each NaN. The ``h0`` makes a lone point a dot."""
        runs = [
            "L".join(f"{self.across(x)} {self.down(y)}" for x, y in run)
            for gap, run in groupby(points, key=lambda point: math.isnan(point[1]))
            if not gap
        ]
        if runs:
            self.marks.append(Mark(kind, "".join(f"M{run}h0" for run in runs), colour, title))

    def cross(self, point: Point, colour: str, title: str) -> None:
        x, y = self.across(point[0]) - _ARM, self.down(point[1])
        down, up = f"{y + _ARM:.1f}", f"{y - _ARM:.1f}"
        left, right = f"{x:.1f}", f"{x + 2 * _ARM:.1f}"
        path = f"M{left} {up}L{right} {down}M{left} {down}L{right} {up}"
        self.marks.append(Mark("cross", path, colour, title))


def curve_chart(data: Curves) -> Chart:
    means = [mean for curve in data.curves for mean in curve.mean]
    bands = [
        (curve.colour, list(run))
        for curve in data.curves
        if curve.colour != GREY
        for gap, run in groupby(
            zip(curve.x, curve.mean, curve.std, strict=True), key=lambda p: math.isnan(p[1])
        )
        if not gap
    ]
    outlines = [
        (colour, [(x, m + s) for x, m, s in run] + [(x, m - s) for x, m, s in reversed(run)])
        for colour, run in bands
    ]
    log = spans_decades(means)
    extent = means if log else means + [y for _, outline in outlines for _, y in outline]
    chart = Chart(
        number_axis(data.clock, (x for curve in data.curves for x in curve.x), whole=True),
        number_axis(data.metric, extent, log=log),
    )
    for curve in reversed(data.curves):  # The best is drawn last, on top.
        for colour, outline in outlines:
            if colour == curve.colour:
                chart.draw("band", outline, colour)
        kind = "dot" if len(curve.x) == 1 else "faint" if curve.colour == GREY else "line"
        chart.draw(kind, zip(curve.x, curve.mean, strict=True), curve.colour, curve.label)
    return chart


def parameter_chart(summary: Summary, name: str, cells: Sequence[str]) -> Chart:
    """Draw a dot per completed trial. ``cells`` has the parameter's text in each row."""
    values = {
        cell: drawable(row.params.get(name)) for cell, row in zip(cells, summary, strict=True)
    }
    dots = [
        (rank, trial)
        for rank, row in enumerate(summary)
        for trial in row.trials
        if trial.status == "completed" and not math.isnan(drawable(trial.score))
    ]
    scores = [drawable(trial.score) for _, trial in dots]
    score_axis = number_axis(summary.metric, scores, log=spans_decades(scores))
    numeric = not any(map(math.isnan, values.values()))
    order = sorted(values, key=values.__getitem__) if numeric else list(values)[:_MOST_ROWS]
    places: dict[str, float] = {cell: index for index, cell in enumerate(order)}
    # No more than the dots need, or they would seem to stand for other values.
    scatter, sideways = min(0.4, 0.03 * len(dots) / len(order)), False
    if len(order) <= _MOST_COLUMNS and len(order) * (max(map(len, order)) + 1) * _CHARACTER < 400:
        chart = Chart(category_axis(name, order), score_axis)
    elif numeric:
        log = spans_decades(values.values(), 2)
        chart = Chart(number_axis(name, values.values(), log=log), score_axis)
        places, scatter = values, 0.0
    else:
        title = name if len(order) == len(values) else f"{name} (best {len(order)})"
        rows = category_axis(title, [shorten(cell, 27) for cell in order], downwards=True)
        chart = Chart(score_axis, rows, height=max(290, 50 + 16 * len(order)))
        sideways = True

    labels = row_labels(summary)
    for index, ((rank, trial), score) in reversed(list(enumerate(zip(dots, scores, strict=True)))):
        if cells[rank] in places:
            # Multiples of the golden ratio spread dots evenly, the same way each time.
            place = places[cells[rank]] + scatter * ((index * 0.618 + 0.5) % 1 - 0.5)
            title = f"{labels[rank]} seed={trial.seed}: {show_mean(score)}"
            point = (score, place) if sideways else (place, score)
            chart.draw("dot", [point], colour_of(rank), title)
    return chart


def timeline_chart(stays: Sequence[Stay]) -> Chart:
    names = place_names(stays)
    rows = {place: index for index, place in enumerate(names)}
    length = max(stay.end for stay in stays)
    unit, word = (
        (3600, "hours") if length > 18_000 else (60, "minutes") if length > 300 else (1, "seconds")
    )
    chart = Chart(
        number_axis(word, [0.0, length / unit]),
        category_axis("", list(names.values()), downwards=True),
        width=1040,
        height=50 + _ROW * len(names),
    )
    for stay in sorted(stays, key=lambda stay: stay.status != "completed"):  # Trouble on top.
        row, start, end = rows[stay.slot, stay.place], stay.start / unit, stay.end / unit
        end = max(end, start + length / unit / 300)  # A trial that failed at once must show.
        chart.draw(
            "bar",
            [(start, row - 0.36), (end, row - 0.36), (end, row + 0.36), (start, row + 0.36)],
            STATUS_COLOURS.get(stay.status, GREY),
            f"{stay.trial.name}: {stay.status}, {show_duration(stay.end - stay.start)}",
        )
    for start, _ in list(call_limits(stays).values())[1:]:
        ends = [(start / unit, -0.5), (start / unit, len(names) - 0.5)]
        chart.draw("divider", ends, "#000000", "The next call")
    return chart
