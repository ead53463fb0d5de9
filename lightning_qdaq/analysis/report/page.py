"""Gather what the page shows, and fill in its template."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from lightning_qdaq import __version__
from lightning_qdaq.analysis import failures
from lightning_qdaq.analysis.cells import differ_only_by_split
from lightning_qdaq.analysis.display import timing
from lightning_qdaq.analysis.display.curves import (
    COLOURS,
    GREY,
    Curves,
    colour_of,
    curve_metrics,
    curve_panels,
    learning_curves,
)
from lightning_qdaq.analysis.display.paper_table import make_paper_table
from lightning_qdaq.analysis.display.ranking_table import make_table
from lightning_qdaq.analysis.display.summary import Summary, summarize
from lightning_qdaq.analysis.display.table_style import Style
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.groups import Group, Study
from lightning_qdaq.analysis.labels import count_statuses, row_labels, row_names
from lightning_qdaq.analysis.report import charts, origins, verdict_charts
from lightning_qdaq.analysis.report.charts import Chart
from lightning_qdaq.analysis.values import numeric_metrics, parameter_columns, shorten
from lightning_qdaq.text import counted, printable, show_duration

_MOST_CURVES, _MOST_PANELS = 6, 24
# Beyond so many groups, a group's section has its tables but no charts, so that the page opens.
_MOST_CHARTED_GROUPS = 24

Legend = list[tuple[str, str]]  # Labels and their colours.


@dataclass(frozen=True)
class _RaceSection:
    note: str
    means: Chart | None
    seeds: Chart
    key: Legend
    undrawn: int


@dataclass(frozen=True)
class _ConfirmationSection:
    sentence: str | None
    table: Table
    legend: Legend
    intervals: Chart | None


@dataclass(frozen=True)
class _GroupSection:
    """One group's ranking, and the charts about it."""

    name: str
    metric: str
    ranking: Table
    legend: Legend
    confirmation: _ConfirmationSection | None
    intervals: Chart | None = None
    race: _RaceSection | None = None
    curves: Sequence[Chart] = ()
    undrawn: Sequence[str] = ()
    parameters: Sequence[Chart] = ()


@dataclass(frozen=True)
class _Panel:
    title: str
    legend: Legend
    chart: Chart


def render_page(study: Study, warnings: Sequence[str], out: Path | None) -> str:
    """Return the page as HTML."""
    trials = [*study.trials, *study.design.confirming]
    groups = study.groups
    has_charts = len(groups) <= _MOST_CHARTED_GROUPS
    counts = [counted(sum(len(group.rows) for group in groups), "configuration")]
    if len(groups) > 1:
        counts.insert(0, counted(len(groups), "group"))
    stays = timing.timeline(trials)
    times = timing.measure_time(trials)
    template = _environment().get_template("page.html.jinja")
    return template.render(
        title="Sweep" if out is None else Path(os.path.abspath(out)).name,
        version=__version__,
        counts=[*counts, count_statuses(trials) or "no trials"],
        verdicts=study.verdict_lines,
        paper_tables=_paper_tables(study),
        panels=_panels(study),
        groups=[_group_section(group, has_charts=has_charts) for group in groups],
        warnings=warnings,
        grey=GREY,
        timeline=charts.timeline_chart(stays) if stays else None,
        statuses=_key({stay.status for stay in stays}),
        times=times,
        devices=timing.device_table(times),
        phases=timing.phase_table(times),
        phase_shares=timing.phase_shares(times),
        origin=origins.origin_table(trials),
        packages=origins.package_list(trials),
        failures=failures.by_cause(trial for trial in trials if trial.has_failed),
        within=lambda path: path.relative_to(out) if out and path.is_relative_to(out) else path,
    )


def _paper_tables(study: Study) -> dict[str, Table]:
    """Return a study's table of the score, after one for the test metric of the same name."""
    if len(study.groups) < 2 or not study.has_winner:
        return {}
    monitor = study.objective.monitor or ""
    known = numeric_metrics([*study.trials, *study.design.confirming])
    twins = [name for name in known if name != monitor and differ_only_by_split(name, monitor)]
    rows, columns = study.table_sides
    tables = [
        make_paper_table(study, rows, columns, metric, has_warnings=False)
        for metric in (*twins, None)
    ]
    return {table.metric: table.layout() for table in tables}


