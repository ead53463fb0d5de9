"""Keep code that sets ``CUDA_VISIBLE_DEVICES`` on the GPUs that its trial holds.

Many scripts name a GPU in their first lines. In a trial that GPU may be someone else's.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from lightning_qdaq.devices.leases import HELD_VARIABLE
from lightning_qdaq.devices.masks import FORM_VARIABLE, MASK, leaves
from lightning_qdaq.devices.numbering import cuda_has_started
from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.store.events import Cause, Notice

Send = Callable[[Notice | Cause], object]

# The mask that the trial was given, by which a program that has overwritten it finds its way back.
GIVEN_VARIABLE = "QDAQ_GIVEN_MASK"
REMEDY = (
    f"Remove that setting, and choose GPUs with devices. For a mask of indices, set "
    f"{FORM_VARIABLE}=indices."
)


def held_gpus() -> list[str]:
    return list(filter(None, os.environ.get(HELD_VARIABLE, "").split(",")))


def describe(mask: str | None) -> str:
    return f"unset {MASK}" if mask is None else f"set {MASK}={mask}"


def guard_mask(send: Send | None, held: Sequence[str]) -> None:
    """From now on, ignore a new mask that names other GPUs than those ``held``, and say so."""
    given, tell = os.environ.get(MASK), _teller(send)

    def vetted(mask: str | None) -> str | None:
        # A sweep inside this trial names the GPUs of its own trials as held.
        if mask in (given, os.environ.get(MASK)) or not leaves(mask, [*held, *held_gpus()]):
            return mask
        tell(_ignored(mask))
        return os.environ.get(MASK)

    _intercept(vetted)


def guard_job(send: Send, held: Sequence[str], indices: Sequence[int]) -> None:
    """From now on, point out a mask that names other GPUs. A job sees all, so it is obeyed.

    Its own ``indices`` count within the caller's mask, so as a mask they stand for ``held``.
    """
    given, tell = os.environ.get(MASK), _teller(send)

    def vetted(mask: str | None) -> str | None:
        if mask is None or mask == os.environ.get(MASK) or not leaves(mask, held):
            return mask
        if mask.replace(" ", "") == ",".join(map(str, indices)):
            return ",".join(held)
        if mask != given:
            tell(f"A job {describe(mask)}, which names a GPU that it does not hold.")
        return mask

    _intercept(vetted)


@contextmanager
def guarding_mask(send: Send, held: Sequence[str]) -> Iterator[None]:
    """Apply ``guard_mask`` for the length of a block."""
    plain, put = type(os.environ), os.putenv
    guard_mask(send, held)
    try:
        yield
    finally:
        _install(plain, put)


def guard_program(send: Send | None) -> None:
    """Guard a ``Command``'s program, which may have set its mask before importing this package."""
    held, mask = held_gpus(), os.environ.get(MASK)
    given = os.environ.get(GIVEN_VARIABLE)
    if given is None:
        return
    if mask != given and leaves(mask, held):
        if cuda_has_started():
            raise left(send, f"The program {describe(mask)} and started CUDA")
        os.environ[MASK] = given
        _teller(send)(_ignored(mask))
    guard_mask(send, held)


def left(send: Send | None, how: str) -> TrialFailure:
    """Return the failure of a trial that is off its GPUs. Another attempt would do the same."""
    if send:
        send(Cause(Reason.HOPELESS, "The trial left the GPUs that it holds."))
    return TrialFailure(f"{how}, so it would use a GPU that its trial does not hold. {REMEDY}")


def _intercept(vetted: Callable[[str | None], str | None]) -> None:
    """Pass each change of the mask through ``vetted``, where ``None`` is no mask."""
    put = os.putenv
    plain: Any = type(os.environ)

    def is_mask(name: object) -> bool:
        return name in (MASK, MASK.encode())

    class Guarded(plain):  # type: ignore[misc]
        def __setitem__(self, name: Any, value: Any) -> None:
            if not is_mask(name) or not isinstance(value, type(name)):
                super().__setitem__(name, value)
                return
            kept = vetted(os.fsdecode(value))
            if kept is not None:
                super().__setitem__(name, kept if isinstance(name, str) else os.fsencode(kept))

        def __delitem__(self, name: Any) -> None:
            if not is_mask(name) or name not in self or vetted(None) is None:
                super().__delitem__(name)

        def clear(self) -> None:  # The inherited one would try to delete the mask for ever.
            for name in list(self):
                if not is_mask(name):
                    del self[name]

    def putenv(name: Any, value: Any) -> None:
        if not is_mask(name):
            put(name, value)
            return
        kept = vetted(os.fsdecode(value))
        if kept is not None:
            put(name, kept)

    _install(Guarded, putenv)


def _install(kind: Any, putenv: Any) -> None:
    os.environ.__class__ = getattr(os, "environb", os.environ).__class__ = kind
    os.putenv = putenv


def _ignored(mask: str | None) -> str:
    return f"A trial {describe(mask)}. That is ignored, so that it stays on its slot. {REMEDY}"


def _teller(send: Send | None) -> Callable[[str], None]:
    pid = os.getpid()

    @cache
    def tell(text: str) -> None:
        print(text, file=sys.stderr)
        if send and os.getpid() == pid:  # A fork shares the socket, and must not write to it.
            send(Notice(text))

    return tell
