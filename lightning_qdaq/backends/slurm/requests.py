"""What a job asks of SLURM: ``slurm={...}`` and a slot, as arguments of ``sbatch``.

They are arguments and never lines of the script, so no text of the user's is read as code.
"""

from __future__ import annotations

import numbers
import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.backends.slurm.commands import NodeSize, count_gpus
from lightning_qdaq.devices.slots import Slot, parse_requested_slots
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.text import counted

# A cluster's GPUs are not one user's, so "auto" and "cpu" do not ask for all of them.
MOST_JOBS = 16
_ONE_TASK = "A trial is one task on one node, which starts a process for each device of its slot."
_OWN_SCRIPT = "The sweep writes each job's script, and waits for the job itself."
_OWN_LOGS = "A job's output goes to its trial's folder."
_RESERVED = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"), _ONE_TASK),
    **dict.fromkeys(("array", "wrap", "wait", "test-only", "parsable", "quiet"), _OWN_SCRIPT),
    **dict.fromkeys(("help", "usage", "version"), _OWN_SCRIPT),
    **dict.fromkeys(("output", "error", "open-mode"), _OWN_LOGS),
    "chdir": "Trials run in the caller's working directory.",
    "clusters": "Set SLURM_CLUSTERS, which squeue and scancel obey too.",
}
_GPU_KEYS = ("gpus", "gpus-per-node", "gpus-per-task")
_READ = (
    *("job-name", "partition", "cpus-per-task", "cpus-per-gpu", "gres", "export", "signal"),
    *_GPU_KEYS,
)
_SIGNAL = re.compile(r"(?:(?P<flags>[BR]{1,2}):)?(?:SIG)?(?P<name>\w+)(?P<lead>@\d+)?", re.I)
# Nobody asks for less than five minutes, so a smaller number was not written as 4:59.
_LEAST_SEXAGESIMAL = 300


class Requests:
    """The user's options.

    Attributes:
        cpus: How many they ask for each job, if they say.
        gpus: Likewise. They do that to choose a kind, as in ``gres="gpu:a100:1"``.
        warning_signal: The signal that they want before the time limit.
    """

    def __init__(self, given: Any) -> None:
        options = _read_options(given)
        self.name = options.pop("job-name", None) or "qdaq"
        if not self.name.isprintable():
            raise ArgumentError("slurm['job-name'] must be one line of printable characters.")
        self.partition = options.get("partition") or os.environ.get("SBATCH_PARTITION")
        self.cpus = None
        cpus = options.get("cpus-per-task")
        if cpus:
            number = int(cpus) if cpus.isdecimal() else cpus
            self.cpus = checks.whole_number("slurm['cpus-per-task']", number, 1)
        counts = [count_gpus(f"gpu:{options[key]}") for key in _GPU_KEYS if options.get(key)]
        self.gpus = max([*counts, count_gpus(options.get("gres") or "")]) or None
        self.warning_signal = None
        warning = options.get("signal") or os.environ.get("SBATCH_SIGNAL")
        if warning:
            self.warning_signal, options["signal"] = _read_signal(warning)
        self._options = options

    def slots(self, devices: object) -> str | list[Slot]:
        """Return ``"auto"``, ``"cpu"``, or slots whose GPUs are only counted."""
        slots = parse_requested_slots(devices, "SLURM")
        if isinstance(slots, str):
            sizes = {0} if slots == "cpu" else set()
        else:
            sizes = {gpus_of(slot.devices) for slot in slots}
        others = sizes - {self.gpus or 0}
        if self.gpus and others:
            raise ArgumentError(
                f"slurm asks for {counted(self.gpus, 'GPU')} in each job, but devices={devices!r} "
                f"has a slot of {min(others)}. Make them agree."
            )
        return slots

    def arguments(
        self, slot: Sequence[int | str], threads: int, avoid: Collection[str]
    ) -> list[str]:
        """Return the options of ``sbatch`` for a job on ``slot``, off the nodes in ``avoid``."""
        # An argument wins over the SBATCH_EXPORT=NONE that many sites set for everyone.
        options = {"nodes": "1", "ntasks": "1", "export": "ALL", **self._options}
        if avoid:
            options["exclude"] = ",".join(filter(None, [options.get("exclude"), *sorted(avoid)]))
        if "cpus-per-gpu" not in options:
            options.setdefault("cpus-per-task", str(threads * len(slot)))
        if gpus_of(slot) and not self.gpus:
            options["gres"] = ",".join(filter(None, [options.get("gres"), f"gpu:{gpus_of(slot)}"]))
        return [f"--{key}" if text is None else f"--{key}={text}" for key, text in options.items()]


