"""The subcommands of ``qdaq`` and their arguments. Each is run by the module of its name."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_qdaq import __version__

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
_DEVICES = (
    "GPUs such as 1,3; cpu for a slot per core; auto for every GPU, else cpu; or slots as in a "
    "sweep file, such as [[0,1],[2,3]]"
)
_TRIAL = "an id, the start of one, or name=value, which may match several"
_ONE_TRIAL = "an id, the start of one, or name=value pairs that match one trial"
_DIFF = "exit status:\n  0 no difference, 1 a difference, 2 bad input\n"
_REPRODUCE = "exit status:\n  0 the scores are equal, 1 they differ, 2 bad input\n"
_Parser = argparse.ArgumentParser
_Add = Callable[..., _Parser]


def build_parser() -> _Parser:
    parser = _Parser(
        prog="qdaq",
        description="Run sweeps of PyTorch Lightning trainings over a shared GPU queue.",
        epilog=f"Try `qdaq demo` first. `qdaq COMMAND --help` says more.\n\n{_EXIT_STATUSES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"qdaq {__version__}")
    commands = parser.add_subparsers(required=True, title="commands", metavar="COMMAND")

    def add(name: str, purpose: str, epilog: str | None = None, **fixed: Any) -> _Parser:
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(**{"module": name} | fixed)
        return command

    for add_group in (_add_running, _add_reading, _add_code, _add_steering, _add_machine):
        add_group(add)
    return parser


def _add_running(add: _Add) -> None:
    def add_placement(command: _Parser, out: str, devices: str) -> None:
        command.add_argument(
            "--out", type=_path, metavar="DIR", help=f"the sweep's folder (default: {out})"
        )
        command.add_argument("--devices", metavar="SPEC", help=f"{_DEVICES} (default: {devices})")

    demo = add("demo", "race five learning rates of a small network", _EXIT_STATUSES)
    demo.add_argument(
        "--data",
        type=_path,
        metavar="DIR",
        help="a folder that holds CIFAR-10 or its archive (default: synthetic images)",
    )
    demo.add_argument("--download", action="store_true", help="fetch CIFAR-10 if --data lacks it")
    add_placement(demo, "a new one under runs/", "auto")
    demo.add_argument("--epochs", type=_whole(1), metavar="N", help="epochs per trial (default: 5)")

    run = add("run", "run a sweep file, in that file's folder", f"{_SWEEP_FILE}\n{_EXIT_STATUSES}")
    run.add_argument("file", type=_path, metavar="SWEEP.yaml", help="a YAML or JSON file")
    _flag(run, "--dry-run", "list the trials that would run, given the folder; run none")
    _flag(run, "--detach", "start the sweep so that it outlives the terminal", dest="detached")
    _flag(run, "--all", "do not shorten long tables", dest="everything")
    add_placement(run, "as the file says", "as the file says")


def _score_rule(text: str) -> str | int:
    return int(text) if text.isdecimal() else text.lower()


def _add_reading(add: _Add) -> None:
    status = add("status", "show a sweep's trials and ranking, also while it runs")
    report = add("report", "write a sweep's report to DIR/report.html")
    for command in (status, report):
        command.add_argument(
            "folders", type=_path, metavar="DIR", nargs="+", help="a sweep's folder; several merge"
        )
        command.add_argument("--monitor", metavar="NAME", help="rank by this metric")
        command.add_argument(
            "--mode", type=str.lower, choices=("min", "max"), help="whether low or high is best"
        )
        command.add_argument(
            "--score",
            type=_score_rule,
            metavar="RULE",
            help="best, last, mean, returned, or how many last reports to average",
        )
        command.add_argument(
            "--by", action="append", metavar="NAME", help="rank each value of this parameter apart"
        )
    status.add_argument(
        "--metric", action="append", metavar="NAME", help="show this metric instead of the score"
    )
    status.add_argument(
        "--table",
        nargs="*",
        metavar="NAME",
        help="print only the paper's table: the parameter of its rows, and that of its columns "
        "(default: those of by)",
    )
    status.add_argument(
        "--format",
        dest="table_format",
        type=str.lower,
        choices=("text", "markdown", "latex", "csv"),
        help="of --table (default: text)",
    )
    status.add_argument(
        "--metric-mode",
        type=str.lower,
        choices=("min", "max"),
        help="for --table: whether a low or a high --metric is best",
    )
    _flag(status, "--json", "print all as JSON", dest="as_json")
    _flag(status, "--all", "do not shorten long tables", dest="everything")
    _flag(status, "--watch", "keep showing it until the sweep ends")
    report.add_argument("--output", type=_path, metavar="FILE", help="write it here instead")

    logs = _of_folder(add("logs", "print a trial's output, or that of all running ones"))
    logs.add_argument("trial", nargs="?", metavar="TRIAL", help=_TRIAL)
    logs.add_argument("-f", "--follow", action="store_true", help="go on as more is written")
    _of_folder(add("wait", "wait for a sweep's end, and exit as run would", _EXIT_STATUSES))


def _add_code(add: _Add) -> None:
    _of_folder(add("diff", "show how the files have changed since a sweep's results", _DIFF))
    reproduce = add("reproduce", "run one trial again, from the folder's own code", _REPRODUCE)
    _of_folder(reproduce).add_argument("trial", metavar="TRIAL", help=_ONE_TRIAL)
    _flag(reproduce, "--current", "take today's code")
    _flag(reproduce, "--pdb", "stop in the debugger at an exception")
    reproduce.add_argument("--out", type=_path, metavar="DIR", help="keep the run's files here")


def _add_steering(add: _Add) -> None:
    def add_request(name: str, purpose: str) -> _Parser:
        return _of_folder(add(name, purpose, module="steer", request=name))

    cancel = add_request("cancel", "end running or waiting trials, so that no later run tries them")
    retry = add_request("retry", "let cancelled or failed trials run again")
    for command in (cancel, retry):
        command.add_argument("trials", nargs="+", metavar="TRIAL", help=_TRIAL)
    pause = add_request("pause", "start no more trials for now, and free the GPUs")
    add_request("resume", "go on after pause")
    stop = add_request("stop", "start no more trials, and end the sweep")
    use = add_request("use", "change a running sweep's slots")
    use.add_argument("devices", metavar="DEVICES", help=_DEVICES)
    for command in (pause, stop, use):
        _flag(command, "--now", "interrupt the trials concerned, which uses no retry")

    clean = _of_folder(add("clean", "delete the checkpoints of all but the best configurations"))
    clean.add_argument(
        "--keep", type=_whole(0), metavar="N", required=True, help="how many keep theirs"
    )
    clean.add_argument(
        "--by", action="append", metavar="NAME", help="keep N for each value of this parameter"
    )
    _flag(clean, "--dry-run", "list them, and delete nothing")


def _add_machine(add: _Add) -> None:
    add("devices", "list each GPU, its memory, and who holds it")
    execute = add("exec", "wait for GPUs in the queue, and run any command on them")
    choice = execute.add_mutually_exclusive_group()
    choice.add_argument("--gpus", type=_whole(1), metavar="N", help="any N GPUs (default: 1)")
    choice.add_argument("--devices", metavar="SPEC", help="slots to take one of, as for run")
    # Also with no --, the command's own options, such as its --gpus, are not taken for these.
    execute.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="after --, what to run"
    )
    execute.usage = "%(prog)s [-h] [--gpus N | --devices SPEC] -- COMMAND ..."
    doctor = add("doctor", "try the package on this machine's devices")
    _flag(doctor, "--json", "print the checks as JSON", dest="as_json")


def _of_folder(command: _Parser) -> _Parser:
    command.add_argument("folder", type=_path, metavar="DIR", help="the sweep's folder")
    return command


def _flag(command: _Parser, name: str, purpose: str, **options: Any) -> None:
    command.add_argument(name, action="store_true", help=purpose, **options)


def _whole(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least}, not {text!r}")
        return int(text)

    return convert


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return Path(os.path.expanduser(text))
