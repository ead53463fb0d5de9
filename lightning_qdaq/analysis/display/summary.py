"""The ranking, as users get it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from lightning_qdaq.analysis.display.ranking_table import Ranking, make_table
from lightning_qdaq.analysis.display.records import csv_text, data_frame, row_columns, write_file
from lightning_qdaq.analysis.display.table_style import Bold, Digits, Percent, Style
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.groups import Study
from lightning_qdaq.analysis.ranking import Row, showing
from lightning_qdaq.analysis.readings import At, ranking_notes, readings

if TYPE_CHECKING:
    import pandas

SHOWN_ROWS = 60


class Summary(Sequence[Row]):
    """A sequence of rows, best first, that shows as a table in a terminal and a notebook.

    Attributes:
        metric: The name of what the rows' ``mean``, ``std`` and ``interval`` describe.
        metrics: The names in the rows' ``metrics``, of which ``metric`` is the first.
    """

    def __init__(self, ranking: Ranking) -> None:
        self.ranking = ranking
        self.metrics = ranking.metrics
        self.metric = ranking.metrics[0]

    def __len__(self) -> int:
        return len(self.ranking.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> Summary: ...

    def __getitem__(self, index: int | slice) -> Row | Summary:
        if isinstance(index, slice):
            return Summary(self.ranking.only(range(len(self))[index]))
        return self.ranking.rows[index]

    def __str__(self) -> str:
        return self.layout().to_text()

    def __repr__(self) -> str:
        return self.layout(SHOWN_ROWS).to_text()

    def _repr_html_(self) -> str:
        return self.layout(SHOWN_ROWS).to_html()

    def to_markdown(
        self,
        digits: Digits = None,
        *,
        bold: Bold = False,
        percent: Percent = False,
        names: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> str:
        """Return a Markdown table. The arguments are those of ``to_latex``."""
        return make_table(self.ranking, Style(digits, bold, percent, names, columns)).to_markdown()

    def to_latex(
        self,
        digits: Digits = None,
        *,
        bold: Bold = False,
        percent: Percent = False,
        names: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
        booktabs: bool = False,
    ) -> str:
        """Return a ``tabular``, with the notes and warnings as comments above it.

        Args:
            digits: The number of decimals, or one for each metric.
            bold: ``True`` marks the winner's values, and ``"tied"`` those of the tied rows too.
                ``{"test_acc": "max"}`` marks the best mean of each metric that it names.
            percent: ``True`` multiplies every metric by 100; a list, the metrics that it names.
            names: A title for each column that should have another. Titles are plain text.
            columns: Those to show, in order: parameters, metrics, ``"#"``, ``"interval"``,
                ``"seeds"``, ``"tied"`` and ``"note"``.
            booktabs: Use the rules of that package. Otherwise the table needs none.
        """
        table = make_table(self.ranking, Style(digits, bold, percent, names, columns))
        return table.to_latex(booktabs=booktabs)

    def to_pandas(self) -> pandas.DataFrame:
        """Return a row per configuration, best first, with its numbers in full. Needs pandas."""
        return data_frame(row_columns(self, self.metrics))

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> Path | str:
        """Write the table of ``to_pandas`` to ``path`` and return that, or else return the text."""
        text = csv_text(row_columns(self, self.metrics))
        return text if path is None else write_file(path, text)

    def layout(self, limit: int | None = None, rest: str = "print()") -> Table:
        """Return the table for a screen. ``rest`` names the way to see the rows past ``limit``."""
        return make_table(self.ranking, Style(marks=True), limit, rest)


def summarize(study: Study, metric: object, at: At, warnings: Sequence[str]) -> Summary:
    """Return the summary that ``SweepResults.summary`` describes."""
    objective, design = study.objective, study.design
    shown, remarks = readings(study.trials, objective.monitor, metric, at)
    rows: list[Row] = []
    places: list[int] = []
    group_indices: list[int] = []
    notes_by_group = []
    confirmations = []
    for index, group in enumerate(study.groups):
        rows += showing(group.rows, shown)
        places += range(1, len(group.rows) + 1)
        group_indices += [index] * len(group.rows)
        notes_by_group.append(ranking_notes(group.trials, group.rows, objective, group.design))
        if group.confirmation_sentence:
            confirmations.append(study.about(group, f"On new seeds: {group.confirmation_sentence}"))

    notes = _merged_notes(study, notes_by_group)
    if len(study.groups) > 1:
        notes.append(f"Grouped by {', '.join(design.by)}: each group has its own ranking.")
    if design.over:
        notes.append(f"A seed's value is its mean over {', '.join(design.over)}.")
    ranking = Ranking(
        rows=tuple(rows),
        places=tuple(places),
        groups=tuple(group_indices),
        metrics=tuple(shown),
        by=design.by,
        verdicts=lambda: study.verdict_lines,
        notes=(*notes, *remarks),
        confirmations=tuple(confirmations),
        warnings=tuple(warnings),
    )
    return Summary(ranking)


def _merged_notes(study: Study, notes_by_group: Sequence[Sequence[str]]) -> list[str]:
    """Return once what holds for all groups with scores, and the rest after each group's name."""
    noted = [notes for notes in notes_by_group if notes]
    common = [note for note in next(iter(noted), ()) if all(note in notes for notes in noted)]
    merged = list(common)
    for group, notes in zip(study.groups, notes_by_group, strict=True):
        merged += [study.about(group, note) for note in notes if note not in common]
    return merged
