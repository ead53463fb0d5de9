"""Events as JSON and back. What is written has no secrets, and what is read no absurd values."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar, cast, get_args

from lightning_qdaq.redaction import redact_text
from lightning_qdaq.store import codec, identity
from lightning_qdaq.store.events import (
    Call,
    Cause,
    Definition,
    Doubt,
    Event,
    Fact,
    Notice,
    Outcome,
    Progress,
    SweepEvent,
    TrialEvent,
)
from lightning_qdaq.store.migration import upgrade

News = Progress | Outcome

_FACTS = {kind.kind: kind for kind in get_args(Fact)}
_SWEEP_EVENTS = {kind.kind: kind for kind in get_args(SweepEvent)}
_STORED_FIELDS = {
    name: [field.name for field in dataclasses.fields(kind) if "unstored" not in field.metadata]
    for name, kind in (_FACTS | _SWEEP_EVENTS).items()
}
_LATEST_TIME = 1e11  # Seconds since the epoch: the year 5138.
# Fields of these names, in any event, are counts below this.
_COUNTS = {"index": 2**31, "count": 2**31, "lane": 2**31, "pid": 2**31, "threads": 2**31}
_COUNTS |= {"exit_status": 256, "left": 2**63, "bytes": 2**63}
_PATHS = ("dir", "log", "path", "twin")
_AnyEvent = TypeVar("_AnyEvent", bound=Event | Fact)


def to_json(event: Event | Fact) -> dict[str, Any]:
    """Return the line of the journal for ``event``. A field's name is its key there."""
    if isinstance(event, TrialEvent):
        return {"event": event.fact.kind, "id": event.id, "time": event.time} | to_json(event.fact)
    return {"event": event.kind} | {key: getattr(event, key) for key in _STORED_FIELDS[event.kind]}


def from_json(data: Any) -> Event:
    """Return the event of a journal's line, of any format. Raises ``ValueError`` if it is none."""
    try:
        data = upgrade(data)
        kind = data.pop("event")
        if kind not in _FACTS:
            return cast(Event, _build(_SWEEP_EVENTS[kind], data))
        trial, time = data.pop("id"), check_time(data.pop("time"))
        if not isinstance(trial, str):
            raise TypeError("the id is no text")
        return TrialEvent(trial, time, _build(_FACTS[kind], data))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"This is no event: {error}") from None


def news_from_json(kind: str, fields: Any) -> News:
    """Return what an attempt has told through a file. Raises ``ValueError`` if it is no news."""
    event = from_json({**fields, "event": kind, "id": "", "time": 0})
    if not isinstance(event, TrialEvent) or not isinstance(event.fact, News):
        raise ValueError(f"No attempt tells of {kind}.")
    return event.fact


def check_time(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < _LATEST_TIME:
        raise ValueError("This is no time.")
    return value


def redacted(event: _AnyEvent) -> _AnyEvent:
    """Return ``event`` without the secrets in its messages and parameters."""
    changes: dict[str, Any] = {}
    if isinstance(event, TrialEvent):
        fact = redacted(event.fact)
        if fact is not event.fact:
            changes["fact"] = fact
    elif isinstance(event, Outcome) and event.error:
        changes["error"] = redact_text(event.error)
    elif isinstance(event, Doubt | Notice | Cause):
        changes["text"] = redact_text(event.text)
    elif isinstance(event, Definition):
        changes["params"] = identity.without_secrets(event.params)
    return dataclasses.replace(event, **changes) if changes else event


def _build(kind: type[Any], data: dict[str, Any]) -> Any:
    event = codec.build(kind, data)
    if isinstance(event, Call):
        event.objective.check()
    for name, value in data.items():
        if value is None:
            continue
        if name in _COUNTS:
            if not 0 <= value < _COUNTS[name]:
                raise ValueError(f"The {name} is absurd.")
        elif name in _PATHS:
            if "\0" in value or len(value) > 4096:
                raise ValueError(f"The {name} is no path.")
        elif name == "time":
            check_time(value)
        elif name == "seconds":
            durations = value.values() if isinstance(value, dict) else [value]
            for seconds in durations:
                check_time(abs(seconds))
        elif name == "params":
            _check_params(value)
    return event


def _check_params(encoded: dict[str, Any]) -> None:
    try:
        identity.decode(list(encoded.values()))
    except (StopIteration, OverflowError, AssertionError):
        raise ValueError("These are no parameters.") from None
