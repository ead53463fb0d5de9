"""Bring the events of an older format up to date as they are read.

A journal is only ever appended to, so one that began under an older format holds events of several.
Each event therefore shows its age by the keys that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning_qdaq.outcomes import Reason
from lightning_qdaq.store.events import UNNUMBERED_FIT

_Event = dict[str, Any]
_KINDS_OF_CLASSES = {
    "BestCheckpoint": "checkpoint",
    "Doubt": "warning",
    "PeakMemory": "memory",
    "Reseeded": "seed",
    "Resumed": "resume",
    "Running": "process",
}


def upgrade(event: _Event) -> _Event:
    """Return the JSON of an event in the current format. It may be changed in place."""
    step = _STEPS.get(event["event"])
    if step:
        step(event)
    return event


def kind_of_class(name: str) -> str:
    """Return an event's kind. A supervisor of format 1 or 2 saved its class's name instead."""
    return _KINDS_OF_CLASSES.get(name, name.lower())


def _upgrade_call(call: _Event) -> None:
    if "format" in call:
        return
    baseline = call.pop("baseline", None)
    call["baselines"] = [baseline] if baseline else []
    call["format"] = 2 if "races" in call else 1
    # These formats wrote "min" also for a call that gave no mode.
    call["assumes_min"] = call["mode"] == "min"


def _upgrade_report(report: _Event) -> None:
    """Format 1 does not say where a report comes from, but those of a fit have both clocks."""
    if "source" not in report and {"epoch", "step"} <= report["metrics"].keys():
        report["source"] = UNNUMBERED_FIT


def _upgrade_end(end: _Event) -> None:
    """Formats 1 and 2 give the reason only in words."""
    if "reason" in end or end["status"] != "failed":
        return
    if (end.get("error") or "").startswith("The trial neither reported the monitor "):
        end["reason"] = Reason.NO_SCORE.value


_STEPS: dict[str, Callable[[_Event], None]] = {
    "call": _upgrade_call,
    "report": _upgrade_report,
    "end": _upgrade_end,
}
