"""Failed trials, grouped by what went wrong."""

from __future__ import annotations

import re
from collections.abc import Iterable

from lightning_qdaq.analysis.values import shorten
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.redaction import REDACTED, redact_text, redact_values
from lightning_qdaq.runtime.diagnosis import ATTEMPT_MARK, OUTPUT_FOLLOWS, as_shown, find_cause
from lightning_qdaq.system.files import tail

_TAIL_BYTES = 64_000
_TAIL_LINES = 30
_WIDEST_LINE = 200
# faulthandler writes the innermost frame first, so the end of its dump says nothing of the cause.
_DUMPED_STACK = re.compile(r"(\(most recent call first\):\n(?:  .*\n){8})(?:  .*\n)+")
_ATTEMPT = re.compile("^" + ATTEMPT_MARK.format(r"\d+") + "\n", re.MULTILINE)
_RANK = re.compile(r"On rank \d+:\n")
# The arguments of a program differ from trial to trial.
_EXIT = re.compile(r".* (exited with status \d+\.)")
# What differs between two trials that fail for one reason.
_TRIAL_FOLDER = re.compile(r"trials/[^/\s'\"]+")
_NUMBER = re.compile(r"0x[0-9a-f]+|-?\d+(\.\d+)?(e[+-]?\d+)?")


def cause_of(error: str) -> str:
    """Return a key that is equal for errors whose causes differ only in numbers and folders."""
    line = _cause(error)
    exited = _EXIT.fullmatch(line)
    if exited:
        return exited[1]
    return _NUMBER.sub("0", _TRIAL_FOLDER.sub("trials/", line))[:_WIDEST_LINE]


def headline(trial: TrialResult) -> str:
    """Return one line that says why the trial failed."""
    return shorten(_cause(trial.error or "") or trial.status, _WIDEST_LINE)


def by_cause(trials: Iterable[TrialResult]) -> list[list[TrialResult]]:
    """Group trials by ``cause_of`` their errors, the largest group first."""
    groups: dict[str, list[TrialResult]] = {}
    for trial in trials:
        groups.setdefault(cause_of(trial.error or trial.status), []).append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def _cause(error: str) -> str:
    """Return the line of an error that says what went wrong."""
    text = "\n".join(line for line in as_shown(_RANK.sub("", error, count=1)) if line)
    ours, _, output = text.partition(OUTPUT_FOLLOWS)
    if output and _EXIT.search(ours):
        lines = output.strip("\n").split("\n")
        found = find_cause(lines)
        return found[1] if found else lines[-1].strip()
    # The launcher's own words, such as for a timeout, come first and are the cause.
    lines = ours.split("\n")
    found = find_cause(lines) if ours.startswith(("Traceback", " ")) else None
    return found[1] if found else lines[0]


def log_tail(trial: TrialResult) -> str:
    """Return the last lines of the log of a trial's last attempt, or nothing if the log is gone.

    A program's error that quotes them is enough. A trial that was given a secret shows none:
    the folder does not hold its value, so it could not be found in the log.
    """
    has_secrets = trial.origin.has_secrets or REDACTED in repr(redact_values(trial.params))
    if has_secrets or OUTPUT_FOLLOWS in (trial.error or ""):
        return ""
    text = tail(trial.log, _TAIL_BYTES) if trial.log else ""
    text = redact_text(_ATTEMPT.split("\n".join(as_shown(text)))[-1])
    lines = _DUMPED_STACK.sub(r"\1  ...\n", text).splitlines()[-_TAIL_LINES:]
    return "\n".join(shorten(line, _WIDEST_LINE) for line in lines)
