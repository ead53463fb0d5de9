"""The page's charts of how sure the ranking is, and of where a race spent its seeds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from lightning_qdaq.analysis.display.curves import GREY, colour_of
from lightning_qdaq.analysis.ranking import Row, read_score, sample
from lightning_qdaq.analysis.report.axes import Axis, category_axis, number_axis
from lightning_qdaq.analysis.report.charts import STATUS_COLOURS, Chart
from lightning_qdaq.analysis.values import drawable, shorten, show_mean
from lightning_qdaq.text import counted

MOST_INTERVALS, MOST_LANES = 12, 40
_MOST_PATHS = 200
_WIDTH, _LANE = 1040, 16  # Pixels.
# A seed of several trials looks like the one that tells most.
_TELLING = ("failed", "timeout", "cancelled", "pruned", "running", "interrupted", "pending")


def interval_chart(
    rows: Sequence[Row], labels: Sequence[str], colours: Sequence[str], metric: str
) -> Chart | None:
    """Draw each row's seeds, their mean and its interval, if some row has an interval."""
    drawn = [i for i, row in enumerate(rows) if not math.isnan(drawable(row.mean))][:MOST_INTERVALS]
    ends = {i: [drawable(end) for end in rows[i].interval] for i in drawn}
    if all(math.isnan(low) for low, _ in ends.values()):
        return None
    values = {i: _seed_scores(rows[i]) for i in drawn}
    # The interval of two seeds is so wide that it would leave no room for the others.
    most = max(rows[i].n for i in drawn)
    extent = [end for i in drawn if rows[i].n >= min(most, 3) for end in ends[i]]
    chart = Chart(
        number_axis(metric, extent + [value for i in drawn for value in values[i]]),
        _lanes([labels[i] for i in drawn], 50),
        width=_WIDTH,
        height=50 + 22 * len(drawn),
    )
    for lane, i in enumerate(drawn):
        row, colour, (low, high) = rows[i], colours[i], ends[i]
        if not math.isnan(low + high):
            title = f"{labels[i]}: {show_mean(low)} to {show_mean(high)}"
            chart.draw("range", [(low, lane), (high, lane)], colour, title)
        for seed, value in zip(row.seeds, values[i], strict=True):
            title = f"{labels[i]} seed={seed[0].seed}: {show_mean(value)}"
            chart.draw("seed", [(value, lane)], colour, title)
        title = f"{labels[i]}: {show_mean(row.mean, row.std)}"
        chart.draw("mean", [(row.mean, lane - 0.32), (row.mean, lane + 0.32)], colour, title)
    return chart


def race_chart(rows: Sequence[Row], labels: Sequence[str], metric: str) -> Chart | None:
    """Draw each row's mean as its seeds came in. A cross ends that of a row that was dropped."""
    paths = {}
    for rank, row in enumerate(rows[:_MOST_PATHS]):
        scores = _seed_scores(row)
        means = [statistics.fmean(scores[: count + 1]) for count in range(len(scores))]
        points = [(count, mean) for count, mean in enumerate(means, 1) if not math.isnan(mean)]
        if points:
            paths[rank] = points
    if not paths:
        return None
    chart = Chart(
        number_axis("seeds", (x for path in paths.values() for x, _ in path), whole=True),
        number_axis(f"mean {metric} so far", (y for path in paths.values() for _, y in path)),
    )
    for rank, path in reversed(paths.items()):
        colour, reason = colour_of(rank), rows[rank].dropped
        kind = "dot" if len(path) == 1 and not reason else "faint" if colour == GREY else "line"
        chart.draw(kind, path, colour, labels[rank])
        if reason:
            chart.cross(path[-1], colour, f"{labels[rank]}: {reason}")
    return chart


def seeds_chart(rows: Sequence[Row], labels: Sequence[str]) -> Chart:
    """Draw a cell for each seed that a row has. What stays empty was saved."""
    rows, most = rows[:MOST_LANES], max(row.expected for row in rows)
    ticks = number_axis("", [1, most], whole=True).ticks
    chart = Chart(
        Axis("seeds", 0.5, most + 0.5, [tick for tick in ticks if 1 <= tick[0] <= most]),
        _lanes(labels[:MOST_LANES], 27),
        height=max(290, 50 + _LANE * len(rows)),
    )
    for lane, row in enumerate(rows):
        for place, (seed, status) in enumerate(seed_statuses(row).items(), 1):
            left, right, top, bottom = place - 0.47, place + 0.47, lane - 0.4, lane + 0.4
            chart.draw(
                "cell",
                [(left, top), (right, top), (right, bottom), (left, bottom)],
                STATUS_COLOURS[status],
                f"{labels[lane]} seed={seed}: {status}",
            )
    return chart


def seed_statuses(row: Row) -> dict[int, str]:
    found: dict[int, set[str]] = {}
    for trial in row.trials:
        found.setdefault(trial.seed, set()).add(trial.status)
    return {
        seed: next((status for status in _TELLING if status in statuses), "completed")
        for seed, statuses in found.items()
    }


def race_note(rows: Sequence[Row]) -> str:
    left = sum(row.dropped is not None for row in rows)
    used, full = sum(row.expected for row in rows), len(rows) * max(row.expected for row in rows)
    return (
        f"{left:,} of {counted(len(rows), 'configuration')} left early. Together the "
        f"configurations had {used:,} seeds; with as many as the longest, it would be {full:,}."
    )


def _seed_scores(row: Row) -> list[float]:
    return [drawable(sample([seed], read_score).mean) for seed in row.seeds]


def _lanes(labels: Sequence[str], width: int) -> Axis:
    return category_axis("", [shorten(label, width) for label in labels], downwards=True)
