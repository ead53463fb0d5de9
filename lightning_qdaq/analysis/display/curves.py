"""Learning curves: a metric's mean and spread over seeds, as training goes on."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from typing import Any

from lightning_qdaq.analysis.groups import Study, key_of, partition, values_of
from lightning_qdaq.analysis.labels import row_labels, row_names
from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.values import CLOCKS, as_number, drawable, sample_std
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.text import show_params

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its pale yellow.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#b8bec6"
_POINTS_IN_COLOUR, _POINTS_IN_GREY = 500, 50


@dataclass(frozen=True, slots=True)
class Curve:
    """One configuration. ``mean`` is NaN where a seed diverged, and ``std`` 0 for one seed.

    Attributes:
        dashes: Tells apart curves that must share a colour. 0 is a solid line.
    """

    label: str
    colour: str
    x: list[float]
    mean: list[float]
    std: list[float]
    dashes: int = 0


@dataclass(frozen=True, slots=True)
class Curves:
    """One metric's curves, best configuration first. ``clock`` names what ``x`` counts."""

    metric: str
    clock: str
    curves: list[Curve]
    title: str = ""


@dataclass(frozen=True, slots=True)
class _Series:
    """A row to draw. Those that have the same ``key`` look alike in all panels."""

    row: Row
    label: str
    key: str


def colour_of(rank: int) -> str:
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def curve_metrics(trials: Iterable[TrialResult], monitor: str | None) -> list[str]:
    """Return the metrics that have a number in some history, the monitor first."""
    names: dict[str, None] = {}
    for trial in trials:
        for report in trial.history:
            for name, value in report.items():
                if name not in names and name not in CLOCKS and as_number(value) is not None:
                    names[name] = None
    return sorted(names, key=lambda name: name != monitor)


def learning_curves(rows: Sequence[Row], metric: str) -> Curves:
    """Return the curves of one ranking, in the colours of their places."""
    series = [_Series(row, label, "") for row, label in zip(rows, row_labels(rows), strict=True)]
    return _curves(series, [(colour_of(rank), 0) for rank in range(len(rows))], metric)


def curve_panels(study: Study, metric: str, by: Sequence[str]) -> list[Curves]:
    """Return the curves for each value of the parameters ``by``.

    If groups share a panel, it has only their winners, and a group's colour follows from those of
    its values that do not name the panel. Otherwise it has every row, and a configuration's colour
    is the same in all panels.
    """
    design = study.design
    parts = [
        Study(trials, replace(design, confirming=()), study.objective)
        for trials in partition(study.trials, design, by).values()
    ]
    shows_winners = study.is_ranked and any(len(part.groups) > 1 for part in parts)
    panels = [_winners(part, by) if shows_winners else _all_rows(part, by) for part in parts]

    # The best of every panel gets a colour before the second best of any.
    in_turn = (series for turn in zip_longest(*panels) for series in turn if series)
    places = {key: place for place, key in enumerate(dict.fromkeys(s.key for s in in_turn))}
    result = []
    for part, panel in zip(parts, panels, strict=True):
        looks = [_look(places[series.key], reuses_colours=shows_winners) for series in panel]
        title = show_params(values_of(part.trials[0], by))
        result.append(replace(_curves(panel, looks, metric), title=title))
    return result


def _winners(part: Study, by: Sequence[str]) -> list[_Series]:
    names = [name for name in part.design.by if name not in by]
    series = []
    for group in part.groups:
        winner = group.rows[0]
        label = show_params(values_of(winner.trials[0], names))
        if len(group.rows) > 1:
            label += f" ({row_names(group.rows)[0]})"
        series.append(_Series(winner, label, key_of(winner.trials[0], part.design, names)))
    return series


def _all_rows(part: Study, by: Sequence[str]) -> list[_Series]:
    rows = [row for group in part.groups for row in group.rows]
    series = []
    for row, label in zip(rows, row_labels(rows), strict=True):
        names = [name for name in row.params if name not in by]
        key = f"{row.code} {key_of(row.trials[0], part.design, names)}"
        series.append(_Series(row, label, key))
    return series


def _look(place: int, *, reuses_colours: bool) -> tuple[str, int]:
    """Return the colour and the dashes of a curve."""
    if not reuses_colours:
        return colour_of(place), 0
    dashes, colour = divmod(place, len(COLOURS))
    return COLOURS[colour], dashes


def _curves(series: Sequence[_Series], looks: Sequence[tuple[str, int]], metric: str) -> Curves:
    histories = [_histories(each.row, metric) for each in series]
    clock = _clock([history for seeds in histories for history in seeds])
    curves = [
        replace(_curve(each.label, colour, seeds, metric, clock), dashes=dashes)
        for each, (colour, dashes), seeds in zip(series, looks, histories, strict=True)
        if seeds
    ]
    return Curves(metric, clock, curves)


def spans_decades(values: Iterable[float], decades: int = 3) -> bool:
    """Return whether a logarithmic axis would show these numbers better than a linear one."""
    known = [value for value in values if not math.isnan(value)]
    return bool(known) and min(known) > 0 and max(known) >= min(known) * 10**decades


def _histories(row: Row, metric: str) -> list[list[dict[str, Any]]]:
    """Return those of the completed seeds; without one, those of the seeds as far as they came."""
    trials = [trial for seed in row.seeds for trial in seed] or row.trials
    histories = (
        [report for report in trial.history if as_number(report.get(metric)) is not None]
        for trial in trials
    )
    return [_without_result(history) for history in histories if history]


def _without_result(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out a dict that the function returned, which has no place among the epochs."""
    timed = [any(name in report for name in CLOCKS) for report in history[-2:]]
    return history[:-1] if timed == [True, False] else history


def _clock(histories: Sequence[Sequence[dict[str, Any]]]) -> str:
    def advances(name: str, history: Sequence[dict[str, Any]]) -> bool:
        ticks = [drawable(report.get(name)) for report in history]
        return all(before < after for before, after in pairwise([-math.inf, *ticks]))

    for name in CLOCKS:
        if all(advances(name, history) for history in histories):
            return name
    return "report"


def _curve(
    label: str, colour: str, seeds: Sequence[Sequence[dict[str, Any]]], metric: str, clock: str
) -> Curve:
    points = defaultdict(list)
    for history in seeds:
        for index, report in enumerate(history):
            points[index + 1 if clock == "report" else report[clock]].append(report[metric])
    ticks = sorted(points)
    stride = math.ceil(len(ticks) / (_POINTS_IN_GREY if colour == GREY else _POINTS_IN_COLOUR))
    ticks = sorted({*ticks[::stride], ticks[-1]})
    means, stds = [], []
    for tick in ticks:
        values = [drawable(value) for value in points[tick]]
        means.append(statistics.fmean(values))
        stds.append(sample_std(values, means[-1]) if len(values) > 1 else 0.0)
    return Curve(label, colour, ticks, means, stds)