def _panels(study: Study) -> list[_Panel]:
    """Return the curves of a study's winners, with a panel for each column of its table."""
    _, columns = study.table_sides
    metrics = curve_metrics(study.trials, study.objective.monitor)
    if len(study.groups) < 2 or not study.is_ranked or not columns or not metrics:
        return []
    panels = filter(_is_drawable, curve_panels(study, metrics[0], columns)[:_MOST_PANELS])
    return [
        _Panel(data.title, [(c.label, c.colour) for c in data.curves], charts.curve_chart(data))
        for data in panels
    ]


def _group_section(group: Group, *, has_charts: bool) -> _GroupSection:
    summary = _summary(group)
    labels = row_labels(summary)
    colours = [colour_of(rank) for rank in range(len(summary))]
    section = _GroupSection(
        name=group.name,
        metric=summary.metric,
        ranking=_table(summary),
        legend=list(zip(labels, COLOURS, strict=False)),
        confirmation=_confirmation(group, summary, colours),
    )
    if not has_charts:
        return section

    metrics = curve_metrics(group.trials, group.objective.monitor)
    curves = [learning_curves(summary, metric) for metric in metrics[:_MOST_CURVES]]
    parameters = [
        charts.parameter_chart(summary, name, cells)
        for name, cells in parameter_columns([row.params for row in summary]).items()
        if len(set(cells)) > 1
    ]
    return replace(
        section,
        intervals=verdict_charts.interval_chart(summary, labels, colours, summary.metric),
        race=_race(summary, labels),
        curves=[charts.curve_chart(data) for data in curves if _is_drawable(data)],
        undrawn=metrics[_MOST_CURVES:],
        parameters=[chart for chart in parameters if chart.marks],
    )


def _is_drawable(data: Curves) -> bool:
    """Return whether there is a curve, which a metric that was reported once does not make."""
    return any(len(curve.x) > 1 for curve in data.curves)


def _summary(group: Group) -> Summary:
    return summarize(Study(group.trials, group.design, group.objective), None, "last", ())


def _table(summary: Summary) -> Table:
    """Return the ranking without its verdict and confirmation, which have their own places."""
    ranking = replace(summary.ranking, verdicts=tuple, confirmations=())
    return make_table(ranking, Style(marks=True, intervals=True))


def _key(statuses: set[str]) -> Legend:
    return [entry for entry in charts.STATUS_COLOURS.items() if entry[0] in statuses]


def _race(summary: Summary, labels: Sequence[str]) -> _RaceSection | None:
    if not any(row.dropped for row in summary):
        return None
    statuses = {status for row in summary for status in verdict_charts.seed_statuses(row).values()}
    return _RaceSection(
        note=verdict_charts.race_note(summary),
        means=verdict_charts.race_chart(summary, labels, summary.metric),
        seeds=verdict_charts.seeds_chart(summary, labels),
        key=_key(statuses),
        undrawn=max(len(summary) - verdict_charts.MOST_LANES, 0),
    )


def _confirmation(
    group: Group, ranking: Summary, colours: Sequence[str]
) -> _ConfirmationSection | None:
    if not group.confirmation.trials:
        return None
    rows = _summary(group.confirmation)
    colour_by_config = {
        (row.code, trial.config_id): colour
        for row, colour in zip(ranking, colours, strict=True)
        for trial in row.trials
    }
    own = [colour_by_config.get((row.code, row.trials[0].config_id), GREY) for row in rows]
    names = row_names(rows)
    return _ConfirmationSection(
        sentence=group.confirmation_sentence,
        table=_table(rows),
        legend=list(zip(names, own, strict=True)),
        intervals=verdict_charts.interval_chart(rows, names, own, rows.metric),
    )


def _environment() -> jinja2.Environment:
    def finalize(value: object) -> object:
        if hasattr(value, "__html__"):  # What a macro wrote is escaped already.
            return value
        return printable(str(value), keep="\n\t")

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lightning_qdaq.analysis.report", "."),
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