def gpus_of(slot: Sequence[int | str]) -> int:
    return sum(isinstance(device, int) for device in slot)


def cluster_slots(word: str, nodes: Sequence[NodeSize], cpus: int, gpus: int | None) -> list[Slot]:
    """Return what ``"auto"`` or ``"cpu"`` means for jobs of that size on ``nodes``."""
    if word == "cpu" or not (gpus or any(node.gpus for node in nodes)):
        room = sum(node.cpus // cpus for node in nodes)
        return [Slot("cpu") for _ in range(min(room, MOST_JOBS) or 1)]
    size = gpus or 1
    count = min(sum(node.gpus // size for node in nodes), MOST_JOBS) or 1
    return [Slot(list(range(n * size, (n + 1) * size)) if size > 1 else n) for n in range(count)]


def refuse_sexagesimal(given: Mapping[str, Any]) -> None:
    """Refuse a time that YAML 1.1 may have made of ``4:00:00``, which it reads as 14400."""
    for key, value in given.items():
        if (
            _name(key) in ("time", "time-min")
            and type(value) is int
            and value >= _LEAST_SEXAGESIMAL
        ):
            as_seconds = f"{value // 3600}:{value // 60 % 60:02}:{value % 60:02}"
            raise ArgumentError(
                f"slurm[{key!r}] is the number {value}, which sbatch takes for minutes. But it is "
                f"also how YAML reads an unquoted {as_seconds}. Put the time in quotes: "
                f'"{as_seconds}", or "{value // 60}:{value % 60:02}:00" for {value} minutes.'
            )


def _read_options(given: Any) -> dict[str, str | None]:
    """Return the text of each option by its full name, or ``None`` for a flag."""
    if not isinstance(given, Mapping):
        raise ArgumentError(
            "slurm must be a dict of sbatch's long options, such as {'time': '4:00:00'}, "
            f"not a {type(given).__name__}."
        )
    options: dict[str, str | None] = {}
    for key, value in given.items():
        name = _name(key)
        is_our_default = _RESERVED.get(name) is _ONE_TASK and value == 1
        if value is None or value is False or is_our_default:
            continue
        if name in _RESERVED:
            raise ArgumentError(f"slurm cannot set {key!r}. {_RESERVED[name]}")
        if name in options:
            raise ArgumentError(f"slurm has {name!r} twice, in two spellings.")
        options[name] = None if value is True else _text(key, value)
    return options


def _read_signal(text: str) -> tuple[int, str]:
    """Return the signal's number, and the option that has it sent to the job's first process.

    Without ``B:``, SLURM signals only steps that ``srun`` has started, and a job here has none.
    """
    match = _SIGNAL.fullmatch(text)
    catchable = set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}
    for each in catchable:
        if match and match["name"].upper() in (each.name.removeprefix("SIG"), str(each.value)):
            flags = "RB" if "R" in (match["flags"] or "").upper() else "B"
            return each.value, f"{flags}:{each.value}{match['lead'] or ''}"
    raise ArgumentError(
        f"slurm['signal'] must name a signal that can be caught, as in 'USR1@120', not {text!r}."
    )


def _name(key: object) -> str:
    name = str(key).removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise ArgumentError(
            f"slurm has the key {key!r}. Use the names of sbatch's long options, such as 'time'."
        )
    # sbatch takes any unique beginning of a name, which would get past what is checked here.
    known = (*_RESERVED, *_READ)
    longer = [each for each in known if each.startswith(name)]
    if longer and name not in known:
        raise ArgumentError(f"slurm has the key {key!r}. Write it in full, as in {longer[0]!r}.")
    return name


def _text(key: object, value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(_text(key, item) for item in value)
    is_text = isinstance(value, str | os.PathLike) and "\0" not in str(value)
    if isinstance(value, bool) or not (is_text or isinstance(value, numbers.Integral)):
        raise ArgumentError(
            f"slurm[{key!r}] must be text, a whole number, a list of those, or True for a flag, "
            f"not {value!r}."
        )
    return str(value)
