"""Give each quantity of a metrics file a name of its own, such as ``train/acc`` and ``val/acc``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from lightning_qdaq.command.metrics.history import Row, is_position
from lightning_qdaq.objective import Objective

# The keys of the labels that no field of a row gives.
FILE = "(file)"
PARENT = "(parent)"

_SPLITS = r"train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|dev|test(?:ing)?"
_SPLIT = re.compile(_SPLITS)
_SPLIT_LABEL = re.compile(rf"(?:{_SPLITS})(?:[_ -]?(?:set|data|\d+))?", re.IGNORECASE)
_NAMED_BY_SPLIT = re.compile(rf"(?:{_SPLITS})[/_. -]", re.IGNORECASE)
_TRAINING_FLAGS = ("is_train", "is_training", "train", "training")
# Fields whose value says what a row is about. In some, a number does so too.
_NUMBERED = ("fold", "split", "class", "category", "label", "task")
_SUBJECT = re.compile(
    rf"({'|'.join(_NUMBERED)}|subset|dataset|metric|tag)(?:[_ ]?(?:id|idx|index|name))?",
    re.IGNORECASE,
)
_FOLD = re.compile(r"(?:^|/)folds?[\W_]?\d+(?=/|$)", re.IGNORECASE)
_LONGEST_LABEL = 60


@dataclass
class LabelledRow:
    """One row of a metrics file.

    Attributes:
        labels: What may tell it from other rows, by field: ``{"mode": "val", "fold": "fold_2"}``.
    """

    numbers: Row
    labels: dict[str, str] = field(default_factory=dict)


def labels_of(cells: Mapping[str, object]) -> dict[str, str]:
    """Return the labels among a row's cells."""
    labels = {}
    for name, cell in cells.items():
        subject = _subject(name)
        if name in _TRAINING_FLAGS and str(cell).lower() in ("true", "false"):
            labels[name] = "train" if str(cell).lower() == "true" else "val"
        elif isinstance(cell, str) and 0 < len(cell) <= _LONGEST_LABEL:
            text = cell.strip()
            labels[name] = text.lower() if _SPLIT.fullmatch(text.lower()) else text
        elif subject in _NUMBERED and isinstance(cell, int | float) and cell % 1 == 0:
            labels[name] = f"{subject}_{int(cell)}"
    return labels


def named(rows: Sequence[LabelledRow], objective: Objective) -> list[Row]:
    """Return a report for each row, with the row's labels before the names of its metrics.

    The monitor keeps its plain name if it stands for only one quantity.
    """
    monitor = objective.monitor or ""
    fields = _telling_fields(rows, monitor)
    if not fields:
        return [row.numbers for row in rows]
    prefixes = ["/".join(row.labels[name] for name in fields if name in row.labels) for row in rows]
    if objective.score == "mean" and not _FOLD.search(monitor):
        rows, prefixes = _with_folds_as_numbers(rows, prefixes)
    of_monitor = {p for row, p in zip(rows, prefixes, strict=True) if monitor in row.numbers}
    plain = {*fields, "fold", monitor} if len(of_monitor) == 1 else {*fields, "fold"}
    return [
        {n if n in plain else _prefixed(prefix, n): value for n, value in row.numbers.items()}
        for row, prefix in zip(rows, prefixes, strict=True)
    ]


@cache
def _subject(name: str) -> str | None:
    match = _SUBJECT.fullmatch(name)
    return match[1].lower() if match else None


def _telling_fields(rows: Sequence[LabelledRow], monitor: str) -> list[str]:
    """Return the fields that tell quantities apart, or whose label the monitor has in its name."""
    values: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for name, label in row.labels.items():
            values[name].add(label)
    fields = []
    for name, labels in values.items():
        if not (
            name in (FILE, PARENT) or _subject(name) or any(map(_SPLIT_LABEL.fullmatch, labels))
        ):
            continue  # Such as a time or a note.
        is_in_monitor = any(f"/{label}/" in f"/{monitor}" for label in labels)
        is_plain_already = any(monitor in row.numbers for row in rows)
        if len(labels) > 1 or (is_in_monitor and not is_plain_already):
            fields.append(name)
    return fields


def _with_folds_as_numbers(
    rows: Sequence[LabelledRow], prefixes: Sequence[str]
) -> tuple[list[LabelledRow], list[str]]:
    """Move each row's fold from its prefix to its numbers, where ``score="mean"`` looks for it."""
    folds: dict[str, int] = {}
    moved = []
    for row, prefix in zip(rows, prefixes, strict=True):
        fold = _FOLD.search(prefix)
        numbers = {"fold": folds.setdefault(fold[0], len(folds))} if fold else {}
        moved.append(LabelledRow({**numbers, **row.numbers}, row.labels))
    return moved, [_FOLD.sub("", prefix).strip("/") for prefix in prefixes]


@cache
def _prefixed(prefix: str, name: str) -> str:
    if not prefix or is_position(name):
        return name
    if _SPLIT.fullmatch(prefix) and _NAMED_BY_SPLIT.match(name):
        return name  # No val/val_acc.
    return f"{prefix}/{name}"
