"""The ranking as a table, for a terminal or for a paper."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lightning_qdaq.analysis.display.table_style import Bold, Style, check_names, check_style
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.labels import count_statuses, some
from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.values import (
    ABSENT,
    number_style,
    parameter_columns,
    show_mean,
    varied,
)
from lightning_qdaq.text import show_params

_OWN = ("#", "code", "interval", "seeds", "tied", "note")


@dataclass(frozen=True)
class Ranking:
    """Rows, the metrics that they show, and what stands above and below them.

    Attributes:
        places: Each row's rank within its group, which it keeps in a slice.
        groups: The index of each row's group.
        by: The parameters that make the groups.
        verdicts: Gives a sentence for each group, or none at all. That takes SciPy, so it waits
            until the table is shown.
        confirmations: What the new seeds have shown, for each group that had some.
    """

    rows: tuple[Row, ...]
    places: tuple[int, ...]
    groups: tuple[int, ...]
    metrics: tuple[str, ...]
    by: tuple[str, ...] = ()
    verdicts: Callable[[], Sequence[str]] = tuple
    notes: tuple[str, ...] = ()
    confirmations: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def only(self, indices: Sequence[int]) -> Ranking:
        """Return the ranking with only these rows."""
        return replace(
            self,
            rows=tuple(self.rows[index] for index in indices),
            places=tuple(self.places[index] for index in indices),
            groups=tuple(self.groups[index] for index in indices),
        )


@dataclass(frozen=True)
class _Column:
    title: str
    cells: Sequence[str]
    right: bool = False
    shown: bool = True
    bold: Collection[int] = ()


def make_table(ranking: Ranking, style: Style, limit: int | None = None, rest: str = "") -> Table:
    """Lay out the ranking. ``rest`` names the way to see the rows past ``limit``."""
    check_style(style, ranking.metrics)
    indices = _best_indices(ranking, limit)
    shown = ranking.only(indices)
    params = parameter_columns([row.params for row in ranking.rows])
    telling = varied(params)
    in_order = [*(name for name in ranking.by if name in params), *params]
    available = {"#": _Column("#", [str(place) for place in shown.places], right=True)}
    for name in in_order:
        cells = [params[name][index] for index in indices]
        key = _key("params", name, ranking.metrics)
        available[key] = _Column(name, cells, shown=name in telling)
    available |= _result_columns(shown, style, has_params=bool(params))
    for option in ("columns", "names"):
        check_names(option, getattr(style, option) or (), available, "column")
    keys = style.columns or [key for key, column in available.items() if column.shown]
    columns = [available[key] for key in keys]

    notes = [*ranking.notes, *_certainty(ranking, style)]
    fixed = [
        f"{name}={cells[0]}"
        for name, cells in params.items()
        if len(set(cells)) == 1 and _key("params", name, ranking.metrics) not in keys
    ]
    if fixed:
        notes.append(f"In every row: {' '.join(fixed)}")
    if any(row.mixed for row in shown.rows):
        notes.append("mixed: other code than that of the latest call had a part in this row.")
    if len(indices) < len(ranking.rows):
        total = len(ranking.rows)
        notes.append(f"The best {len(indices)} of {total:,} rows; {rest} shows them all.")
    notes += ranking.confirmations
    notes += [f"Warning: {text}" for text in ranking.warnings]
    return Table(
        headers=[_title(key, available[key], style) for key in keys],
        rows=[[column.cells[index] for column in columns] for index in range(len(indices))],
        right={index for index, column in enumerate(columns) if column.right},
        notes=notes,
        bold={(row, index) for index, column in enumerate(columns) for row in column.bold},
        lead=ranking.verdicts(),
    )


def _best_indices(ranking: Ranking, limit: int | None) -> list[int]:
    """Return the rows that fit into ``limit``: as many of each group, and at least its first."""
    groups = _indices_by_group(ranking)
    each = None if limit is None else max(limit // max(len(groups), 1), 1)
    return sorted(index for indices in groups for index in indices[:each])


def _indices_by_group(ranking: Ranking) -> list[list[int]]:
    groups = defaultdict(list)
    for index, group in enumerate(ranking.groups):
        groups[group].append(index)
    return list(groups.values())


def _result_columns(ranking: Ranking, style: Style, *, has_params: bool) -> dict[str, _Column]:
    """Return every column after the parameters that can be asked for, in the usual order."""
    rows = ranking.rows
    columns = {}
    if any(row.code for row in rows):
        columns["code"] = _Column("code", [row.code or ABSENT for row in rows])
    elif not has_params:
        columns["trial"] = _Column("trial", [row.trials[0].name for row in rows])
    for name in ranking.metrics:
        cells = [_result(row, name, style) for row in rows]
        bold = set()
        for indices in _indices_by_group(ranking):
            bold |= _bold({index: rows[index] for index in indices}, name, style.bold)
        columns[_key("metrics", name)] = _Column(name, cells, right=True, bold=bold)
    if style.intervals or "interval" in [*(style.columns or ()), *(style.names or ())]:
        metric = _beside_interval(ranking.metrics, style.columns or ())
        cells = [_interval(row, metric, style) for row in rows]
        shown = style.intervals and any(cell != ABSENT for cell in cells)
        of = (style.names or {}).get(_key("metrics", metric), metric)
        title = f"95% interval of {of}" if len(ranking.metrics) > 1 else "95% interval"
        columns["interval"] = _Column(title, cells, right=True, shown=shown)
    columns["seeds"] = _Column("seeds", [f"{row.n}/{row.expected}" for row in rows], right=True)
    columns["tied"] = _Column("tied", ["yes" if row.tied else "no" for row in rows], shown=False)
    ties = _ties(rows)
    remarks = [_remark(row, index in ties, style.marks) for index, row in enumerate(rows)]
    columns["note"] = _Column("note", remarks, shown=any(remarks))
    return columns


def _key(kind: str, name: str, taken: Collection[str] = ()) -> str:
    return f"{kind}.{name}" if name in _OWN or name in taken else name


def _title(key: str, column: _Column, style: Style) -> str:
    title = (style.names or {}).get(key, column.title)
    is_metric = column.right and key not in _OWN
    marked = is_metric and style.is_percent(column.title) and "%" not in title
    return f"{title} (%)" if marked else title


def _result(row: Row, metric: str, style: Style) -> str:
    value, (scale, digits) = row.metrics[metric], style.scale_and_digits(metric)
    unscored = all(trial.score is None for seed in row.seeds for trial in seed)
    if math.isnan(value.mean) and unscored:
        return ABSENT
    return show_mean(value.mean * scale, value.std * scale, digits)


def _beside_interval(metrics: Sequence[str], keys: Sequence[str]) -> str:
    """Return the metric that a reader takes the interval for: the nearest, left before right."""
    place = keys.index("interval") if "interval" in keys else 0
    by_key = {_key("metrics", name): name for name in metrics}
    nearest = (*reversed(keys[:place]), *keys[place:])
    return next((name for key in nearest for own, name in by_key.items() if key == own), metrics[0])


def _interval(row: Row, metric: str, style: Style) -> str:
    scale, digits = style.scale_and_digits(metric)
    low, high = (end * scale for end in row.metrics[metric].interval)
    if math.isnan(low):
        return ABSENT
    form = number_style(max(abs(low), abs(high))) if digits is None else f".{digits}f"
    return f"{low:{form}} to {high:{form}}"


def _bold(rows: Mapping[int, Row], metric: str, bold: Bold) -> set[int]:
    """Return the indices of those of one group's rows whose value is set in bold."""
    scored = {i: row for i, row in rows.items() if math.isfinite(row.metrics[metric].mean)}
    if bold == "tied":
        return {i for i, row in scored.items() if row.leads or (row.tied and row.n == row.expected)}
    if not isinstance(bold, Mapping):
        return {index for index, row in scored.items() if bold and row.leads}
    means = {
        index: row.metrics[metric].mean
        for index, row in scored.items()
        if metric in bold and row.n == row.expected and row.dropped is None
    }
    best = (max if bold.get(metric) == "max" else min)(means.values(), default=None)
    return {index for index, mean in means.items() if mean == best}


