"""Store what ``qdaq reproduce`` needs to run a call's trials again, and read it back."""

from __future__ import annotations

import inspect
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

from lightning_qdaq.code import frozen, functions, modules, overlay, variables
from lightning_qdaq.code.fingerprint import Code
from lightning_qdaq.command.command import Command
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.redaction import (
    REDACTED,
    find_secrets,
    redact_arguments,
    redact_text,
    redact_values,
)
from lightning_qdaq.snapshot.task import Snapshot, Task
from lightning_qdaq.store.events import Runnable
from lightning_qdaq.sweep.planning.plan import Plan

MAX_SNAPSHOT_BYTES = 16 * 2**20
_LEAST_MASKED = 6  # A shorter value would be found in a snapshot by chance.
_SCALARS = (type(None), bool, int, float, str)

Ask = Callable[[str], str]  # Gets a masked value from the user, given what it is for.


@dataclass(frozen=True)
class StoredFunction:
    """A function as a fresh interpreter needs it.

    Attributes:
        params: By the id of the configuration, those that the journal cannot give back exactly.
    """

    function: Callable[..., object]
    params: dict[str, dict[str, Any]]


def store_runnable(plan: Plan, code: Code, out: Path, import_path: list[str]) -> Runnable:
    """Return how to run the plan's trials again. A function's snapshot is stored in ``out``."""
    function = plan.options.fn
    if isinstance(function, Command):
        # A variable may hold a secret that neither its name nor its shape gives away.
        env = json.dumps(redact_values(function.env)).encode()
        name = frozen.store_private(out, env, ".json") if function.env else None
        return Runnable(command=_arguments_of(function), snapshot=name, import_path=import_path)
    target = _target_of(function, code)
    exact = {
        trial.config_id: trial.params
        for trial in plan.trials
        if not all(type(value) in _SCALARS for value in trial.params.values())
    }
    try:
        snapshot = pickle.dumps(Task(function, [exact]).snapshot(limit=MAX_SNAPSHOT_BYTES))
    except Exception as error:  # Pickling runs the user's code. The sweep itself can do without.
        return Runnable(target=target, problem=redact_text(str(error)), import_path=import_path)
    masked = _without_variables(snapshot, _variables_in_use())
    name = frozen.store_private(out, pickle.dumps(masked), ".pickle")
    return Runnable(target=target, snapshot=name, import_path=import_path)


def load_command(
    arguments: dict[str, Any], env_file: Path | None, move: Callable[[str], str], ask: Ask
) -> Command:
    """Return the stored command, with its secrets back and each path passed through ``move``."""
    template = list(arguments["template"])
    for index, word in enumerate(template):
        if REDACTED in word:
            shown = f"{template[index - 1]} {word}" if word == REDACTED else word
            word = word.replace(REDACTED, _as_literal(ask(shown)))
        option, equals, value = word.rpartition("=")
        template[index] = option + equals + move(value)
    if os.path.basename(template[0]).startswith("python") and os.sep in template[0]:
        # Through a link, a virtual environment would take itself for another.
        original = arguments["template"][0]
        template[0] = original if os.path.exists(original) else sys.executable
    env = dict(arguments["env"])
    if env_file and os.access(env_file, os.R_OK):  # Anyone but its owner is asked for all.
        env = json.loads(env_file.read_bytes())
    for name, value in env.items():
        if REDACTED in value:
            value = value.replace(REDACTED, _as_literal(os.environ.get(name) or ask(name)))
        env[name] = os.pathsep.join(map(move, value.split(os.pathsep)))
    restored: dict[str, Any] = {"template": template, "env": env}
    return Command(**arguments | restored)


def load_snapshot(path: Path, ask: Ask) -> StoredFunction:
    """Make this process the stored program's. This runs the project's imports."""
    data, places = pickle.loads(path.read_bytes())
    whole = bytearray(data)
    for name, (length, offsets) in places.items():
        value = os.fsencode(os.environ.get(name) or ask(name))
        if len(value) != length:
            raise ArgumentError(
                f"The function's variables hold the value that {name} had, which is not stored. "
                f"Set {name} as it was: its value had {length} bytes."
            )
        for offset in offsets:
            whole[offset : offset + length] = value
    snapshot: Snapshot = pickle.loads(whole)
    task = snapshot.load()
    return StoredFunction(task.function, task.values[0])


def _arguments_of(command: Command) -> dict[str, Any]:
    arguments = {name: getattr(command, name) for name in inspect.signature(Command).parameters}
    return arguments | {
        "template": redact_arguments(command.template),
        "env": dict.fromkeys(command.env, REDACTED),
        "scrape": {name: pattern.pattern for name, pattern in command.scrape.items()} or None,
    }


def _as_literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _target_of(function: object, code: Code) -> str | None:
    """Return ``module:name``, or ``script.py:name`` for a function at the top of a script."""
    if not isinstance(function, FunctionType):
        return None
    if functions.is_importable(function):
        return f"{function.__module__}:{function.__qualname__}"
    file = functions.file_of(function)
    name = function.__qualname__
    if file and function.__globals__.get(name) is function:
        return f"{overlay.file_name(file, code.root)}:{name}"
    return None


def _variables_in_use() -> set[str]:
    """Return the environment variables whose values the program may have taken in."""
    script = getattr(sys.modules["__main__"], "__file__", "")
    texts = [*modules.texts_as_imported().values(), overlay.read_small(script) or b""]
    names = {name for text in texts for name in variables.named_in_module(text)}
    secrets = set(find_secrets(variables=os.environ))
    counted = {name for name in names if not variables.is_incidental(name)}
    return counted | {name for name, value in os.environ.items() if value in secrets}


def _without_variables(
    data: bytes, names: Iterable[str]
) -> tuple[bytes, dict[str, tuple[int, list[int]]]]:
    """Blank the variables' values. Return the rest, and the length and the offsets of each."""
    values = {name: os.fsencode(os.environ.get(name, "")) for name in names}
    places = {}
    for name, value in sorted(values.items(), key=lambda item: (-len(item[1]), item[0])):
        if len(value) >= _LEAST_MASKED and value in data:
            offsets = [match.start() for match in re.finditer(re.escape(value), data)]
            places[name] = len(value), offsets
            data = data.replace(value, bytes(len(value)))
    return data, places
