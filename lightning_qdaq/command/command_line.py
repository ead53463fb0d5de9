"""A ``Command``'s template: split it, check it against the parameters, and fill it in."""

from __future__ import annotations

import enum
import json
import os
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from lightning_qdaq.errors import ArgumentError

BUILT_IN = ("seed", "id", "dir", "attempt", "checkpoint")
# Braces around anything but a name, as in JSON or a shell's ${HOME}, stay as they are.
_NAME = r"[\w.+/-]+"
_FIELD = re.compile(
    rf"\{{\{{(?P<literal>{_NAME})(?::(?P<literal_flag>[^{{}}\s][^{{}}]*))?\}}\}}"
    rf"|(?<!\$)\{{(?P<name>{_NAME})(?::(?P<flag>[^{{}}\s][^{{}}]*))?\}}"
)
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_NUMBER_FORMAT = re.compile(r"[+0]?\d*(\.\d+)?[defg%]")
_NO_WORDS = ("false", "no", "off", "0")
# What a web page or a word processor leaves where a space was typed.
_ODD_SPACE = re.compile(r"[^\S \t\r\n]|[\u200b\u2060\ufeff]")
_OPERATORS = ("|", "&&", "||", ";", ">", ">>", "2>&1")


def split(template: object) -> list[str]:
    words: list[str] = []
    if isinstance(template, str):
        text = template.replace("\\\n", " ")
        try:
            words, if_spaces = shlex.split(text), shlex.split(_ODD_SPACE.sub(" ", text))
        except ValueError as error:
            raise ArgumentError(f"Cannot split the command {template!r}: {error}.") from None
        _refuse_odd_spaces([word for word in words if _ODD_SPACE.sub(" ", word) not in if_spaces])
        if operators := [word for word in words if word in _OPERATORS]:
            raise ArgumentError(
                f"The command holds {operators[0]!r}, but runs with no shell. Put it in a script, "
                "or give a list if that is meant as an argument."
            )
    elif isinstance(template, Sequence):
        words = [str(word) for word in template]
    if not words:
        raise ArgumentError(f"A command is a string or a list of arguments, not {template!r}.")
    _refuse_odd_spaces([words[0], *(w.partition("=")[0] for w in words if w.startswith("--"))])
    return words


def _refuse_odd_spaces(words: Sequence[str]) -> None:
    for word in words:
        if (odd := _ODD_SPACE.search(word)) and not os.path.exists(word):
            name = unicodedata.name(odd[0], "control character").lower()
            raise ArgumentError(
                f"The command holds a {name} (U+{ord(odd[0]):04X}) in {word[:80]!r}, which does "
                "not separate arguments. Type an ordinary space in its place."
            )


def fields(word: str, known: Collection[str] = ()) -> list[str]:
    """The names that ``word`` uses. ``known`` are those of the parameters."""
    return [match["name"] for match in _FIELD.finditer(word) if _is_field(match, known)]


def is_field(word: str) -> bool:
    return _FIELD.fullmatch(word) is not None


def fill(word: str, values: Mapping[str, object]) -> str | None:
    """Nothing if the word holds a ``None``, a missing value or a flag that is off."""
    used = [match for match in _FIELD.finditer(word) if _is_field(match, values)]
    if any(not values.get(m["name"]) if m["flag"] else values.get(m["name"]) is None for m in used):
        return None

    def filled(match: re.Match[str]) -> str:
        if _is_field(match, values):
            return match["flag"] or as_text(values[match["name"]])
        is_escaped = match["literal"] and _is_meant(match["literal"], match["literal_flag"], values)
        return match[0][1:-1] if is_escaped else match[0]

    return _FIELD.sub(filled, word)


def as_text(value: object) -> str:
    """As argparse, LightningCLI and Hydra read it."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, default=as_text, ensure_ascii=False)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return str(value)


def check_flags(word: str, known: Collection[str], configs: Sequence[Mapping[str, object]]) -> None:
    if (cut := re.fullmatch(rf"\{{({_NAME}):-[^{{}}]*", word)) and cut[1] in known:
        raise ArgumentError(
            f"{word} is cut off by a space, and a flag is one argument. Join its value with =, "
            f"as in {word}=VALUE}}."
        )
    for match in (m for m in _FIELD.finditer(word) if m["flag"] and _is_field(m, known)):
        name = match["name"]
        if _NUMBER_FORMAT.fullmatch(match["flag"]):
            raise ArgumentError(
                f"{match[0]} is no format: it becomes {match['flag']!r} if {name} is true. "
                f"Write {{{name}}}, and give the values as the program should get them."
            )
        for value in (config.get(name) for config in configs):
            if isinstance(value, str) and value.lower() in _NO_WORDS:
                raise ArgumentError(
                    f"{name} is the text {value!r}, which would switch {match[0]} on. "
                    "Use the Boolean false."
                )


def separate_values(words: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Each option whose value is the next word, with that word and each name in it."""
    for option, word in pairwise(words):
        if _OPTION.fullmatch(option) and not _OPTION.match(word) and not re.match(r"[^{]+=", word):
            names = (m["name"] for m in _FIELD.finditer(word) if m["name"] and not m["flag"])
            yield from ((option, word, name) for name in names)


def _is_field(match: re.Match[str], known: Collection[str]) -> bool:
    return match["name"] is not None and _is_meant(match["name"], match["flag"], known)


def _is_meant(name: str, flag: str | None, known: Collection[str]) -> bool:
    """``{a:1}`` may be a dict of Hydra's or Python's, so a flag needs a parameter or an option."""
    is_parameter = name in known and name not in BUILT_IN
    return flag is None or is_parameter or _OPTION.match(flag) is not None
