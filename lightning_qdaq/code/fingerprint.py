"""Fingerprint the code that can be known before a trial runs."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_qdaq.code import commands, digests, grids, modules, overlay, units, variables
from lightning_qdaq.code.commands import Program
from lightning_qdaq.code.definitions import Walk
from lightning_qdaq.code.digests import digest
from lightning_qdaq.code.modules import Module, Reader
from lightning_qdaq.code.script_settings import set_by_script
from lightning_qdaq.code.units import Fingerprint, Unit
from lightning_qdaq.redaction import redact_arguments, redact_values

_LOADING_CALLS = ("open", "read", "load")  # How the names of functions that read a file begin.


@dataclass
class Code:
    """The code that holds for all trials of a call.

    Attributes:
        root: The project's folder, from which its files are named.
        texts: The files behind the units, by name, as they were digested.
        modules: The project's modules among them.
        definitions: The script's functions and classes, by the keys of their units.
        shell: What a shell may run of a ``Command``; nothing if it starts Python directly.
    """

    root: str
    units: Fingerprint = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    modules: dict[str, Module] = field(default_factory=dict)
    definitions: Mapping[str, list[Any]] = field(default_factory=dict)
    shell: str = ""


def examine(
    function: object,
    *,
    parameters: Collection[object] = (),
    out: str | None = None,
    read: Reader = overlay.read_small,
) -> Code:
    """Find and digest the code of a function or a ``Command``.

    Args:
        parameters: The values of the call's parameters, its seeds, and the functions of trials
            that have their own.
        out: The sweep's folder. A path that leads into it is no other data when it moves.
        read: Gives the files, apart from modules that a function's trials inherit.
    """
    code = Code(os.getcwd())
    if isinstance(function, Program):
        _add_command(code, function, parameters, read)
    else:
        _add_function(code, function, parameters, out, read)
    digests.parse.cache_clear()  # Every trial would inherit the trees, which are large.
    return code


def _add_function(
    code: Code, function: object, parameters: Collection[object], out: str | None, read: Reader
) -> None:
    walk = Walk(code.root, out)
    walk.add_parameters(parameters)
    walk.add_function(function)
    walk.finish()
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script and modules.is_project_file(script):
        statements = _statements(read(os.path.abspath(script)) or b"")
        in_trials = {key.partition(":")[2] for key in walk.definitions}
        for name, value in set_by_script(statements, in_trials).items():
            walk.add_setting(name, script, value)
    code.units, code.definitions = walk.units(), walk.definitions
    code.units |= variables.units_of(walk.environment, units.VARIABLE, code.root, os.environ)
    code.modules = modules.reachable(walk.modules, inherited_or(read))
    _add_modules(code, parameters, walk.names, read, run_as_scripts=False)


def inherited_or(read: Reader) -> Reader:
    """Return a reader that gives loaded modules as they were imported."""
    inherited = modules.texts_as_imported()
    return lambda path: inherited[path] if path in inherited else read(path)


def _add_command(
    code: Code, command: Program, parameters: Collection[object], read: Reader
) -> None:
    """Add the template, the scripts and settings files that it names, and what those import."""
    template = [variables.portable(word, code.root) for word in redact_arguments(command.template)]
    env = [(k, variables.portable(v, code.root)) for k, v in redact_values(command.env).items()]
    cwd = getattr(command, "cwd", None)
    content = [template, sorted(env), *([variables.portable(str(cwd), code.root)] if cwd else [])]
    code.units[units.FUNCTION] = Unit("the command", digest(content))
    for name, pattern in command.scrape.items():
        code.units[units.SCRAPED + name] = Unit(f"the pattern for {name}", digest(pattern.pattern))
    if command.metrics_file:
        path = variables.portable(command.metrics_file, code.root)
        code.units["metrics_file:"] = Unit("metrics_file", digest(path))

    named = commands.named_files(command.template, read)
    code.shell = named.shell
    environment = variables.named_in_shell_script(named.shell)
    imported, folders, mentioned = commands.run_modules(command.template), [], set[str]()
    for word, text in named.texts.items():
        _add_file(code, word, text)
        if word.endswith(".py"):
            imported += modules.imports(text, "")
            folders.append(os.path.dirname(os.path.abspath(word)))
            mentioned.update(name for s in _statements(text) for name in grids.mentions(s))
            environment |= variables.named_in_source(_statements(text))
    code.units |= variables.units_of(environment, units.VARIABLE, code.root, os.environ)
    code.modules = modules.reachable(
        imported, read, [*folders, code.root, *python_path(command.env)]
    )
    _add_modules(code, parameters, mentioned, read, run_as_scripts=True)
    for name in command.env:  # The command's own value hides this process's.
        code.units.pop(units.VARIABLE + name, None)


def python_path(env: Mapping[str, str]) -> list[str]:
    """Return the folders on the ``PYTHONPATH`` of a program that is given ``env``."""
    listed = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return [os.path.abspath(folder) for folder in listed.split(os.pathsep) if folder]


def _add_file(code: Code, word: str, text: bytes) -> None:
    name = overlay.file_name(word, code.root)
    code.texts[name] = text
    code.units[units.NAMED + word] = Unit(name, digests.of_file(name, text))
    environment = variables.named_in_settings(text)
    code.units |= variables.units_of(environment, units.VARIABLE, code.root, os.environ)


def _add_modules(
    code: Code,
    parameters: Iterable[object],
    mentioned: Collection[str],
    read: Reader,
    *,
    run_as_scripts: bool,
) -> None:
    bodies = {
        name: [s for s in _statements(m.text) if run_as_scripts or not digests.is_main_guard(s)]
        for name, m in code.modules.items()
    }
    sweeping = {name for name, module in code.modules.items() if b"run_sweep" in module.text}
    for key, body in grids.without_sweep_setup(bodies, parameters, mentioned, sweeping).items():
        module = code.modules[key]
        if module.path is None:
            continue
        name = overlay.file_name(module.path, code.root)
        code.texts[name] = module.text
        is_parsed = bool(_statements(module.text))
        meaning = digests.of_source(body, module.text) if is_parsed else None
        code.units[key] = Unit(name, meaning or digests.of_file(name, module.text))
        if b"environ" in module.text or b"getenv" in module.text:
            environment = variables.named_in_source(body)
            code.units |= variables.units_of(environment, units.VARIABLE, code.root, os.environ)
        if key in sys.modules and not run_as_scripts:
            _add_settings_read_on_import(code, body, os.path.dirname(module.path), read)


def _add_settings_read_on_import(
    code: Code, body: list[ast.stmt], folder: str, read: Reader
) -> None:
    """A trial inherits what a module has read as it was imported, and is not seen to read it."""
    for word in _files_loaded_by(body):
        for path in (os.path.join(code.root, word), os.path.join(folder, word)):
            text = read(os.path.normpath(path))
            if text is not None:
                _add_file(code, overlay.file_name(path, code.root), text)


def _files_loaded_by(body: list[ast.stmt]) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.With | ast.Expr):
            words = list(grids.mentions(statement))
            if any(word.removeprefix("safe_").startswith(_LOADING_CALLS) for word in words):
                yield from (word for word in words if word.endswith(overlay.SETTINGS))


def _statements(text: bytes) -> list[ast.stmt]:
    try:
        return digests.parse(text).body
    except (SyntaxError, ValueError, RecursionError):
        return []
