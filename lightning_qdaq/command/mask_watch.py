"""Notice from outside that a ``Command``'s program has left the GPUs that its trial holds."""

from __future__ import annotations

import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lightning_qdaq.devices.discovery import Gpu
from lightning_qdaq.devices.leases import HELD_VARIABLE
from lightning_qdaq.devices.masks import MASK, cards, leaves
from lightning_qdaq.devices.memory import memory_of
from lightning_qdaq.errors import DeviceError
from lightning_qdaq.runtime.mask import REMEDY, Send, describe, held_gpus, left
from lightning_qdaq.store.events import Notice

# A look reads the process table. Programs choose their GPU early, so looks become rarer.
_FIRST_SECONDS, _GROWTH, _LONGEST_SECONDS = 0.1, 1.4, 10.0
_ASSIGNMENT = re.compile(rf"""^[^#\n]*environ\[["']{MASK}["']\] *=[^=]""".encode(), re.MULTILINE)


@contextmanager
def watching_program(send: Send, process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Kill the program if it strays during the block, and then raise ``TrialFailure``."""
    held, over = held_gpus(), threading.Event()
    findings: list[str] = []
    script = _script_that_sets_mask(process.args)
    if script and cards():
        send(Notice(f"{script} sets {MASK}, which can take a trial off its slot. {REMEDY}"))

    def watch() -> None:
        seconds = _FIRST_SECONDS
        while not over.wait(seconds) and cards():
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                family = [root, *root.children(recursive=True)]
                finding = _other_mask(family, held) or _other_gpu(family, held)
                if finding and not over.is_set():
                    findings.append(finding)
                    for member in family:
                        with suppress(psutil.Error):
                            member.kill()
                    return
            seconds = min(seconds * _GROWTH, _LONGEST_SECONDS)

    # Never joined, since a driver that hangs must not hold up the trial.
    threading.Thread(target=watch, name="qdaq-mask-watch", daemon=True).start()
    try:
        yield
    finally:
        over.set()
    if findings:
        raise left(send, findings[0])


def _script_that_sets_mask(arguments: object) -> str | None:
    """Return a script among the arguments that assigns the mask.

    That is the only sign where the driver hides process ids, as it does from most containers.
    """
    if not isinstance(arguments, list):
        return None
    for word in map(str, arguments):
        with suppress(OSError):
            is_script = word.endswith(".py") and Path(word).is_file()
            if is_script and _ASSIGNMENT.search(Path(word).read_bytes()):
                return word
    return None


def _other_mask(family: Sequence[psutil.Process], held: Sequence[str]) -> str | None:
    """Describe a mask that a shell script has exported. Later changes do not show."""
    for member in family:
        with suppress(psutil.Error):
            variables = member.environ()
            mask = variables.get(MASK)
            # A queue inside the trial may have taken further GPUs.
            allowed = [*held, *filter(None, variables.get(HELD_VARIABLE, "").split(","))]
            # Without a mask it may be a tool that was started with a clean environment.
            if mask is not None and leaves(mask, allowed):
                return f"The program {describe(mask)} for {member.name()}"
    return None


def _other_gpu(family: Sequence[psutil.Process], held: Sequence[str]) -> str | None:
    """Describe a GPU outside the slot on which one of the processes has memory."""
    if any(name.startswith("MIG-") for name in held):
        return None  # Its processes are also listed under the instance's card.
    pids = {member.pid for member in family}
    for index, card in enumerate(cards()):
        with suppress(DeviceError):
            if card and leaves(card.uuid, held):
                memory = memory_of(Gpu(index, card.uuid, card.name))
                if memory and pids & set(memory.processes or ()):
                    return f"The program changed {MASK}, and opened {card.uuid}"
    return None
