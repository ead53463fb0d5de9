"""Call the user's function, and say how that went."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning_qdaq.errors import QdaqError
from lightning_qdaq.trial import current_trial, set_current_trial
from lightning_qdaq.worker.messages import Outcome
from lightning_qdaq.worker.packing import pack
from lightning_qdaq.worker.processes import signal_name
from lightning_qdaq.worker.session import Session, as_number

_MIXED_IMPORTS = "must be a `LightningModule`|passed a `pytorch_lightning` object"


class TrialFailure(QdaqError):
    """A failure whose message says it all, so that a traceback would only hide it."""

    def __init__(self, message: str, *, signalled: bool = False) -> None:
        super().__init__(message)
        self.signalled = signalled


def prepare(session: Session, params: dict[str, Any], *, seed: bool) -> None:
    is_group = session.context.rules.style == "group"
    set_current_trial(None if is_group else session.trial(params))
    if seed:
        from lightning import seed_everything

        # A group's ranks are plain processes, each with a random state of its own.
        offset = session.context.rank if is_group else 0
        seed_everything(session.context.seed + offset, workers=True, verbose=False)


def attempt(session: Session, load: Callable[[], Any]) -> Outcome:
    """Call the function that ``load`` returns."""
    raised: BaseException | None = None
    try:
        outcome = _completed(session, load()(current_trial()))
    except BaseException as error:
        raised, outcome = error, _failed(session, error)
    if session.pruned:
        return Outcome("pruned")
    if session.signal:  # Whether or not the function swallowed it.
        cause = f"The trial got {signal_name(session.signal)} before its function returned."
        outcome = Outcome("failed", error=cause, signalled=True)
    if outcome.error and session.context.world_size > 1:
        outcome = replace(outcome, error=f"On rank {session.context.rank}:\n{outcome.error}")
    if session.context.rules.style == "group":
        if isinstance(raised, Exception):
            with suppress(Exception):  # The traceback alone will do.
                outcome = replace(outcome, value=pack(raised))
    elif outcome.error and session.context.log:
        with suppress(OSError, ValueError):
            print(outcome.error, file=sys.stderr)
    return outcome


def _completed(session: Session, value: object) -> Outcome:
    if session.context.rank != 0:
        return Outcome("completed")
    if session.context.rules.style == "group":
        try:
            return Outcome("completed", value=pack(value))
        except Exception as error:
            raise TrialFailure(
                f"The value that rank 0 returned cannot be pickled: {error}"
            ) from error
    if isinstance(value, Mapping):
        session.record(value)
    elif (score := as_number(value)) is not None:
        return Outcome("completed", score=float(score))
    elif value is not None:
        raise TrialFailure(
            f"The trial returned a {type(value).__name__}, which cannot be recorded. Return a "
            "number, a dict of metrics or nothing, and save anything else in trial.dir."
        )
    return Outcome("completed")


def _failed(session: Session, error: BaseException) -> Outcome:
    if isinstance(error, TrialFailure):
        return Outcome("failed", error=str(error), signalled=error.signalled)
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit):
        text += f"\nThe trial exited with status {error.code or 0} before its function returned."
    elif type(error).__name__ == "OutOfMemoryError" or "CUDA error: out of memory" in text:
        text += "\nCUDA out of memory: use smaller batches, or fewer trials_per_device."
    elif re.search(_MIXED_IMPORTS, text) and "pytorch_lightning" in sys.modules:
        text += (
            "\ntrial.trainer() is a lightning.Trainer. For a model of pytorch_lightning, build "
            "that package's Trainer yourself: it is pinned and reports all the same."
        )
    return Outcome("failed", error=text)
