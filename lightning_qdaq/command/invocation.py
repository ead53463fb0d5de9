"""A ``Command`` that is filled in for one attempt."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_qdaq.store.program_files import ProgramFiles

_SCRIPTS_AND_SETTINGS = (
    *(".py", ".sh", ".R", ".jl", ".lua"),
    *(".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin"),
)
_OPTION_WITH_VALUE = re.compile(r"--[\w.-]+=")


class Resuming(enum.Enum):
    """Whether the program goes on from an earlier attempt, as far as its command line tells."""

    FROM_CHECKPOINT = "from checkpoint"  # It is given one.
    PERHAPS = "perhaps"  # It knows its folder, and may look there.
    NO = "no"


@dataclass(frozen=True)
class Invocation:
    """How to run the program, and where to look for its results.

    Attributes:
        cwd: Its working folder, or ``None`` for the sweep's own.
        metrics_file: An absolute pattern for ``glob``.
        owns_metrics_file: Whether no other trial has the same.
        takes_checkpoint: Whether its template has a place for one.
        starts_ranks: Whether it is not told a rank, so that any ranks are its own doing.
    """

    arguments: list[str]
    env: dict[str, str]
    cwd: Path | None
    params: dict[str, Any]
    scrape: Mapping[str, re.Pattern[str]]
    metrics_file: str | None
    owns_metrics_file: bool
    checkpoints: ProgramFiles
    takes_checkpoint: bool
    resuming: Resuming
    starts_ranks: bool


def found_from(cwd: Path, arguments: list[str]) -> list[str]:
    """Return ``arguments`` with the scripts and settings files that ``cwd`` lacks made absolute."""
    result = []
    for index, word in enumerate(arguments):
        option = _OPTION_WITH_VALUE.match(word)
        prefix = option[0] if option else ""
        path = word.removeprefix(prefix)
        is_program = index == 0 and os.sep in path
        is_name_for_hydra = (prefix or arguments[index - 1]).startswith("--config-name")
        is_input = is_program or (path.endswith(_SCRIPTS_AND_SETTINGS) and not is_name_for_hydra)
        if is_input and os.path.isfile(path) and not os.path.exists(cwd / path):
            word = prefix + os.path.abspath(path)
        result.append(word)
    return result
