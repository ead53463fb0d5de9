"""A run's folder and its elapsed time."""

from __future__ import annotations

import itertools
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterable
from datetime import datetime
from numbers import Real
from pathlib import Path, PurePath

from lightning_qdaq.errors import ArgumentError

_OWNER_FILE = ".qdaq-run"
_given_out: set[Path] = set()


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
    folder = os.path.dirname(path)
    if folder:
        os.makedirs(folder, exist_ok=True)


def generate_run_base_dir(
    result_dir: str | os.PathLike[str],
    timestamp: float | datetime | None = None,
    tag: object = None,
    sub_dirs: Iterable[object] | str | os.PathLike[str] | None = None,
) -> str:
    """Create ``result_dir/%y%m%d_%H%M_tag/sub/dirs/`` and return it, with the final slash.

    Each call gets a new folder: if that one exists, the name gets ``_2``, ``_3`` and so on. The
    ranks of one run get the same folder.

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
    nested = _nested_names(sub_dirs)
    numbered = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    paths = (os.path.join(result_dir, each, *nested, "") for each in numbered)
    return next(path for path in paths if _claim(Path(path).absolute()))


def _claim(folder: Path) -> bool:
    """Create ``folder`` for this run. Return whether that worked, or another rank has done it."""
    if folder in _given_out and folder.exists():
        return False
    run = _run_id()
    if not os.path.lexists(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The folder appears in one step with its owner's id, and renaming fails if it has one.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            (draft / _OWNER_FILE).write_text(run)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    try:
        is_ours = (folder / _OWNER_FILE).read_text() == run
    except OSError:
        return False
    if is_ours:
        _given_out.add(folder)
    return is_ours


def _run_id() -> str:
    """Return a text that the ranks of this run have in common, and no other run has."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:  # The ranks are children of one launcher.
        group = f"{variables['TORCHELASTIC_RUN_ID']} {variables.get('MASTER_PORT')}"
        return f"{socket.gethostname()} {os.getppid()} {group}"
    if int(variables.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return f"job {variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
    # Lightning's first rank starts the others by running its script again.
    leader = os.getpid() if variables.get("LOCAL_RANK", "0") == "0" else os.getppid()
    return f"{socket.gethostname()} {leader}"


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
