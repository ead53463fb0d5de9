"""A sweep file's keys, and their meaning."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from lightning_qdaq.cli.document import LineError, Node, parse, read_text
from lightning_qdaq.cli.search_section import read_search
from lightning_qdaq.cli.target import Target
from lightning_qdaq.command.command import Command
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options

_OPTIONS = [option.name for option in fields(Options) if option.name not in ("fn", "search")]
_PATHS = ("metrics_file", "last_checkpoint", "best_checkpoint", "cwd")
_OF_COMMAND = ("env", "scrape", *_PATHS, "labels", "per_rank")
_KEYS = ["target", "command", *_OF_COMMAND, "search", *_OPTIONS]
# What other tools call our keys, where the spelling would not lead there.
_SYNONYMS = {
    **dict.fromkeys(["fn", "function"], "target"),
    **dict.fromkeys(["cmd", "program", "script"], "command"),
    **dict.fromkeys(["params", "parameters", "space"], "grid"),
    **dict.fromkeys(["gpu", "gpus"], "devices"),
    **dict.fromkeys(["dir", "output", "output_dir"], "out"),
    "metric": "monitor",
    "direction": "mode",
}
_MAPPINGS = {
    "env": "values, as in `env: {WANDB_MODE: offline}`",
    "scrape": "patterns, as in `scrape: {acc: 'Accuracy: ([0-9.]+)'}`",
}
_BARE_LIST = re.compile(r"\(?([\w.+-]+(?: *, *[\w.+-]+)+),?\)?")
_NUMBER = r"[-+]?\.?[0-9][0-9.]*(?:[eE][-+]?[0-9]+)?"
_BARE_NUMBERS = re.compile(rf"{_NUMBER}(?:[ ;]+{_NUMBER})+")


@dataclass(frozen=True, slots=True)
class SweepFile:
    """What to run, and the keywords for ``run_sweep``, whose values are not yet checked."""

    work: Target | Command
    options: dict[str, Any]


def read_sweep_file(path: Path) -> SweepFile:
    try:
        return _interpret(parse(read_text(path)))
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


def _interpret(root: Node) -> SweepFile:
    if not isinstance(root.value, dict):
        raise ArgumentError("expected lines such as `target: train.py:train`. See qdaq run --help.")
    entries: dict[str, Node] = root.value
    if _is_for_wandb(entries):
        raise ArgumentError(
            "this is a sweep file of Weights & Biases (W&B), which has other keys. The section "
            "'Moving from W&B' in docs/other-tools.md shows how to translate it."
        )
    for key, node in entries.items():
        if key not in _KEYS:
            raise LineError(node.line, _unknown(str(key)))
    for key in ("grid", "configs", "baseline"):
        for node in _parameters(entries.get(key)):
            _refuse_bare_list(node)
    options = {key: node.plain() for key, node in entries.items() if key in _OPTIONS}
    if "out" in entries and entries["out"].value is not None:
        options["out"] = _text(entries["out"], "out")
    if "search" in entries and entries["search"].value is not None:
        options["search"] = read_search(entries["search"], _refuse_bare_list)
    return SweepFile(_work(entries), options)


def _is_for_wandb(entries: dict[str, Node]) -> bool:
    method = entries.get("method")
    has_method = method is not None and method.value in ("grid", "random", "bayes")
    return "parameters" in entries and (has_method or "program" in entries)


def _unknown(key: str) -> str:
    if key.lower() in _SYNONYMS:
        nearest = [_SYNONYMS[key.lower()]]
    else:
        nearest = difflib.get_close_matches(key.lower()[:100], _KEYS, n=1)
    if nearest:
        return f"unknown key {key!r}. Did you mean {nearest[0]!r}?"
    return f"unknown key {key!r}. Parameters go under `grid`. The keys are: {', '.join(_KEYS)}."


def _parameters(node: Node | None) -> Iterator[Node]:
    """The values of a grid, or of each in a list of grids or configurations."""
    if node is not None:
        for mapping in node.as_list():
            if isinstance(mapping.value, dict):
                yield from mapping.value.values()


def _refuse_bare_list(node: Node) -> None:
    """YAML reads ``lr: 0.1, 0.01`` as one string, which would silently make one trial."""
    if match := _BARE_LIST.fullmatch(node.bare or ""):
        problem = f'write [{match[1]}] for several values, or "{node.bare}" for one string.'
        raise LineError(node.line, problem)
    for item in node.as_list():
        if _BARE_NUMBERS.fullmatch(item.bare or ""):
            listed = re.sub("[ ;]+", ", ", item.value)
            problem = f'write [{listed}] for several values, or "{item.bare}" for one string.'
            raise LineError(item.line, problem)


def _work(entries: dict[str, Node]) -> Target | Command:
    target, command = entries.get("target"), entries.get("command")
    given = {key: node for key, node in entries.items() if key in _OF_COMMAND}
    if target is not None and command is not None:
        raise LineError(max(target.line, command.line), "give `target` or `command`, not both.")
    if target is not None:
        for key, node in given.items():
            why = " A target inherits qdaq's own." if key == "env" else ""
            raise LineError(node.line, f"`{key}` goes with `command`, not with `target`.{why}")
        return Target.parse(_text(target, "target"))
    if command is None:
        raise ArgumentError(
            "nothing to run. Add `target: train.py:train` or `command: python train.py {params}`."
        )
    keywords = {key: _keyword(key, node) for key, node in given.items()}
    if isinstance(command.value, list):
        return Command([_text(node, "an argument") for node in command.value], **keywords)
    return Command(_text(command, "command"), **keywords)


def _keyword(key: str, node: Node) -> Any:
    """The value of one of ``Command``'s keywords, which checks it further."""
    if key in _PATHS:
        return _text(node, key)
    if key not in _MAPPINGS:
        _refuse_bare_list(node)
        return node.plain()
    if not isinstance(node.value, dict):
        raise LineError(node.line, f"`{key}` maps names to {_MAPPINGS[key]}.")
    return {name: _text(item, f"{key}.{name}") for name, item in node.value.items()}


def _text(node: Node, what: str) -> str:
    """A scalar as it was typed: a program must get ``1e-3`` and ``true``, not their values."""
    if isinstance(node.value, list | dict):
        raise LineError(node.line, f"{what} must be text. Quote text that starts with {{ or [.")
    if node.bare == "":
        raise LineError(node.line, f"{what} has no value.")
    return str(node.value) if node.bare is None else node.bare
