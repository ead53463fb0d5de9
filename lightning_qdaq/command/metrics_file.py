"""Read the numbers of a JSON, JSON Lines or CSV file that a program has written."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_qdaq.command.scraping import Row, parse_number
from lightning_qdaq.errors import TrialFailure

MAX_BYTES = 64_000_000
_SPACE = re.compile(r"\s*")
_NO_VALUE = frozenset(["", "-", "na", "n/a", "#n/a", "none", "null"])
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_LIKE_A_NUMBER = re.compile(r"[-+\u2212(]?[\d.,\s']*\d[\d.,\s']*[%)-]?")
_PLAINLY = "Write plain numbers, such as 1234.5"


def read_metrics(path: Path, monitor: str | None, doubt: Callable[[str], object]) -> list[Row]:
    """A report for each row or object. Raises ``TrialFailure``, which names the file.

    ``doubt`` is told of numbers that cannot be read, unless they are the monitor's.
    """
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
        text = path.read_text("utf-8-sig")
        is_json = text.lstrip().startswith(("{", "[")) or path.suffix.lower().startswith(".json")
        is_table = path.suffix.lower() in (".csv", ".tsv") or not is_json
        rows = list(
            filter(None, _table(text, monitor, doubt) if is_table else _json(text, monitor))
        )
    except FileNotFoundError:
        raise TrialFailure(f"The program did not write its metrics_file, {path}.") from None
    except OSError as error:
        raise TrialFailure(f"Cannot read the metrics_file {path}: {error.strerror}.") from None
    except (ValueError, csv.Error, RecursionError) as error:
        why = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise TrialFailure(f"The metrics_file {path} is malformed: {why}.") from None
    if not rows:
        raise TrialFailure(f"The metrics_file {path} holds no named number.")
    return rows


def _json(text: str, monitor: str | None) -> Iterator[Row]:
    """One value, or one after another."""
    decoder, position = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decoder.raw_decode(text, space.end())
        yield from _reports(value, monitor)


def _reports(value: Any, monitor: str | None) -> Iterator[Row]:
    if isinstance(value, list):
        for item in value:
            yield from _reports(item, monitor)
    elif isinstance(value, dict):
        columns = list(value.values())
        if all(isinstance(c, list) and c and not isinstance(c[0], dict) for c in columns):
            for index in range(max(map(len, columns), default=0)):  # A list per metric.
                cells = {name: column[index] for name, column in value.items() if column[index:]}
                yield dict(_numbers(cells, "", monitor))
            return
        for column in columns:  # Such as the log_history of transformers.
            yield from _reports(column, monitor) if isinstance(column, list) else ()
        yield dict(_numbers(value, "", monitor))


def _numbers(
    values: dict[str, Any], prefix: str, monitor: str | None
) -> Iterator[tuple[str, int | float]]:
    for key, value in values.items():
        name = prefix + key
        if isinstance(value, dict):
            yield from _numbers(value, f"{name}/", monitor)
        elif type(value) in (int, float):
            yield name, value
        elif isinstance(value, str) and (number := parse_number(value)) is not None:
            yield name, number
        elif name == monitor and str(value).strip().lower() not in _NO_VALUE:
            raise ValueError(f"{name!r} is {json.dumps(value)[:40]}, which is not a number")


def _table(text: str, monitor: str | None, doubt: Callable[[str], object]) -> Iterator[Row]:
    head = re.sub(r'"[^"]*"', "", text[:50_000]).splitlines()[:20]
    separator = max("\t;|,", key=lambda mark: sum(mark in line for line in head))
    separator = separator if any(separator in line for line in head) else ","
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    lines = [(n, cells) for n, cells in lines if any(cells) and not cells[0].startswith("#")]
    if not lines:
        return
    # A title above the header fills one cell.
    start = next((i for i, (_, cells) in enumerate(lines[:20]) if sum(map(bool, cells)) > 1), 0)
    line, header = lines[start]
    if all(parse_number(name) is not None for name in header if name):
        raise ValueError(f"line {line} should name the columns, and holds only numbers")
    if twice := [name for name, times in Counter(header).items() if name and times > 1]:
        raise ValueError(f"line {line} has two columns named {twice[0]!r}")
    has_commas = separator == ";" and any(
        _DECIMAL_COMMA.fullmatch(cell) for _, cells in lines for cell in cells
    )
    doubted = set()
    for line, cells in lines[start + 1 :]:
        if cells == header:  # A program that resumes may write it again.
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"line {line} has {len(cells)} cells, and the header {len(header)}")
        row = {}
        for name, cell in zip(header, cells, strict=False):
            if not name or cell.lower() in _NO_VALUE:
                continue
            if (number := _cell(cell, has_commas)) is not None:
                row[name] = number
            elif name == monitor:
                raise ValueError(f"line {line} has {cell[:40]!r} for {name!r}. {_PLAINLY}")
            elif name not in doubted and _LIKE_A_NUMBER.fullmatch(cell):
                doubted.add(name)
                doubt(f"Values of {name!r} in the metrics_file are left out. {_PLAINLY}.")
        yield row


def _cell(cell: str, has_commas: bool) -> int | float | None:
    """Nothing for ``1,234``, or for ``1.234`` in a file that has decimal commas."""
    if _THOUSANDS.fullmatch(cell) and ("." in cell) == has_commas:
        return None
    if _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    return parse_number(cell.replace("\u2212", "-"))
