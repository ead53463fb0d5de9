"""Split a ``Command``'s template into words, find the fields in them, and fill those in."""

from __future__ import annotations

import enum
import glob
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
_FLAG = r"[^{}\s][^{}]*"
_FIELD = re.compile(
    rf"\{{\{{(?P<literal>{_NAME})(?::(?P<literal_flag>{_FLAG}))?\}}\}}"
    rf"|(?<!\$)\{{(?P<name>{_NAME}?)(?:(?P<each>\.\.\.)|:(?P<flag>{_FLAG}))?\}}"
)
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_NUMBER_FORMAT = re.compile(r"[+0]?\d*(\.\d+)?[defg%]")
_WORDS_FOR_NO = ("false", "no", "off", "0")
# What a web page or a word processor leaves where a space was typed.
_ODD_SPACE = re.compile(r"[^\S \t\r\n]|[\u200b\u2060\ufeff]")
_OPERATORS = ("|", "&&", "||", ";", ">", ">>", "2>&1")


def split(template: object) -> list[str]:
    """Return the template's words, or raise ``ArgumentError``."""
    words: list[str] = []
    if isinstance(template, str):
        words = _split_text(template)
    elif isinstance(template, Sequence):
        words = [str(word) for word in template]
    if not words:
        raise ArgumentError(f"A command is a string or a list of arguments, not {template!r}.")
    options = [word.partition("=")[0] for word in words if word.startswith("--")]
    _refuse_odd_spaces([words[0], *options])
    return words


def fields(word: str, known: Collection[str] = ()) -> list[str]:
    """Return the names that ``word`` uses. ``known`` are those of the parameters."""
    return [match["name"] for match in _field_matches(word, known)]


def list_fields(word: str) -> list[str]:
    """Return the names that ``word`` uses as in ``{layers...}``."""
    return [match["name"] for match in _FIELD.finditer(word) if match["each"]]


def flag_fields(word: str, known: Collection[str]) -> list[str]:
    """Return the names that ``word`` uses as in ``{amp:--amp}``."""
    return [match["name"] for match in _field_matches(word, known) if match["flag"]]


def is_field(word: str) -> bool:
    return _FIELD.fullmatch(word) is not None


def fill(word: str, values: Mapping[str, object]) -> str | None:
    """Return the word filled in, or ``None`` if it holds a ``None`` or a flag that is off."""
    for match in _field_matches(word, values):
        value = values.get(match["name"])
        if value is None or (match["flag"] and not value):
            return None

    def filled(match: re.Match[str]) -> str:
        if _is_field(match, values):
            return match["flag"] or as_text(values[match["name"]])
        is_escaped = match["literal"] and _is_meant(match["literal"], match["literal_flag"], values)
        return match[0][1:-1] if is_escaped else match[0]

    return _FIELD.sub(filled, word)


def fill_arguments(word: str, values: Mapping[str, object]) -> list[str]:
    """Return the arguments that a word becomes: none, one, or one for each item of a list."""
    versions = [values]
    for name in list_fields(word)[:1]:
        items = values.get(name)
        if isinstance(items, list | tuple | range):
            versions = [{**values, name: item} for item in items]
    filled = (fill(word, version) for version in versions)
    return [argument for argument in filled if argument is not None]


def fill_pattern(path: str, values: Mapping[str, object]) -> str | None:
    """Return a pattern for ``glob`` in which only the template's own wildcards are special."""
    plain = {name: glob.escape(as_text(value)) for name, value in values.items()}
    flags = flag_fields(path, values)
    return fill(path, {n: v if v is None or n in flags else plain[n] for n, v in values.items()})


def as_text(value: object) -> str:
    """Return ``value`` as argparse, LightningCLI and Hydra read it."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, default=as_text, ensure_ascii=False)
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return str(value)


def check_flags(word: str, known: Collection[str], configs: Sequence[Mapping[str, object]]) -> None:
    """Refuse a flag that would not do what its writer has meant."""
    cut = re.fullmatch(rf"\{{({_NAME}):-[^{{}}]*", word)
    if cut and cut[1] in known:
        raise ArgumentError(
            f"{word} is cut off by a space, and a flag is one argument. Join its value with =, "
            f"as in {word}=VALUE}}."
        )
    for match in _field_matches(word, known):
        name, flag = match["name"], match["flag"]
        if not flag:
            continue
        if _NUMBER_FORMAT.fullmatch(flag):
            raise ArgumentError(
                f"{match[0]} is no format: it becomes {flag!r} if {name} is true. "
                f"Write {{{name}}}, and give the values as the program should get them."
            )
        for config in configs:
            value = config.get(name)
            if isinstance(value, str) and value.lower() in _WORDS_FOR_NO:
                raise ArgumentError(
                    f"{name} is the text {value!r}, which would switch {match[0]} on. "
                    "Use the Boolean false."
                )


def separate_values(words: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each option whose value is the next word, with that word and each name in it."""
    for option, word in pairwise(words):
        is_value = not _OPTION.match(word) and not re.match(r"[^{]+=", word)
        if not (_OPTION.fullmatch(option) and is_value):
            continue
        for match in _FIELD.finditer(word):
            if match["name"] and not match["flag"]:
                yield option, word, match["name"]


def _split_text(template: str) -> list[str]:
    text = template.replace("\\\n", " ")
    try:
        words = shlex.split(text)
        with_plain_spaces = shlex.split(_ODD_SPACE.sub(" ", text))
    except ValueError as error:
        raise ArgumentError(f"Cannot split the command {template!r}: {error}.") from None
    _refuse_odd_spaces([w for w in words if _ODD_SPACE.sub(" ", w) not in with_plain_spaces])
    for word in words:
        if word in _OPERATORS:
            raise ArgumentError(
                f"The command holds {word!r}, but runs with no shell. Put it in a script, "
                "or give a list if that is meant as an argument."
            )
    return words


def _refuse_odd_spaces(words: Sequence[str]) -> None:
    for word in words:
        odd = _ODD_SPACE.search(word)
        if odd and not os.path.exists(word):
            name = unicodedata.name(odd[0], "control character").lower()
            raise ArgumentError(
                f"The command holds a {name} (U+{ord(odd[0]):04X}) in {word[:80]!r}, which does "
                "not separate arguments. Type an ordinary space in its place."
            )


def _field_matches(word: str, known: Collection[str]) -> list[re.Match[str]]:
    return [match for match in _FIELD.finditer(word) if _is_field(match, known)]


def _is_field(match: re.Match[str], known: Collection[str]) -> bool:
    return match["name"] is not None and _is_meant(match["name"], match["flag"], known)


def _is_meant(name: str, flag: str | None, known: Collection[str]) -> bool:
    """Return whether braces are ours. ``{a:1}`` may be a dict of Hydra's or Python's."""
    is_parameter = name in known and name not in BUILT_IN
    return flag is None or is_parameter or _OPTION.match(flag) is not None
