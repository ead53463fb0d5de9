"""The cells of a paper's table: which configuration each stands for, and what it has measured."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.doubts import require_winner
from lightning_qdaq.analysis.groups import Group, Study, key_of, partition, values_of
from lightning_qdaq.analysis.ranking import Reading, Row, rank, sample
from lightning_qdaq.analysis.statistics.bound import tied_with_best
from lightning_qdaq.analysis.statistics.inference import Interval, Sample
from lightning_qdaq.analysis.values import as_number
from lightning_qdaq.outcomes import Mode, TrialResult

# The word in a metric's name that says on which data it was measured.
_SPLIT = re.compile(r"(?<![a-z])(validation|valid|val|test)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Cell:
    """One entry of a table.

    Attributes:
        params: The configuration that had the best score among those that fit the cell.
        mean: Of the table's metric, over the seeds.
        std: The sample standard deviation; NaN for fewer than two seeds.
        n: How many seeds completed.
        expected: How many seeds it has.
        confirmed: Whether those are confirming seeds, which had no part in the choice.
        best: Whether it has the best mean of its column.
        tied: Whether the seeds cannot tell it from the best of its column. The best is tied too.
        configurations: From how many it was chosen.
        trials: How many trials those configurations have had, confirming ones aside.
        row: The configuration's row in the ranking.
    """

    params: dict[str, Any]
    mean: float
    std: float
    n: int
    expected: int
    confirmed: bool
    configurations: int
    trials: int
    row: Row = field(repr=False, compare=False)
    best: bool = False
    tied: bool = False

    @property
    def interval(self) -> Interval:
        """The 95% t interval of ``mean``, as ``(low, high)``; NaN for fewer than two seeds."""
        return Sample(self.mean, self.std, self.n).interval


@dataclass(frozen=True)
class Cells:
    """A table before it is written.

    Attributes:
        rows: Each row's parameters. ``columns`` has those of the columns, or one empty dict.
        cells: By the index of the row and the column. A cell that no trial fits is left out, and so
            is one that has no completed seed. One whose seeds lack the metric has a mean of NaN.
        across: The parameters of ``by`` whose values competed for a cell.
    """

    rows: list[dict[str, Any]]
    columns: list[dict[str, Any]]
    cells: dict[tuple[int, int], Cell]
    across: list[str]

    def mean_ranks(self, mode: Mode) -> tuple[list[float], int]:
        """Return each row's mean rank, and over how many columns it is taken.

        Only the columns count in which every row has a value. Equal means share their ranks.
        """
        from scipy.stats import rankdata

        sign = -1 if mode == "max" else 1
        ranks = []
        for column in range(len(self.columns)):
            cells = [self.cells.get((row, column)) for row in range(len(self.rows))]
            means = [sign * cell.mean for cell in cells if cell and math.isfinite(cell.mean)]
            if len(means) == len(self.rows):
                ranks.append(rankdata(means))
        if not ranks:
            return [math.nan] * len(self.rows), 0
        return [float(sum(own) / len(ranks)) for own in zip(*ranks, strict=True)], len(ranks)


@dataclass(frozen=True, slots=True)
class _Entrant:
    """A row of some group's ranking, as it competes for a cell."""

    group: Group
    row: Row


def differ_only_by_split(metric: str, other: str) -> bool:
    """Return whether two metrics are one measure on two splits, as ``val/acc`` and ``test/acc``."""
    return _SPLIT.sub("val", metric) == _SPLIT.sub("val", other)


def fill_cells(
    study: Study,
    row_names: Sequence[str],
    column_names: Sequence[str],
    read: Reading,
    mode: Mode,
) -> Cells:
    """Choose each cell's configuration by its score, and measure it with ``read``.

    Args:
        mode: The direction of what ``read`` gives. It decides only which cells are best and tied.
    """
    trials, design = study.trials, study.design
    rows, columns = _axis(trials, design, row_names), _axis(trials, design, column_names)
    row_places = {key: place for place, key in enumerate(rows)}
    column_places = {key: place for place, key in enumerate(columns)}
    names = [*row_names, *column_names]

    entrants: dict[tuple[int, int], list[_Entrant]] = defaultdict(list)
    part_of: dict[tuple[int, int], str] = {}
    for group in study.groups:
        for row in group.rows:
            # A row that is a mean over a parameter of the table enters a cell for each value.
            for part, (trial, *_) in partition(row.trials, design, names).items():
                place = (
                    row_places[key_of(trial, design, row_names)],
                    column_places[key_of(trial, design, column_names)],
                )
                entrants[place].append(_Entrant(group, row))
                part_of[place] = part
    if any(len(own) > 1 for own in entrants.values()):
        require_winner(trials, study.objective)

    cells, chosen = {}, {}
    for place, own in entrants.items():
        best = _best(own, design)
        if best is not None:
            chosen[place] = best
            cells[place] = _measure(best, own, names, part_of[place], read)
    for column in range(len(columns)):
        places = [(row, column) for row in range(len(rows)) if (row, column) in cells]
        # Rows of one race were looked at after every seed, and need the evidence that it needs.
        is_one_contest = len({chosen[place].group for place in places}) == 1
        looks = design.standard.looks if is_one_contest else 1
        marked = _mark([cells[place] for place in places], mode, looks)
        cells.update(zip(places, marked, strict=True))
    across = [name for name in design.by if any(_differ(own, name) for own in entrants.values())]
    return Cells(list(rows.values()), list(columns.values()), cells, across)


