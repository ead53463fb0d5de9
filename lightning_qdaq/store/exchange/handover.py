"""What a supervisor whose launcher has died leaves in the trial's folder, for the next one."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from lightning_qdaq.store import codec, paths
from lightning_qdaq.store.events import Outcome, Progress
from lightning_qdaq.store.migration import kind_of_class
from lightning_qdaq.store.serialization import news_from_json, redacted, to_json
from lightning_qdaq.system.files import read_patiently


def save(folder: Path, attempt: int, progress: list[Progress], outcome: Outcome) -> None:
    content = to_json(redacted(outcome))
    del content["event"]
    content["progress"] = [[fact.kind, redacted(fact)] for fact in progress]
    with suppress(OSError):  # Nobody is left to tell, and the trial will run again.
        paths.handover(folder, attempt).write_bytes(codec.encode(content))


def load(folder: Path, attempt: int) -> tuple[list[Progress], Outcome, float] | None:
    """Return the attempt's progress, outcome and time of ending, if they were saved whole."""
    path = paths.handover(folder, attempt)
    try:
        content = dict(codec.decode(read_patiently(path)))
        told = content.pop("progress")
        facts = [news_from_json(kind_of_class(kind), fields) for kind, fields in told]
        outcome = news_from_json(Outcome.kind, content)
        ended = path.stat().st_mtime
    except (OSError, ValueError, LookupError, TypeError):
        return None
    assert isinstance(outcome, Outcome)
    return [fact for fact in facts if not isinstance(fact, Outcome)], outcome, ended
