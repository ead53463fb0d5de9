"""A run's folder and its elapsed time."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from datetime import datetime
from numbers import Real
from pathlib import PurePath

from lightning_qdaq.errors import ArgumentError


def time_delta_now(t_start: float) -> str:
    """Return the time since ``t_start``, a value of ``time.time()``, in words.

    Example:
        >>> time_delta_now(time.time() - 3723.25)[:37]
        '0 days, 1 hours, 2 minutes, 3 seconds'
    """
    # The wall clock can be set back.
    seconds, milliseconds = divmod(max(0, round((time.time() - t_start) * 1000)), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (
        f"{days} days, {hours} hours, {minutes} minutes, {seconds} seconds, "
        f"{milliseconds} milliseconds"
    )


def ensure_dir(path: str | os.PathLike[str]) -> None:
    """Create the parent of a file's path, or the folder itself if the path ends in a slash.

    A ``Path`` drops a final slash, so it always counts as a file.

    Example:
        >>> ensure_dir("results/today/table.csv")
        >>> os.path.isdir("results/today")
        True
    """
    if folder := os.path.dirname(path):
        os.makedirs(folder, exist_ok=True)


def generate_run_base_dir(
    result_dir: str | os.PathLike[str],
    timestamp: float | datetime | None = None,
    tag: object = None,
    sub_dirs: Iterable[object] | str | os.PathLike[str] | None = None,
) -> str:
    """Create ``result_dir/%y%m%d_%H%M_tag/sub/dirs/`` and return it, with the final slash.

    Args:
        result_dir: The folder of all runs.
        timestamp: A ``time.time()`` or a ``datetime``; now by default.
        tag: Added to the name. What a file name cannot hold, such as a slash, becomes ``-``.
        sub_dirs: One name or several, nested in that order.

    Example:
        >>> generate_run_base_dir("runs", datetime(2025, 3, 1, 9, 30), "baseline", ["fold", 2])
        'runs/250301_0930_baseline/fold/2/'
    """
    name = _as_datetime(timestamp).strftime("%y%m%d_%H%M")
    if tag is not None and str(tag):
        name += "_" + re.sub(r'[\x00-\x1f/\\:*?"<>|]', "-", str(tag))
    path = os.path.join(result_dir, name, *_nested_names(sub_dirs), "")
    ensure_dir(path)
    return path


def _as_datetime(timestamp: object) -> datetime:
    if timestamp is None:
        return datetime.now()
    if isinstance(timestamp, datetime):
        return timestamp
    if isinstance(timestamp, Real):
        return datetime.fromtimestamp(float(timestamp))
    raise ArgumentError(f"timestamp must be a time.time() or a datetime, not {timestamp!r}.")


def _nested_names(sub_dirs: object) -> list[str]:
    if sub_dirs is None:
        return []
    if isinstance(sub_dirs, str) or not isinstance(sub_dirs, Iterable):
        sub_dirs = [sub_dirs]
    path = PurePath(*map(str, sub_dirs))
    if path.anchor or ".." in path.parts:
        raise ArgumentError(
            f"sub_dirs {str(path)!r} leads out of the run's folder. Pass relative names, no '..'."
        )
    return list(path.parts)
