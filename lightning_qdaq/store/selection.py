"""The trials that a person means by an id, its start, ``name=value`` or a Hydra job's number."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.store.hydra_jobs import read_job_numbers
from lightning_qdaq.store.identity import decode
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.rows import is_typed_as
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.text import printable, show_value

_MOST_LISTED = 5
# In a Hydra sweep, a longer run of digits is the start of an id.
_JOB_NUMBER = re.compile(r"#?([0-9]{1,5})")


def select(state: SweepState, wanted: Sequence[str]) -> list[Record]:
    """Return the trials that any of ``wanted`` means. One that means none is an error."""
    selected = {}
    for text in wanted:
        for record in _job_numbered(state, text) or _select(state.records.values(), text):
            selected[record.trial.id] = record
    return list(selected.values())


def describes(text: str, values: Mapping[str, object]) -> bool:
    """Return whether ``lr=0.1``, or each part of ``lr=0.1 seed=0``, holds for ``values``."""

    def holds(condition: str) -> bool:
        name, equals, typed = condition.partition("=")
        return bool(equals) and name in values and is_typed_as(values[name], typed)

    return holds(text) or all(map(holds, re.split(r"\s+(?=[^\s=]+=)", text.strip())))


def _job_numbered(state: SweepState, text: str) -> list[Record]:
    """Return the job of that number, if ``text`` is a number and the sweep is Hydra's."""
    match = _JOB_NUMBER.fullmatch(text)
    jobs = read_job_numbers(state.root).values() if match else ()
    if not match or not jobs:
        return []
    for job in jobs:
        if job.number == int(match[1]) and job.trial_id in state.records:
            return [state.records[job.trial_id]]
    highest = max(job.number for job in jobs)
    raise ArgumentError(f"No job has the number {match[1]}. The highest is {highest}.")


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
