"""Call the user's function, and say how that went."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.runtime import diagnosis
from lightning_qdaq.runtime.session import Context, Session
from lightning_qdaq.runtime.shared_weights import guarding_weights
from lightning_qdaq.runtime.watching import on_frozen_code
from lightning_qdaq.store.events import Outcome
from lightning_qdaq.system.signals import signal_name
from lightning_qdaq.trial import current_trial, set_current_trial

_MIXED_IMPORTS = "must be a `LightningModule`|passed a `pytorch_lightning` object"


@dataclass(frozen=True)
class AttemptEnd:
    """How an attempt has ended.

    Attributes:
        crash: The exception that would have ended a plain program with a traceback.
    """

    outcome: Outcome
    crash: BaseException | None = None


def prepare(session: Session, params: dict[str, Any], *, seed: bool) -> None:
    """Make the trial current, and seed every random number generator."""
    context, role = session.context, session.context.rules.role
    set_current_trial(session.trial(params) if role.has_trial else None)
    if seed:
        from lightning import seed_everything

        with _without_stacks():
            seed_everything(role.seed(context.seed, context.rank), workers=True, verbose=False)


@contextmanager
def _without_stacks() -> Iterator[None]:
    """PyTorch formats the stack for each kind of device that it seeds, reading every file in it."""
    limit = vars(sys).get("tracebacklimit")
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


def attempt(session: Session, load: Callable[[], Any], *, is_command: bool) -> AttemptEnd:
    """Call the function that ``load`` returns."""
    _mark_attempt(session.context)
    raised: BaseException | None = None
    # Round the formatting of a traceback too, which is to show the lines that ran.
    with on_frozen_code(session) as note_loaded:
        try:
            function = load()
            note_loaded()
            with ExitStack() as watches:
                watches.enter_context(guarding_weights(session))
                if session.context.rules.role.lasts and not is_command:
                    watches.enter_context(session.seed_watch.watching())
                value = function(current_trial())
            outcome = _completed(session, value)
        except BaseException as error:
            raised, outcome = error, _failed(error)
    if session.pruned:
        return AttemptEnd(Outcome("pruned"))
    outcome = _finish_outcome(session, outcome, raised)
    if outcome.error and session.context.log:
        with suppress(OSError, ValueError):
            # The log has a program's output already.
            print(outcome.error.partition(diagnosis.OUTPUT_FOLLOWS)[0], file=sys.stderr)
    is_crash = not (is_command or isinstance(raised, SystemExit))
    return AttemptEnd(outcome, raised if is_crash else None)


def _completed(session: Session, value: object) -> Outcome:
    if session.context.rank:
        return Outcome("completed")
    return session.context.rules.role.completed(value, session.record_returned)


def _finish_outcome(session: Session, outcome: Outcome, raised: BaseException | None) -> Outcome:
    if session.signal:  # Whether or not the function swallowed it.
        cause = f"The trial got {signal_name(session.signal)} before its function returned."
        outcome = Outcome("failed", error=cause, signalled=True)
    if outcome.error and session.context.world_size > 1:
        outcome = replace(outcome, error=f"On rank {session.context.rank}:\n{outcome.error}")
    if isinstance(raised, Exception):
        outcome = session.context.rules.role.failed(outcome, raised)
    return outcome


def _mark_attempt(context: Context) -> None:
    if context.log and context.attempt > 1 and context.rank == 0:
        with suppress(OSError), context.log.open("a+b") as log:
            log.seek(max(log.tell() - 1, 0))
            gap = "" if log.read(1) in (b"", b"\n") else "\n"
            log.write(f"{gap}{diagnosis.ATTEMPT_MARK.format(context.attempt)}\n".encode())


def _failed(error: BaseException) -> Outcome:
    if isinstance(error, TrialFailure):
        reason = Reason.KILLED if error.killed else None
        return Outcome("failed", error=str(error), signalled=error.signalled, reason=reason)
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    text = diagnosis.without_escapes(text)
    if isinstance(error, SystemExit):
        text += f"\nThe trial exited with status {error.code or 0} before its function returned."
    elif re.search(_MIXED_IMPORTS, text) and "pytorch_lightning" in sys.modules:
        text += (
            "\ntrial.trainer() is a lightning.Trainer. For a model of pytorch_lightning, build "
            "that package's Trainer yourself: it is pinned and reports all the same."
        )
    return Outcome("failed", error=diagnosis.with_memory_hint(text))
