"""Fail a trial that loads another's weights, and warn of trials that overwrite each other's."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.private import file_access
from lightning_qdaq.runtime import weight_ledger
from lightning_qdaq.runtime.session import Context, Session
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Cause, Doubt

_PROGRAM_STARTUP = """
def _watch_weights():
    modules = []
    for path in {files!r}:
        modules.append({{"__name__": "qdaq_weights"}})
        with open(path, "rb") as file:
            exec(compile(file.read(), "<qdaq>", "exec"), modules[-1])
    modules[0]["observe"](modules[1]["WeightLedger"](*{arguments!r}))

_watch_weights()
"""


@contextmanager
def guarding_weights(session: Session) -> Iterator[None]:
    """Watch this process and its forks during the block, and judge the whole attempt after it."""
    context = session.context
    if context.rules.out is None:
        yield
        return
    arguments = _ledger_arguments(context)
    file_access.observe(weight_ledger.WeightLedger(*arguments))
    try:
        yield
    finally:
        file_access.observe(None)
        # Also if the code has caught the error, or has failed of it in another process.
        _judge(session, findings=arguments[-1])


def program_startup(context: Context) -> bytes:
    """Return the code by which a ``Command``'s Python program joins the watch."""
    if context.rules.out is None:
        return b""
    files = [file_access.__file__, weight_ledger.__file__]
    code = _PROGRAM_STARTUP.format(files=files, arguments=_ledger_arguments(context))
    return code.encode(errors="backslashreplace")


def _ledger_arguments(context: Context) -> tuple[str, str, str, str]:
    assert context.rules.out is not None
    folder = context.rules.out / paths.WEIGHT_WRITES
    findings = context.dir / f".shared-weights-{context.attempt}.jsonl"
    return str(folder), context.id, str(context.dir), str(findings)


def _judge(session: Session, findings: str) -> None:
    loaded = []
    overwritten = {}  # The digest of what another trial had last left at each path.
    with suppress(OSError, ValueError), open(findings, "rb") as file:
        for kind, path, digest in map(json.loads, file):
            if kind == weight_ledger.LOADED:
                loaded.append(path)
            else:
                overwritten[path] = digest
    if loaded:
        text = str(weight_ledger.ReplacedWeightsError(loaded[0]))
        session.send(Cause(Reason.HOPELESS, text), from_any_rank=True)
        raise TrialFailure(text)
    if session.context.rank > 0:
        return
    changed = [p for p, digest in overwritten.items() if weight_ledger.content_digest(p) != digest]
    if changed:
        text = (
            f"Trials overwrite one another's weights in {changed[0]}, so that file holds only "
            f"those of the last to save. {weight_ledger.REMEDY}"
        )
        session.send(Doubt(text))
