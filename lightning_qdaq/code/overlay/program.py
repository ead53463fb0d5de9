"""Start the overlay in a Python process that a trial has started."""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader

from . import patches
from .files import read_small
from .serving import Overlay
from .terms import TERMS_VARIABLE, Terms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

PDB_VARIABLE = "QDAQ_PDB"  # Makes a program stop in the debugger at an exception.
STARTUP = ".qdaq-startup"  # Beside the notes: code that a program runs before its first line.


def start_in_program() -> Overlay | None:
    """Start the overlay that the environment asks for, unless this process has it already."""
    text = os.environ.get(TERMS_VARIABLE)
    if not text or vars(sys).get("qdaq_overlay") == text:
        return None
    vars(sys)["qdaq_overlay"] = text
    terms = Terms.parse(text)
    overlay = Overlay(terms, terms.write_note)
    patches.start(overlay)
    import atexit

    atexit.register(patches.stop)  # What runs later could find this module emptied.
    sys.addaudithook(_MainScript(overlay))
    if os.environ.get(PDB_VARIABLE):
        sys.excepthook = _debug
    startup = read_small(os.path.join(os.path.dirname(terms.notes), STARTUP))
    if startup:
        exec(startup, {"__name__": "_qdaq_startup"})
    return overlay


class _MainScript:
    """An audit hook for the main script, which Python reads in C.

    While the script is as it was frozen, Python runs it. After an edit this runs the copy in its
    place, and exits before Python comes to the live file.
    """

    __cantrace__ = True  # For debuggers.

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "cpython.run_file":
            copy = self._overlay.serve(args[0], runs=True)
            text = read_small(copy) if copy else None
            if text is not None and text != read_small(args[0]):
                self._run(args[0], text)

    def _run(self, path: str, text: bytes) -> NoReturn:
        namespace = vars(sys.modules["__main__"])
        loader = SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        try:
            exec(compile(text, path, "exec", dont_inherit=True), namespace)
        except Exception as error:
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            raise SystemExit(1) from None
        raise SystemExit(0)


def _debug(kind: type[BaseException], error: BaseException, frames: Any) -> None:
    import pdb

    sys.__excepthook__(kind, error, frames)
    pdb.post_mortem(frames)
