"""The arguments and exit statuses of ``qdaq``."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from lightning_qdaq import __version__
from lightning_qdaq.errors import QdaqError
from lightning_qdaq.text import printable

_EXIT_STATUSES = """\
exit status:
  0 done, 1 a trial failed, 2 bad input, 130 after Ctrl-C, 143 after SIGTERM
"""
_SWEEP_FILE = """\
a sweep file:
  target: train.py:train   # or  command: python train.py --lr {lr} --seed {seed}
  grid:
    lr: [1e-3, 1e-2]
  seeds: [0, 1, 2]
  devices: [0, 1]
  monitor: val_acc
  mode: max
  out: runs/lr             # running the file again goes on where it stopped

Its other keys are the other options of run_sweep().
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``qdaq`` with these arguments, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # No parameter is beyond an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(_parser().parse_args(argv))
    previous = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        # A command's module is imported only now, so that the others pay nothing for it.
        command = import_module(f"lightning_qdaq.cli.{options.pop('command')}")
        status: int = command.execute(**options)
        sys.stdout.flush()
    except QdaqError as error:
        print("qdaq: error:", printable(str(error), keep="\n"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qdaq",
        description="Run sweeps of PyTorch Lightning trainings over a shared GPU queue.",
        epilog=f"Try `qdaq demo` first. `qdaq COMMAND --help` says more.\n\n{_EXIT_STATUSES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"qdaq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")

    def add(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_placement(command: argparse.ArgumentParser, out: str, devices: str) -> None:
        command.add_argument(
            "--out", type=_path, metavar="DIR", help=f"the sweep's folder (default: {out})"
        )
        command.add_argument(
            "--devices",
            metavar="SPEC",
            help="GPUs such as 1,3; cpu for a slot per core; auto for every GPU, else cpu; "
            f"or slots as in a sweep file, such as [[0,1],[2,3]] (default: {devices})",
        )

    demo = add("demo", "sweep the learning rate of a small network", _EXIT_STATUSES)
    demo.add_argument(
        "--data",
        type=_path,
        metavar="DIR",
        help="a folder that holds CIFAR-10 or its archive (default: synthetic images)",
    )
    demo.add_argument("--download", action="store_true", help="fetch CIFAR-10 if --data lacks it")
    add_placement(demo, "a new one under runs/", "auto")
    demo.add_argument("--epochs", type=_positive, metavar="N", help="epochs per trial (default: 5)")

    run = add("run", "run a sweep file, in that file's folder", f"{_SWEEP_FILE}\n{_EXIT_STATUSES}")
    run.add_argument("file", type=_path, metavar="SWEEP.yaml", help="a YAML or JSON file")
    run.add_argument(
        "--dry-run", action="store_true", help="check the file and list its trials; run nothing"
    )
    add_placement(run, "as the file says", "as the file says")

    status = add("status", "show a sweep's trials and ranking, also while it runs")
    status.add_argument("folder", type=_path, metavar="DIR", help="the sweep's folder")
    status.add_argument("--json", dest="as_json", action="store_true", help="print all as JSON")
    status.add_argument("--metric", metavar="NAME", help="show this metric instead of the score")

    for listing in (run, status):
        listing.add_argument(
            "--all", dest="everything", action="store_true", help="do not shorten long tables"
        )

    report = add("report", "write a sweep's report to DIR/report.html")
    report.add_argument("folder", type=_path, metavar="DIR", help="the sweep's folder")
    report.add_argument("--output", type=_path, metavar="FILE", help="write it here instead")

    add("devices", "list each GPU, its memory, and who holds it")
    return parser
