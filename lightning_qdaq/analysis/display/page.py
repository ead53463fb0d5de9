"""A sweep as one self-contained web page."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from lightning_qdaq import __version__
from lightning_qdaq.analysis import failures, timing
from lightning_qdaq.analysis.curves import COLOURS, GREY, colour_of, curve_metrics, learning_curves
from lightning_qdaq.analysis.display import charts, verdict_charts
from lightning_qdaq.analysis.display.ranking_table import make_table
from lightning_qdaq.analysis.display.table_style import Style
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.labels import count_statuses, row_labels, row_names
from lightning_qdaq.analysis.summary import Summary
from lightning_qdaq.analysis.values import parameter_columns, shorten
from lightning_qdaq.text import counted, printable, show_duration

if TYPE_CHECKING:
    from lightning_qdaq.analysis.results import SweepResults

_MOST_CURVES = 6


def render_page(results: SweepResults) -> str:
    summary, monitor, out = results.summary(), results.monitor, results.out
    trials, labels = [*results, *results.confirmation], row_labels(summary)
    colours = [colour_of(rank) for rank in range(len(summary))]
    metrics = curve_metrics(results, monitor)
    curves = [learning_curves(summary, metric) for metric in metrics[:_MOST_CURVES]]
    # A metric that was reported once, such as a test score, makes no curve.
    curves = [data for data in curves if any(len(curve.x) > 1 for curve in data.curves)]
    columns = parameter_columns([row.params for row in summary])
    parameters = [
        charts.parameter_chart(summary, name, cells)
        for name, cells in columns.items()
        if len(set(cells)) > 1
    ]
    stays = timing.timeline(trials)
    times = timing.measure_time(trials)
    template = _environment().get_template("page.html.jinja")
    return template.render(
        title="Sweep" if out is None else Path(os.path.abspath(out)).name,
        version=__version__,
        counts=[counted(len(summary), "configuration"), count_statuses(trials) or "no trials"],
        metric=summary.metric,
        ranking=_table(summary),
        warnings=summary.ranking.warnings,
        intervals=verdict_charts.interval_chart(summary, labels, colours, summary.metric),
        race=_race(summary, labels),
        confirmation=_confirmation(results, summary, colours),
        legend=list(zip(labels, COLOURS, strict=False)),
        grey=GREY,
        curves=[charts.curve_chart(data) for data in curves],
        undrawn=metrics[_MOST_CURVES:],
        parameters=[chart for chart in parameters if chart.marks],
        timeline=charts.timeline_chart(stays) if stays else None,
        statuses=_key({stay.status for stay in stays}),
        times=times,
        devices=timing.device_table(times),
        phases=timing.phase_table(times),
        phase_shares=timing.phase_shares(times),
        failures=failures.by_cause([*results.failed, *results.confirmation.failed]),
        within=lambda path: path.relative_to(out) if out and path.is_relative_to(out) else path,
    )


def _table(summary: Summary) -> Table:
    """The warnings and the confirmation have sections of their own."""
    ranking = replace(summary.ranking, warnings=(), confirmation=None)
    return make_table(ranking, Style(marks=True, intervals=True))


def _key(statuses: set[str]) -> list[tuple[str, str]]:
    return [entry for entry in charts.STATUS_COLOURS.items() if entry[0] in statuses]


def _race(summary: Summary, labels: Sequence[str]) -> dict[str, Any] | None:
    if not any(row.dropped for row in summary):
        return None
    return {
        "note": verdict_charts.race_note(summary),
        "means": verdict_charts.race_chart(summary, labels, summary.metric),
        "seeds": verdict_charts.seeds_chart(summary, labels),
        "key": _key({s for row in summary for s in verdict_charts.seed_statuses(row).values()}),
        "undrawn": len(summary[verdict_charts.MOST_LANES :]),
    }


def _confirmation(
    results: SweepResults, ranking: Summary, colours: Sequence[str]
) -> dict[str, Any] | None:
    if not results.confirmation:
        return None
    rows = results.confirmation.summary()
    known = {
        (r.code, t.config_id): c for r, c in zip(ranking, colours, strict=True) for t in r.trials
    }
    own = [known.get((row.code, row.trials[0].config_id), GREY) for row in rows]
    names = row_names(rows)
    return {
        "sentence": ranking.ranking.confirmation,
        "table": _table(rows),
        "legend": list(zip(names, own, strict=True)),
        "intervals": verdict_charts.interval_chart(rows, names, own, rows.metric),
    }


def _environment() -> jinja2.Environment:
    def finalize(value: object) -> object:
        if hasattr(value, "__html__"):  # What a macro wrote is escaped already.
            return value
        return printable(str(value), keep="\n\t")

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_qdaq.analysis.display", "."),
        autoescape=True,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        counted=counted,
        duration=show_duration,
        headline=failures.headline,
        log_tail=failures.log_tail,
        shorten=shorten,
    )
    return environment
