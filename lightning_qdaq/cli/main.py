"""Run a subcommand of ``qdaq``, and turn what it raises into an exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from lightning_qdaq.cli.arguments import build_parser
from lightning_qdaq.cli.wording import complain, plain_warnings
from lightning_qdaq.errors import QdaqError


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``qdaq`` with these arguments, and return its exit status."""
    # A stream that the shell has closed must not lend its descriptor to the next file opened.
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # No parameter is beyond an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(build_parser().parse_args(argv))
    previous = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        # A command's module is imported only now, so that the others pay nothing for it.
        command = import_module(f"lightning_qdaq.cli.commands.{options.pop('module')}")
        with plain_warnings():
            status: int = command.execute(**options)
        sys.stdout.flush()
    except QdaqError as error:
        complain("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # Such as no file descriptor left, or a folder that may not be read.
        complain("error", error)
        return 2
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)
