"""Questions about a trial's history: the list of its reports."""

from __future__ import annotations

import difflib
import math
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

History = list[dict[str, Any]]

# The words in the names of metrics that differ between two runs even if they compute the same.
_INCIDENTAL = re.compile(
    r"epoch|step|seed|pid|(run|wall|cpu|gpu|date)?times?(stamp)?|timer|timing|m?s|(milli)?secs?"
    r"|(milli)?seconds?|minutes|hours|elapsed|duration|eta|latency|speed|throughput|fps|sps|memory"
    r"|mem"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def monitored(history: History, monitor: str | None) -> History:
    """Return the entries that have a number for ``monitor``."""
    return [entry for entry in history if isinstance(entry.get(monitor or ""), int | float)]


@lru_cache(maxsize=1024)
def is_incidental(metric: str) -> bool:
    """Return whether the metric is a clock, a timing or the like, and so no result."""
    words = [word.lower() for word in _WORD.findall(metric)]
    if len(words) > 1:  # Lightning names a loss "loss_epoch" or "loss_step".
        words = [word for word in words if word not in ("epoch", "step")]
    return any(_INCIDENTAL.fullmatch(word) for word in words)


def within_floats(value: Any) -> Any:
    """Return ``value``, but infinity for an integer that no float can hold."""
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return value


def near_miss(monitor: str, names: Iterable[str]) -> str | None:
    """Return the name that ``monitor`` seems to misspell, or that Lightning has made of it."""

    def letters(name: str) -> str:
        return re.sub(r"[\W_]|dataloader_idx_\d+|_epoch$", "", name.lower())

    wanted = letters(monitor)
    spelled = {letters(name): name for name in reversed(list(names))}
    close = difflib.get_close_matches(wanted, spelled, n=1, cutoff=0.8)
    close += [name for name in spelled if name.startswith(wanted)]  # As val_accuracy for val_acc.
    return spelled[close[0]] if close else None
