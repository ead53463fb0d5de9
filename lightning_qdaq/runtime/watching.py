"""Put an attempt on its call's frozen code, and tell the launcher what it uses and where it ran."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from lightning_qdaq.code.units import StoredFingerprint
from lightning_qdaq.code.watching import FunctionWatch, ProgramWatch
from lightning_qdaq.devices.discovery import visible_gpus
from lightning_qdaq.errors import DeviceError
from lightning_qdaq.redaction import find_secrets, redact_arguments
from lightning_qdaq.runtime.mask import held_gpus
from lightning_qdaq.runtime.session import Session
from lightning_qdaq.runtime.shared_weights import program_startup
from lightning_qdaq.store.events import Invoked, Placed, Used

# Before the program's first line, if its environment has this package.
_GUARD_MASK = b"""
try:
    from lightning_qdaq.runtime.mask import guard_program
except (ImportError, SyntaxError):
    pass
else:
    guard_program(None)
"""


@contextmanager
def on_frozen_code(session: Session) -> Iterator[Callable[[], None]]:
    """Serve a function's trial from the frozen copy. Yield what to call once it has been loaded."""
    context, code = session.context, session.context.rules.code
    if code is None or code.is_program:
        yield partial(_tell_place, session)
        return
    watch = FunctionWatch(code, context.dir, context.rank, partial(_send, session))

    def begin() -> None:
        _tell_place(session)
        watch.begin()

    with closing(watch):
        yield begin


def watch_program(
    session: Session, scratch: Path, arguments: Sequence[str], env: Mapping[str, str]
) -> ProgramWatch:
    """Record a program's command line, and return what serves it from the frozen copy."""
    context, code = session.context, session.context.rules.code
    assert code is not None
    own_env = {name: value for name, value in env.items() if os.environ.get(name) != value}
    session.send(Invoked(redact_arguments(arguments), bool(find_secrets(arguments, own_env))))
    startup = program_startup(context) + (_GUARD_MASK if held_gpus() else b"")
    return ProgramWatch(code, context.dir, scratch, arguments, partial(_send, session), startup)


def _send(session: Session, used: StoredFingerprint) -> None:
    if session.context.rules.role.lasts:
        session.send(Used(used), from_any_rank=True)


def _tell_place(session: Session) -> None:
    """On a cluster, only the trial knows its machine and its GPUs."""
    code = session.context.rules.code
    if code is None or not code.is_remote or session.context.rank:
        return
    names: list[str] = []
    if held_gpus():
        with suppress(DeviceError):
            names = [gpu.name for gpu in visible_gpus()]
    session.send(Placed(platform.node(), ", ".join(dict.fromkeys(names)) or None))
