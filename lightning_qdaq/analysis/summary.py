"""The ranking, as users get it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, overload

from lightning_qdaq.analysis.display.ranking_table import Ranking, make_table
from lightning_qdaq.analysis.display.table_style import Bold, Digits, Percent, Style
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.labels import count_statuses as count_statuses
from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.readings import score_name as score_name
from lightning_qdaq.analysis.records import csv_text, data_frame, row_columns, write_file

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
            rows, places = self.ranking.rows[index], self.ranking.places[index]
            return Summary(replace(self.ranking, rows=rows, places=places))
        return self.ranking.rows[index]

    def __str__(self) -> str:
        return ranking_table(self).to_text()

    def __repr__(self) -> str:
        return ranking_table(self, limit=SHOWN_ROWS).to_text()

    def _repr_html_(self) -> str:
        return ranking_table(self, limit=SHOWN_ROWS).to_html()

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


def ranking_table(summary: Summary, *, limit: int | None = None, rest: str = "print()") -> Table:
    """``rest`` names the way to see the rows past ``limit``."""
    return make_table(summary.ranking, Style(marks=True), limit, rest)
