"""The table that goes into a paper: methods against data sets, each cell tuned."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_qdaq.analysis.cells import Cell, Cells, differ_only_by_split, fill_cells
from lightning_qdaq.analysis.display.records import (
    Columns,
    add_columns,
    csv_text,
    data_frame,
    write_file,
)
from lightning_qdaq.analysis.display.table_style import (
    Digits,
    Percent,
    Style,
    check_names,
    check_style,
)
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.groups import Study
from lightning_qdaq.analysis.labels import some
from lightning_qdaq.analysis.ranking import read_score
from lightning_qdaq.analysis.readings import At, readings, score_name
from lightning_qdaq.analysis.values import ABSENT, number_style, parameter_columns
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.store.rows import matching
from lightning_qdaq.text import counted, show_params

if TYPE_CHECKING:
    import pandas

CellBold = bool | Literal["tied", "best"]
_MEAN_RANK = "mean rank"


@dataclass(frozen=True)
class Caption:
    """What a reader must know of a table, beyond its cells.

    Attributes:
        metric: The name of what the cells show, and ``mode`` its direction.
        chosen_by: The score that chose the cells, as in ``"the highest mean val_acc"``.
        tuned: The parameters whose values are worth naming: those that are not constant.
        remarks: Further sentences, such as when the metric was read.
    """

    row_names: Sequence[str]
    column_names: Sequence[str]
    metric: str
    mode: Mode
    chosen_by: str
    tuned: Sequence[str]
    remarks: Sequence[str] = ()
    warnings: Sequence[str] = ()


class PaperTable:
    """What ``SweepResults.table`` returns. It shows as a table in a terminal and a notebook.

    ``table["sgd", "cifar-10"]`` is a cell, or ``None`` where the table has a dash. A side that
    several parameters make takes a tuple of values. Without columns, ``table["sgd"]`` will do.

    Attributes:
        metric: The name of what the cells show.
        rows: The values that name the rows, in order. ``columns`` has those of the columns.
    """

    def __init__(self, cells: Cells, caption: Caption, *, mean_rank: bool = False) -> None:
        self._cells = cells
        self._caption = caption
        self._shows_mean_rank = mean_rank
        self.metric = caption.metric
        self.rows = [_value(params, caption.row_names) for params in cells.rows]
        self.columns = [_value(params, caption.column_names) for params in cells.columns]

    def __getitem__(self, key: Any) -> Cell | None:
        caption = self._caption
        is_pair = isinstance(key, tuple) and len(key) == 2
        if caption.column_names and not is_pair:
            raise KeyError(f"A cell is table[row, column], not table[{key!r}].")
        row, column = key, None
        if caption.column_names or (is_pair and key[1] is None and key not in self.rows):
            row, column = key
        cell = self._cells.cells.get(
            (
                _find(row, self._cells.rows, caption.row_names),
                _find(column, self._cells.columns, caption.column_names),
            )
        )
        return cell if cell and not math.isnan(cell.mean) else None

    __iter__ = None  # Or Python would iterate by asking for the rows 0, 1, 2 and so on.

    def __repr__(self) -> str:
        return self.layout(mark="*").to_text()

    def _repr_html_(self) -> str:
        return self.layout().to_html()

    @property
    def mean_ranks(self) -> list[float]:
        """Each row's mean rank, over the columns in which every row has a value."""
        return self._cells.mean_ranks(self._caption.mode)[0]

    @property
    def notes(self) -> list[str]:
        """The sentences below the table, from which to write its caption."""
        return list(self.layout().notes)

    def to_markdown(
        self,
        digits: Digits = None,
        *,
        bold: CellBold = True,
        percent: Percent = False,
        names: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> str:
        """Return a Markdown table. The arguments are those of ``to_latex``."""
        return self.layout(Style(digits, False, percent, names, columns), bold).to_markdown()

    def to_latex(
        self,
        digits: Digits = None,
        *,
        bold: CellBold = True,
        percent: Percent = False,
        names: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
        booktabs: bool = False,
    ) -> str:
        """Return a ``tabular``, with the notes and warnings as comments above it.

        Args:
            digits: The number of decimals.
            bold: ``True`` or ``"tied"`` marks each column's best and the cells that cannot be told
                from it, and ``"best"`` only the best.
            percent: ``True`` multiplies the metric by 100.
            names: Plain text to show in the place of a parameter's name, or of one of its values.
            columns: The columns to show, in order, by the text that heads them.
            booktabs: Use the rules of that package. Otherwise the table needs none.
        """
        table = self.layout(Style(digits, False, percent, names, columns), bold)
        return table.to_latex(booktabs=booktabs)

    def to_pandas(self) -> pandas.DataFrame:
        """Return a row per cell, with its parameters and its numbers in full. Needs pandas."""
        return data_frame(self.records())

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> Path | str:
        """Write the table of ``to_pandas`` to ``path`` and return that, or else return the text."""
        text = csv_text(self.records())
        return text if path is None else write_file(path, text)

    def records(self) -> Columns:
        """Return the columns of ``to_pandas`` as lists."""
        cells = [cell for _, cell in sorted(self._cells.cells.items())]
        numbers: Columns = {
            "mean": [cell.mean for cell in cells],
            "std": [cell.std for cell in cells],
            "low": [cell.interval[0] for cell in cells],
            "high": [cell.interval[1] for cell in cells],
        }
        for name in ("n", "expected", "best", "tied", "confirmed", "configurations", "trials"):
            numbers[name] = [getattr(cell, name) for cell in cells]
        columns: Columns = {}
        add_columns(columns, "params", [cell.params for cell in cells], numbers)
        return columns | numbers

    def layout(self, style: Style | None = None, bold: CellBold = True, mark: str = "") -> Table:
        """Return the table as cells of text. ``mark`` stands in for bold where there is none."""
        style = style or Style()
        check_style(style, [self.metric])
        if bold not in (True, False, "tied", "best"):
            raise ArgumentError(f"bold is True, False, 'tied' or 'best', not {bold!r}.")
        names = style.names or {}
        labels = _Labels(self._cells, self._caption)
        check_names("names", names, [*labels.all(), self.metric, _MEAN_RANK], "name or value")
        check_names("columns", style.columns or (), labels.columns, "column")
        shown = list(range(len(labels.columns)))
        if style.columns:
            shown = [labels.columns.index(title) for title in style.columns]

        headers = [names.get(name, name) for name in self._caption.row_names]
        body = [[names.get(text, text) for text in texts] for texts in labels.rows]
        bold_cells = set()
        for column in shown:
            title = labels.column_title(column, names)
            is_marked = style.is_percent(self.metric) and "%" not in title
            headers.append(f"{title} (%)" if is_marked and len(labels.columns) == 1 else title)
            cells = [self._cells.cells.get((row, column)) for row in range(len(body))]
            for row, text in enumerate(_numbers(cells, style, self.metric)):
                is_bold = _is_bold(cells[row], bold)
                if is_bold:
                    bold_cells.add((row, len(body[row])))
                body[row].append(f"{mark} {text}" if mark and is_bold else text)

        notes = _notes(self._cells, self._caption, labels, style, bold, mark or "Bold")
        if self._shows_mean_rank:
            ranks, counted_columns = self._cells.mean_ranks(self._caption.mode)
            headers.append(names.get(_MEAN_RANK, _MEAN_RANK))
            for cells_of_row, rank in zip(body, ranks, strict=True):
                cells_of_row.append(ABSENT if math.isnan(rank) else f"{rank:.2f}")
            columns = counted(counted_columns, "column")
            notes.append(f"Mean rank: over the {columns} in which every row has a value.")
        notes += [f"Warning: {text}" for text in self._caption.warnings]
        right = range(len(self._caption.row_names), len(headers))
        return Table(headers, body, right, notes, bold_cells)


def make_paper_table(
    study: Study,
    rows: object,
    columns: object = None,
    metric: str | None = None,
    mode: Mode | None = None,
    at: At = "last",
    *,
    mean_rank: bool = False,
    has_warnings: bool = True,
) -> PaperTable:
    """Return the table that ``SweepResults.table`` describes."""
    row_names = study.parameter_names("rows", rows)
    column_names = study.parameter_names("columns", columns)
    if not row_names:
        raise ArgumentError("rows must name a parameter, as in table('method', 'dataset').")
    for name in row_names:
        if name in column_names:
            raise ArgumentError(f"{name!r} is in both rows and columns. Keep it in one of them.")

    objective = study.objective
    everyone = [*study.trials, *study.design.confirming]
    shown, remarks = readings(everyone, objective.monitor, metric, at)
    ((name, read),) = shown.items()
    if mode is None:
        is_like_score = read is read_score or differ_only_by_split(name, objective.monitor or "")
        if not is_like_score:
            raise ArgumentError(
                f"A table of {name!r} needs mode='min' or mode='max' (for qdaq status, "
                "--metric-mode), to know which of its values is the best. The score chooses the "
                "cells either way."
            )
        mode = objective.require_direction("A table of the score")
    cells = fill_cells(study, row_names, column_names, read, mode)

    over = [name for name in study.design.over if name not in (*row_names, *column_names)]
    if over:
        remarks.append(f"A seed's value is its mean over {', '.join(over)}.")
    end = "highest" if objective.mode == "max" else "lowest"
    chosen_by = f"the {end} mean {score_name(study.trials, objective.monitor)}"
    if study.design.over:
        chosen_by += f" over all values of {', '.join(study.design.over)}"
    values = parameter_columns([row.params for group in study.groups for row in group.rows])
    tuned = [name for name, texts in values.items() if len(set(texts)) > 1]
    warnings = study.doubts if has_warnings else []
    caption = Caption(row_names, column_names, name, mode, chosen_by, tuned, remarks, warnings)
    return PaperTable(cells, caption, mean_rank=mean_rank)


class _Labels:
    """The text that names each row and column.

    Attributes:
        rows: For each row, a text per parameter.
        columns: For each column, its heading.
    """

    def __init__(self, cells: Cells, caption: Caption) -> None:
        self._names = [*caption.row_names, *caption.column_names]
        self.rows = _texts(cells.rows, caption.row_names)
        self._has_columns = bool(caption.column_names)
        self._column_parts = _texts(cells.columns, caption.column_names)
        if not self._has_columns:
            self._column_parts = [[caption.metric]]
        self.columns = [", ".join(parts) for parts in self._column_parts]

    def all(self) -> list[str]:
        return [*self._names, *(text for own in (*self.rows, *self._column_parts) for text in own)]

    def column_title(self, column: int, names: Mapping[str, str]) -> str:
        return ", ".join(names.get(text, text) for text in self._column_parts[column])

    def cell(self, place: tuple[int, int], names: Mapping[str, str]) -> str:
        row, column = place
        texts = [names.get(text, text) for text in self.rows[row]]
        if self._has_columns:
            texts.append(self.column_title(column, names))
        return ", ".join(texts)


def _texts(side: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[list[str]]:
    columns = parameter_columns(side)
    return [[columns[name][place] for name in names] for place in range(len(side))]


def _value(params: Mapping[str, Any], names: Sequence[str]) -> Any:
    values = tuple(params.get(name) for name in names)
    if len(values) > 1:
        return values
    return values[0] if values else None


def _find(value: Any, side: Sequence[Mapping[str, Any]], names: Sequence[str]) -> int:
    """Return the index of the row or column that has ``value``."""
    if not names:
        return 0
    values = value if len(names) > 1 and isinstance(value, tuple | list) else [value]
    found = []
    if len(values) == len(names):
        whole = [{name: params.get(name) for name in names} for params in side]
        wanted = dict(zip(names, values, strict=True))
        found = matching(wanted, range(len(side)), whole.__getitem__)
    if not found:
        known = some([show_params(params) for params in side])
        raise KeyError(f"The table has no {', '.join(names)} {value!r}. It has: {known}.")
    return found[0]


def _is_bold(cell: Cell | None, bold: CellBold) -> bool:
    if cell is None or not bold:
        return False
    return cell.best if bold == "best" else cell.tied


def _numbers(column: Sequence[Cell | None], style: Style, metric: str) -> list[str]:
    """Return the text of a column's cells, which all have the same number of decimals."""
    scale, digits = style.scale_and_digits(metric)
    sizes = [abs(cell.mean) * scale for cell in column if cell and math.isfinite(cell.mean)]
    form = number_style(min(filter(None, sizes), default=0)) if digits is None else f".{digits}f"
    texts = []
    for cell in column:
        if cell is None or math.isnan(cell.mean):
            texts.append(ABSENT)
        elif math.isnan(cell.std):
            texts.append(f"{cell.mean * scale:{form}}")
        else:
            texts.append(f"{cell.mean * scale:{form}} ± {cell.std * scale:{form}}")
    return texts


def _notes(
    cells: Cells, caption: Caption, labels: _Labels, style: Style, bold: CellBold, mark: str
) -> list[str]:
    names = style.names or {}
    shown = {place: c for place, c in sorted(cells.cells.items()) if not math.isnan(c.mean)}
    seeds = {_seeds(cell) for cell in shown.values()}
    unit = " in percent" if style.is_percent(caption.metric) else ""
    over = next(iter(seeds)) if len(seeds) == 1 else "the seeds that are named below"
    metric = names.get(caption.metric, caption.metric)
    notes = [f"{metric}{unit}: the mean ± the sample standard deviation, over {over}."]
    if any(cell.configurations > 1 for cell in shown.values()):
        notes.append(f"Each cell is the configuration with {caption.chosen_by}.")
    if any(cell.confirmed for cell in shown.values()):
        notes.append("New seeds had no part in that choice.")
    if cells.across:
        notes.append(f"{', '.join(cells.across)} was chosen by that score too.")
    notes += caption.remarks
    if bold and shown:
        notes.append(_bold_note(list(shown.values()), caption.mode, bold, mark))

    for place, cell in sorted(cells.cells.items()):
        facts = _facts(cell, caption, names_seeds=len(seeds) > 1)
        if facts:
            notes.append(f"{labels.cell(place, names)}: {'; '.join(facts)}.")
    return notes


def _bold_note(cells: Sequence[Cell], mode: Mode, bold: CellBold, mark: str) -> str:
    best = f"{mark}: the {'highest' if mode == 'max' else 'lowest'} mean of its column"
    if bold == "best":
        return f"{best}."
    note = f"{best}, and those that the seeds cannot tell from it (95% level)."
    if any(cell.best and cell.n == 1 for cell in cells):
        note += " Nothing can be told from a best that has one seed."
    return note


def _seeds(cell: Cell) -> str:
    noun = "new seed" if cell.confirmed else "seed"
    if cell.n < cell.expected:
        return f"{cell.n} of {counted(cell.expected, noun)}"
    return counted(cell.n, noun)


def _facts(cell: Cell, caption: Caption, *, names_seeds: bool) -> list[str]:
    """Return what a reader must know of one cell: the chosen values, and the tuning that it got."""
    facts = []
    sides = {*caption.row_names, *caption.column_names}
    chosen = {k: v for k, v in cell.params.items() if k in caption.tuned and k not in sides}
    if chosen:
        columns = parameter_columns([chosen])
        facts.append(" ".join(f"{name}={texts[0]}" for name, texts in columns.items()))
    if chosen or cell.configurations > 1:
        tuning = f"{counted(cell.configurations, 'configuration')} tried"
        facts.append(f"{tuning} in {counted(cell.trials, 'trial')}")
    if cell.row.dropped:
        facts.append("dropped by a race against other cells, so it got fewer seeds than they did")
    if math.isnan(cell.mean):
        facts.append(f"{caption.metric} is missing or NaN for one of its {_seeds(cell)}")
    elif names_seeds:
        facts.append(_seeds(cell))
    return facts
