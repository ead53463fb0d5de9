"""The trials that a person means by an id, the start of one, or ``name=value``."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.store.identity import decode
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.rows import is_typed_as
from lightning_qdaq.text import printable, show_value

_MOST_LISTED = 5


def select(records: Collection[Record], wanted: Sequence[str]) -> list[Record]:
    """Those that any of ``wanted`` means. One that means none is an error."""
    return list({r.trial.id: r for text in wanted for r in _select(records, text)}.values())


def describes(text: str, values: Mapping[str, object]) -> bool:
    """Whether ``lr=0.1``, or each part of ``lr=0.1 seed=0``, holds for ``values``."""

    def holds(condition: str) -> bool:
        name, equals, typed = condition.partition("=")
        return bool(equals) and name in values and is_typed_as(values[name], typed)

    return holds(text) or all(map(holds, re.split(r"\s+(?=[^\s=]+=)", text.strip())))


def _select(records: Collection[Record], text: str) -> list[Record]:
    if "=" in text:
        found = [record for record in records if describes(text, _values(record))]
    else:
        found = [record for record in records if text and record.trial.id.startswith(text.lower())]
        if len(found) > 1:
            listed = ", ".join(map(_label, found[:_MOST_LISTED]))
            raise ArgumentError(f"{len(found)} ids start with {text}, such as {listed}. Type more.")
    if found:
        return found
    if "=" in text:
        known = {f"{k}={show_value(v)}": None for r in records for k, v in _values(r).items()}
        near = difflib.get_close_matches(text, known, _MOST_LISTED, cutoff=0)
    else:
        by_id = {record.trial.id: record for record in records}
        near = [_label(by_id[key]) for key in difflib.get_close_matches(text, by_id, 3, cutoff=0)]
    hint = f"The nearest: {', '.join(near)}." if near else "The sweep has none yet."
    raise ArgumentError(printable(f"No trial matches {text!r}. {hint}"))


def _values(record: Record) -> dict[str, Any]:
    return {"seed": record.trial.seed} | {k: decode(v) for k, v in record.trial.params.items()}


def _label(record: Record) -> str:
    return f"{record.trial.id} ({record.trial.name})"
