"""Read the rows of a JSON, JSON Lines or CSV file that a program has written."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_qdaq.command.metrics.history import Row, is_position
from lightning_qdaq.command.metrics.labels import PARENT, LabelledRow, labels_of
from lightning_qdaq.command.metrics.numbers import parse_number

MAX_BYTES = 64_000_000
_SPACE = re.compile(r"\s*")
_NO_VALUE = frozenset(["", "-", "na", "n/a", "#n/a", "none", "null"])
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_LIKE_A_NUMBER = re.compile(r"[-+\u2212(]?[\d.,\s']*\d[\d.,\s']*[%)-]?")
_PLAINLY = "Write plain numbers, such as 1234.5"
# A list with such a name holds a value for each fold or class, and not for each epoch.
_BY_SUBJECT = re.compile(
    r"(?<![a-z])(?:(?P<fold>folds?)|(?:per|by)[_ -]?(?:class|category|label)|class(?:es|wise)"
    r"|class[_ -](?:acc|accuracy|ap|iou|f1))(?![a-z]|[\W_]?\d)",
    re.IGNORECASE,
)


def parse_metrics(
    path: Path, data: bytes, monitor: str | None, doubt: Callable[[str], object]
) -> list[LabelledRow]:
    """Return the rows in ``data``, the content of ``path``. Raises ``ValueError`` with the cause.

    Args:
        doubt: Is told of numbers that cannot be read, unless they are the monitor's.
    """
    try:
        text = data.decode("utf-8-sig")
        if _is_json(path, text):
            rows = list(_JsonReader(monitor).read(text))
        else:
            rows = list(_table_rows(text, monitor, doubt))
    except UnicodeError:
        raise ValueError("it is not UTF-8 text") from None
    except (csv.Error, RecursionError) as error:
        raise ValueError(str(error)) from None
    rows = [row for row in rows if row.numbers]
    _rename_epochs_called_step(rows)
    return rows


def whole_lines(data: bytes) -> bytes:
    """Return ``data`` without a last line that may still be written."""
    if data.rstrip().endswith((b"}", b"]")):
        return data
    return data[: data.rfind(b"\n") + 1]


def is_one_document(data: bytes) -> bool:
    """Return whether ``data`` is a single JSON value, which a program writes anew each time."""
    try:
        return isinstance(json.loads(data), list | dict)
    except (ValueError, RecursionError):
        return False


def _is_json(path: Path, text: str) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return False
    return suffix.startswith(".json") or text.lstrip().startswith(("{", "["))


def _rename_epochs_called_step(rows: list[LabelledRow]) -> None:
    """MMEngine gives a training row its epoch and step, and a validation its epoch as ``step``."""
    latest: Row = {}
    for row in rows:
        numbers = row.numbers
        if "epoch" in numbers and "step" in numbers:
            latest = numbers
        elif latest and "step" in numbers and latest["epoch"] == numbers["step"] < latest["step"]:
            numbers["epoch"] = numbers.pop("step")


def _is_monitor(name: str, monitor: str | None) -> bool:
    """Return whether ``name`` is the monitor, or may become it with a label before it."""
    return monitor is not None and f"/{monitor}".endswith(f"/{name}")


class _JsonReader:
    """Finds the rows in JSON: objects, lists of objects, and lists for each metric."""

    def __init__(self, monitor: str | None) -> None:
        self._monitor = monitor

    def read(self, text: str) -> Iterator[LabelledRow]:
        """Yield the rows of one value, or of one after another."""
        decoder = json.JSONDecoder()
        position = _after_space(text, 0)
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            position = _after_space(text, position)
            yield from self._rows(_from_pandas(value), {})

    def _rows(self, value: Any, labels: dict[str, str]) -> Iterator[LabelledRow]:
        if isinstance(value, list):
            for item in value:
                yield from self._rows(item, labels)
        elif isinstance(value, dict):
            yield from self._rows_of_object(value, labels)

    def _rows_of_object(
        self, value: dict[str, Any], labels: dict[str, str]
    ) -> Iterator[LabelledRow]:
        cells: dict[str, Any] = {}
        lists: dict[str, list[Any]] = {}
        for name, leaf in _leaves(value):
            if not isinstance(leaf, list):
                cells[name] = leaf
            elif leaf:
                lists[name] = leaf
        own = self._row(cells, labels)
        columns = {}
        for name, items in lists.items():
            if isinstance(items[0], dict):  # Such as the log_history of transformers.
                yield from self._rows_under(name, items, own.labels)
            elif not isinstance(items[0], list):
                columns[name] = items
        # In the row of one epoch, a list holds something else than a history.
        is_one_epoch = any(is_position(name) and name != "fold" for name in own.numbers)
        if not is_one_epoch or any(_is_monitor(name, self._monitor) for name in columns):
            yield from self._rows_of_columns(columns, own.labels)
        yield own

    def _rows_under(
        self, name: str, items: list[Any], labels: dict[str, str]
    ) -> Iterator[LabelledRow]:
        subject = _BY_SUBJECT.search(name)
        parent = f"{labels[PARENT]}/{name}" if PARENT in labels else name
        for index, item in enumerate(items):
            if subject:  # An item's own field of that name takes the place of its index.
                kind = "fold" if subject["fold"] else "class"
                yield from self._rows(item, labels | {kind: f"{kind}_{index}"})
            else:
                yield from self._rows(item, labels | {PARENT: parent})

    def _rows_of_columns(
        self, columns: dict[str, list[Any]], labels: dict[str, str]
    ) -> Iterator[LabelledRow]:
        """Only lists of one length share rows: one may count iterations, and another epochs."""
        tables: dict[int, dict[str, list[Any]]] = defaultdict(dict)
        for name, items in columns.items():
            if name.lower() == "fold" or not _BY_SUBJECT.search(name):
                tables[len(items)][name] = items
            elif name == self._monitor:
                raise ValueError(
                    f"{name!r} is a list with a value for each fold or class. Let the program "
                    "save the one number that should be the score, such as their mean"
                )
        for length in sorted(tables, reverse=True):
            table = tables[length]
            for cells in zip(*table.values(), strict=True):
                yield self._row(dict(zip(table, cells, strict=True)), labels)

    def _row(self, cells: dict[str, Any], labels: dict[str, str]) -> LabelledRow:
        numbers: Row = {}
        for name, cell in cells.items():
            number = parse_number(cell) if isinstance(cell, str) else cell
            if isinstance(number, int | float) and not isinstance(number, bool):
                numbers[name] = number
            elif _is_monitor(name, self._monitor) and str(cell).strip().lower() not in _NO_VALUE:
                raise ValueError(f"{name!r} is {json.dumps(cell)[:40]}, which is not a number")
        return LabelledRow(numbers, labels | labels_of(cells | numbers))


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space is not None
    return space.end()


def _from_pandas(value: Any) -> Any:
    """Return a table of ``DataFrame.to_json``, whose keys number the rows, as a list a column."""
    if not isinstance(value, dict):
        return value
    for column in value.values():
        if not isinstance(column, dict) or list(column) != list(map(str, range(len(column)))):
            return value
    return {name: list(column.values()) for name, column in value.items()}


def _leaves(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _table_rows(
    text: str, monitor: str | None, doubt: Callable[[str], object]
) -> Iterator[LabelledRow]:
    separator = _separator(text)
    lines = _table_lines(text, separator)
    if not lines:
        return
    # A title above the header fills one cell.
    start = next((i for i, (_, cells) in enumerate(lines[:20]) if sum(map(bool, cells)) > 1), 0)
    header = _checked_header(*lines[start])
    has_commas = separator == ";" and any(
        _DECIMAL_COMMA.fullmatch(cell) for _, cells in lines for cell in cells
    )
    doubted = set()
    for line, cells in lines[start + 1 :]:
        if cells == header:  # A program that resumes may write it again.
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"line {line} has {len(cells)} cells, and the header {len(header)}")
        numbers: Row = {}
        texts = {}
        for name, cell in zip(header, cells, strict=False):
            if not name or cell.lower() in _NO_VALUE:
                continue
            number = _cell(cell, has_commas)
            if number is not None:
                numbers[name] = number
            elif _is_monitor(name, monitor):
                raise ValueError(f"line {line} has {cell[:40]!r} for {name!r}. {_PLAINLY}")
            elif not _LIKE_A_NUMBER.fullmatch(cell):
                texts[name] = cell
            elif name not in doubted:
                doubted.add(name)
                doubt(f"Values of {name!r} in the metrics_file are left out. {_PLAINLY}.")
        # In the header's order, so that a name does not depend on which labels are numbers.
        readable = {name: numbers.get(name, texts.get(name)) for name in header}
        yield LabelledRow(numbers, labels_of(readable))


def _separator(text: str) -> str:
    head = re.sub(r'"[^"]*"', "", text[:50_000]).splitlines()[:20]
    separator = max("\t;|,", key=lambda mark: sum(mark in line for line in head))
    return separator if any(separator in line for line in head) else ","


def _table_lines(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Return the number and the cells of each line that is neither empty nor a comment."""
    file = io.StringIO(text, newline=None)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(n, cells) for n, cells in lines if any(cells) and not cells[0].startswith("#")]


def _checked_header(line: int, header: list[str]) -> list[str]:
    if all(parse_number(name) is not None for name in header if name):
        raise ValueError(f"line {line} should name the columns, and holds only numbers")
    for name, times in Counter(header).items():
        if name and times > 1:
            raise ValueError(f"line {line} has two columns named {name!r}")
    return header


def _cell(cell: str, has_commas: bool) -> int | float | None:
    """Return the number, but ``None`` for ``1,234``, or for ``1.234`` among decimal commas."""
    if _THOUSANDS.fullmatch(cell) and ("." in cell) == has_commas:
        return None
    if _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    return parse_number(cell)
