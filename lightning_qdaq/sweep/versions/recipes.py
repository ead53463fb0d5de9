"""Store what ``qdaq reproduce`` needs to run a call's trials again."""

from __future__ import annotations

import inspect
from pathlib import Path
from types import FunctionType
from typing import Any

from lightning_qdaq.code import functions
from lightning_qdaq.command.command import Command
from lightning_qdaq.redaction import redact_arguments, redact_values
from lightning_qdaq.store.events import Runnable
from lightning_qdaq.sweep.plan import Plan


def store_runnable(plan: Plan, out: Path, import_path: list[str]) -> Runnable:
    function = plan.options.fn
    if isinstance(function, Command):
        return Runnable(command=_arguments_of(function), import_path=import_path)
    target = None
    if isinstance(function, FunctionType) and functions.is_importable(function):
        target = f"{function.__module__}:{function.__qualname__}"
    return Runnable(target=target, import_path=import_path)


def _arguments_of(command: Command) -> dict[str, Any]:
    arguments = {name: getattr(command, name) for name in inspect.signature(Command).parameters}
    return arguments | {
        "template": redact_arguments(command.template),
        "env": redact_values(command.env),
        "scrape": {name: pattern.pattern for name, pattern in command.scrape.items()} or None,
    }