def _ties(rows: Sequence[Row]) -> set[int]:
    """Return the rows to mark. If the first has one seed all would be, and a note says so."""
    tied = {index for index, row in enumerate(rows) if row.tied and not row.leads}
    return {index for index in tied if _leader_seeds(rows[index]) > 1}


def _leader_seeds(row: Row) -> int:
    standings = row.standings
    return standings.entries[standings.leader].score.n if standings else 0


def _certainty(ranking: Ranking, style: Style) -> Iterator[str]:
    """Yield the notes that say which rows the seeds cannot tell from the first of their group."""
    groups = [[ranking.rows[i] for i in indices] for indices in _indices_by_group(ranking)]
    contests = [
        rows
        for rows in groups
        if rows[0].leads and sum(math.isfinite(row.score.mean) for row in rows) > 1
    ]
    if not contests:
        return
    if any(rows[0].n < 2 for rows in contests):
        yield "With one seed, nothing can be said of whether the first row's lead is chance."
    ties = sorted(_ties(ranking.rows))
    if ties and style.marks:
        yield "tied: the seeds so far cannot tell that this row is behind the first (95% level)."
    elif ties:
        names = [str(ranking.places[index]) for index in ties]
        if len(groups) > 1:
            names = [show_params(ranking.rows[index].params) for index in ties]
        listed = ", ".join(names)
        yield f"The seeds cannot tell that these rows are behind the first (95% level): {listed}."


def _remark(row: Row, tied: bool, marks: bool) -> str:
    others = [trial for trial in row.trials if trial.status != "completed"]
    statuses = {trial.status for trial in row.trials}
    state = others[0].status if others and len(statuses) == 1 else count_statuses(others)
    lacking = [show_params(values) for values in row.lacking]
    remarks = [
        "baseline" if row.baseline else "",
        "tied" if tied and marks else "",
        "" if row.dropped and len(statuses) == 1 else state,
        f"lacks {some(lacking)}" if lacking and row.dropped is None else "",
        "mixed" if row.mixed else "",
        row.dropped and f"{'pruned' if 'pruned' in statuses else 'dropped'}: {row.dropped}",
    ]
    return ", ".join(filter(None, remarks))