def _axis(
    trials: Sequence[TrialResult], design: Design, names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return the values along one side: numbers from low to high, and others as first seen."""
    parts = partition(trials, design, names)
    axis = {key: values_of(members[0], names) for key, members in parts.items()}
    if len(names) == 1 and all(as_number(v.get(names[0])) is not None for v in axis.values()):
        return dict(sorted(axis.items(), key=lambda item: item[1][names[0]]))
    return axis


def _best(entrants: Sequence[_Entrant], design: Design) -> _Entrant | None:
    """Return the entrant that ranks highest, if it has completed. Each group's come best first."""
    if len(entrants) == 1:
        return entrants[0] if entrants[0].row.n else None
    firsts: dict[Group, _Entrant] = {}
    for entrant in entrants:
        if math.isfinite(entrant.row.score.mean):
            firsts.setdefault(entrant.group, entrant)
    finalists = list(firsts.values())
    if len(finalists) < 2:
        return finalists[0] if finalists else None
    trials = [trial for entrant in finalists for trial in entrant.row.trials]
    # A group's best may have been dropped there, if the cell holds only part of the group.
    winner = rank(trials, finalists[0].group.objective.mode, replace(design, dropped={}))[0]
    return next(entrant for entrant in finalists if entrant.row.trials[0] is winner.trials[0])


def _measure(
    best: _Entrant, entrants: Sequence[_Entrant], names: Sequence[str], part: str, read: Reading
) -> Cell:
    design = best.group.design

    def in_cell(trials: Sequence[TrialResult]) -> tuple[TrialResult, ...]:
        if not set(names).intersection(design.over):
            return tuple(trials)
        return tuple(trial for trial in trials if key_of(trial, design, names) == part)

    shown = _confirming_row(best) or best.row
    values = sample([in_cell(seed) for seed in shown.seeds], read)
    spent = [trial for entrant in entrants for trial in in_cell(entrant.row.trials)]
    tried = [e for e in entrants if any(trial.status != "pending" for trial in e.row.trials)]
    return Cell(
        params=best.row.params | values_of(in_cell(best.row.trials)[0], names),
        mean=values.mean,
        std=values.std,
        n=values.n,
        expected=shown.expected,
        confirmed=shown is not best.row,
        configurations=len(tried),
        trials=sum(trial.status != "pending" for trial in spent),
        row=best.row,
    )


def _confirming_row(entrant: _Entrant) -> Row | None:
    """Return the entrant's row on the confirming seeds, if one of those has completed."""
    design = entrant.group.design
    configs = {design.config(trial) for trial in entrant.row.trials}
    for row in entrant.group.confirmation.rows:
        if row.n and design.config(row.trials[0]) in configs:
            return row
    return None


def _mark(column: Sequence[Cell], mode: Mode, looks: float) -> list[Cell]:
    """Return the cells of a column, with ``best`` and ``tied`` set."""
    means = [cell.mean for cell in column if math.isfinite(cell.mean)]
    if not means:
        return list(column)
    best = max(means) if mode == "max" else min(means)
    tied = tied_with_best([Sample(cell.mean, cell.std, cell.n) for cell in column], mode, looks)
    return [
        replace(cell, best=cell.mean == best, tied=is_tied or cell.mean == best)
        for cell, is_tied in zip(column, tied, strict=True)
    ]


def _differ(entrants: Sequence[_Entrant], name: str) -> bool:
    """Return whether the groups of the entrants have different values of the parameter."""
    groups = {entrant.group for entrant in entrants}
    return len({key_of(group.trials[0], group.design, [name]) for group in groups}) > 1
