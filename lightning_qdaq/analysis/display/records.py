"""Trials and rows as data for other programs: a data frame, CSV and JSON."""

from __future__ import annotations

import csv
import enum
import io
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.verdict import Verdict
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.redaction import redact_values
from lightning_qdaq.text import printable, show_slot, show_value

if TYPE_CHECKING:
    import pandas

Columns = dict[str, list[Any]]

_LEADING = ("id", "seed", "status", "score")
_TRAILING = ("attempts", "seconds", "slot", "stale", "dir", "checkpoint", "error")
_JSON_TRIAL = (
    *_LEADING,
    *_TRAILING,
    *("name", "params", "history", "metrics", "best_metrics", "log", "phases"),
    *("peak_memory", "warnings"),
)
_ROW = ("n", "expected", "tied", "baseline", "dropped", "mixed", "code")
_JSON_ROW = ("params", "mean", "std", "interval", *_ROW)


class MissingPandasError(QdaqError, ImportError):
    """pandas is an extra, and is not installed."""


def trial_columns(trials: Sequence[TrialResult]) -> Columns:
    columns = {name: [getattr(trial, name) for trial in trials] for name in _LEADING}
    for kind in ("params", "metrics"):
        add_columns(columns, kind, [getattr(trial, kind) for trial in trials], _TRAILING)
    columns |= {name: [getattr(trial, name) for trial in trials] for name in _TRAILING}
    columns["slot"] = [slot and show_slot(slot) for slot in columns["slot"]]
    # People log a metric of this name themselves, and it keeps its column.
    columns[_free("trial", "peak_memory", columns)] = [trial.peak_memory for trial in trials]
    return columns


def row_columns(rows: Sequence[Row], metrics: Sequence[str]) -> Columns:
    """Return the rows as columns. With several metrics, ``mean`` and so on get their prefixes."""
    numbers: Columns = {}
    for metric in metrics:
        samples = [row.metrics[metric] for row in rows]
        values = [(each.mean, each.std, *each.interval) for each in samples]
        for index, name in enumerate(("mean", "std", "low", "high")):
            column = f"{metric}_{name}" if len(metrics) > 1 else name
            numbers[column] = [each[index] for each in values]
    numbers |= {name: [getattr(row, name) for row in rows] for name in _ROW}
    columns: Columns = {}
    add_columns(columns, "params", [row.params for row in rows], numbers)
    return columns | numbers


def data_frame(columns: Columns) -> pandas.DataFrame:
    try:
        import pandas
    except ImportError as error:
        raise MissingPandasError(
            "to_pandas() needs pandas: pip install pandas. to_csv() works without it."
        ) from error

    def series(values: list[Any]) -> pandas.Series:
        # pandas would try to make a float of an integer that is too large for one.
        is_huge = any(type(value) is int and value.bit_length() > 64 for value in values)
        return pandas.Series(list(map(_encodable, values)), dtype=object if is_huge else None)

    return pandas.DataFrame({_encodable(name): series(values) for name, values in columns.items()})


def csv_text(columns: Columns) -> str:
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    for row in [columns.keys(), *zip(*columns.values(), strict=True)]:
        writer.writerow(map(_csv_cell, row))
    return text.getvalue()


def trial_json(trial: TrialResult) -> dict[str, Any]:
    """Return the trial as plain containers that strict JSON can hold."""
    origin = _fields(trial.origin, ("command", "source", "commit", "host", "gpu"))
    return _fields(trial, _JSON_TRIAL) | {"params": params_json(trial.params), "origin": origin}


def row_json(row: Row) -> dict[str, Any]:
    return _fields(row, _JSON_ROW) | {"params": params_json(row.params)}


def verdict_json(verdict: Verdict) -> dict[str, Any]:
    return _fields(verdict, ("state", "regret", "margin", "more_seeds")) | {
        "text": str(verdict),
        "winner": params_json(verdict.winner.params) if verdict.winner else None,
        "rivals": [params_json(row.params) for row in verdict.rivals],
    }


def params_json(params: Mapping[str, Any]) -> object:
    return _json(redact_values(params))


def to_json_rows(columns: Columns) -> list[dict[str, Any]]:
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, map(_json, row), strict=True)) for row in rows]


def write_file(path: str | os.PathLike[str], text: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path must be a file's name or a Path, not {type(path).__name__}.")
    file = Path(path).expanduser()
    if file.is_dir():
        raise ArgumentError(f"{file} is a folder. Give the path of a file to write.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise QdaqError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error
    return file


def add_columns(
    columns: Columns, kind: str, values: Sequence[Mapping[str, Any]], reserved: Collection[str]
) -> None:
    """Add a column for each name in ``values``. One whose name is taken gets ``kind`` as prefix."""
    if kind == "params":
        values = [redact_values(params) for params in values]
    for name in dict.fromkeys(name for mapping in values for name in mapping):
        columns[_free(kind, name, columns, reserved)] = [mapping.get(name) for mapping in values]


def _free(kind: str, name: str, *taken: Collection[str]) -> str:
    while any(name in names for names in taken):
        name = f"{kind}.{name}"
    return name


def _encodable(value: Any) -> Any:
    """Spell out the lone surrogates of a file name that is not UTF-8, which Arrow refuses."""
    if isinstance(value, str) and not isinstance(value, enum.Enum) and not value.isascii():
        return value.encode(errors="backslashreplace").decode()
    return value


def _is_plain_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, enum.Enum)


def _csv_cell(value: object) -> object:
    if value is None or _is_plain_number(value):
        return value
    text = printable(show_value(value), keep="\n")
    # A spreadsheet would run such a cell as a formula; the apostrophe makes it text.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _fields(record: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: _json(getattr(record, name)) for name in names}


def _json(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or _is_plain_number(value):
        return value
    if isinstance(value, Mapping):
        return {show_value(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return show_value(value)
