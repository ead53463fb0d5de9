"""YAML and JSON as plain data that knows its lines: ruamel.yaml, with our limits and refusals."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import Reader, ReaderError
from ruamel.yaml.resolver import VersionedResolver

from lightning_qdaq.errors import ArgumentError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
# YAML 1.2's core schema, and thousands separated as in Python. The library's own patterns would
# also take 2024-01-31 for a date and 2024_01_31 for a number.
_DIGITS = r"(?:[0-9]{1,3}(?:_[0-9]{3})+|[0-9]+)"
_SCALARS = {
    "null": r"|~|null|Null|NULL",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+",
    "float": rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
}
_PATTERNS = [(_TAG + name, re.compile(f"(?:{text})$")) for name, text in _SCALARS.items()]
# What text pasted from a web page or a paper brings along, and YAML takes for part of a string:
# spaces other than ASCII's, opening curly quotes, and a minus or a dash as a number's sign.
_PASTED = re.compile(
    r"[^\S \t\n]|[\u200b\u2060\ufeff]|^[\u2018\u201c\u201e]"
    r"|(?:^|(?<=[0-9.][eE]))[\u2013\u2212](?=[0-9.])"
)
_LONGEST_NUMBER = 1000


class LineError(ArgumentError):
    """Something is wrong on one line of a document."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, or a list or dict of nodes."""

    value: Any
    line: int  # From 1. In a dict, that of its key.
    bare: str | None = None  # A scalar as it was written, unless it was quoted.

    def as_list(self) -> list[Node]:
        """Return the items of a list, or else this node alone."""
        return self.value if isinstance(self.value, list) else [self]

    def plain(self) -> Any:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"larger than the {MAX_BYTES:,} bytes that a sweep file may have.")
    try:
        text = _Decoder(data).buffer.removesuffix("\0")
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise LineError(line, "this is not UTF-8 text. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def parse(text: str) -> Node:
    """Return the one document in ``text``; an empty one has the value ``None``."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Resolver, yaml.Constructor = _Composer, _Resolver, _Constructor
    yaml.composer.size = len(text.encode(errors="replace"))
    try:
        documents = (node for node in yaml.load_all(text) if node.value is not None)
        root, second = next(documents, Node(None, 1)), next(documents, None)
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"{text[error.position]!r} is not allowed. Save the file as UTF-8 text."
        raise LineError(line, problem) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (AssertionError, OverflowError, ValueError) as error:
        if isinstance(error, LineError):
            raise
        # The parser lets these through for an unknown %YAML version and for escapes past Unicode.
        raise ArgumentError(f"this is not YAML 1.2: {error}.") from None
    if second is not None:
        raise LineError(second.line, "a second document starts. Keep one sweep a file.")
    return root


def _syntax_error(error: Any, text: str) -> LineError:
    mark = error.problem_mark or error.context_mark
    problem = str(error.problem)
    if error.context_mark and error.context_mark.line != mark.line:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    source = text.split("\n")[mark.line : mark.line + 1] or [""]
    if "\t" in source[0]:
        problem += ". Use spaces, not tabs"
    elif source[0].startswith("```"):
        problem += ". Take out Markdown's ``` lines"
    elif "expected ':'" in problem and ":\xa0" in text[error.context_mark.index : mark.index]:
        problem += ". A no-break space (U+00A0) follows its colon. Type it again in ASCII"
    elif "unknown escape" in problem:
        problem += ". Put text that holds a backslash in single quotes"
    elif re.search(r"[:-] +\{\w+\}\S|[:-] +\{\w+\} +[^\s#]", source[0]):
        problem += ". Quote text that starts with {"
    elif "mapping values" in problem:
        problem += ". Check the indentation, and quote text that holds ': '"
    return LineError(mark.line + 1, f"{problem}.\n  {source[0].strip()[:100]}".rstrip())


class _Decoder(Reader):
    def check_printable(self, data: Any) -> None:
        """Left to ``parse``, which has the text and so can name the line."""


class _Resolver(VersionedResolver):
    versioned_resolver: Any = property(lambda self: {None: _PATTERNS})


class _Composer(Composer):
    size = _values = _level = 0  # The size is the text's in UTF-8, plus what aliases have added.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        line, anchor = event.start_mark.line + 1, event.anchor
        if isinstance(event, events.AliasEvent):
            if anchor not in self.anchors:
                problem = f"*{anchor} names no anchor that ends above it. Quote it if text."
                raise LineError(line, problem)
            self._count(line, self._level, self.anchors[anchor])
            return super().compose_node(parent, index)
        self._count(line, self._level)
        if isinstance(event, events.ScalarEvent) and event.tag == f"{_TAG}str":
            event.style = '"'
        elif event.tag is not None:
            tag = event.tag.replace(_TAG, "!!")
            raise LineError(line, f"the tag {tag} is not allowed: a sweep file holds plain data.")
        event.anchor = None  # It is set once its value has ended, so that no value holds itself.
        self._level += 1
        node = self.anchors[anchor] = super().compose_node(parent, index)
        self._level -= 1
        # At once: a // comment, say, is named before the syntax error that follows.
        self.loader.constructor.construct_object(node, deep=True)
        return node

    def _count(self, line: int, level: int, aliased: Any = None) -> None:
        self._values += 1
        if level > MAX_DEPTH:
            raise LineError(line, f"values are nested more than {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES:
            raise LineError(line, f"the file holds more than {MAX_VALUES:,} values.")
        if isinstance(aliased, nodes.ScalarNode):
            self.size += len(aliased.value.encode(errors="replace"))
            if self.size > MAX_BYTES:
                raise LineError(line, f"aliases expand the file to more than {MAX_BYTES:,} bytes.")
        elif aliased is not None:
            items = chain(*aliased.value) if aliased.id == "mapping" else aliased.value
            for item in items:
                self._count(line, level + 1, item)


class _Constructor(SafeConstructor):
    resolver = VersionedResolver((1, 2))  # 010 is ten, also below a line of %YAML 1.1.

    def construct_non_recursive_object(self, node: Any, tag: str | None = None) -> Node:
        line, bare = node.start_mark.line + 1, None
        if isinstance(node, nodes.ScalarNode) and node.style:
            # JSON writes a character past U+FFFF as two escapes.
            halves = node.value.encode("utf-16", "surrogatepass")
            node.value = halves.decode("utf-16", "surrogatepass")
        elif isinstance(node, nodes.ScalarNode):
            bare = node.value
            pasted = _PASTED.search(bare)
            if pasted:
                name = unicodedata.name(pasted[0], "character").lower()
                problem = f"{bare[:40]!r} holds a {name} (U+{ord(pasted[0]):04X}). Type it again"
                raise LineError(line, f"{problem} in ASCII, or quote the text to keep it.")
            if re.match(r"//(\s|$)|/\*\s", bare):
                problem = f"a comment starts with #, in JSON too, and not with {bare[:2]}."
                raise LineError(line, problem)
            if len(bare) > _LONGEST_NUMBER and node.tag != f"{_TAG}str":
                raise LineError(line, "this number is too long. Quote it if it is text.")
        return Node(super().construct_non_recursive_object(node, tag), line, bare)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[object, Node]:
        """The library's own refuses a second ``<<``, and beside one it lets duplicate keys pass."""
        own: dict[object, Node] = {}
        merged: dict[object, Node] = {}
        for key, item in self.construct_pairs(node):
            if isinstance(key.value, list | dict):
                raise LineError(key.line, "a key must be a name. Quote text that holds {} or [].")
            if item.bare == "" and ":" in (key.bare or ""):  # {lr:0.1} is one key with no value.
                raise LineError(key.line, f"put a space after the colon in {key.bare}.")
            if key.bare == "<<":
                for source in item.as_list():
                    if not isinstance(source.value, dict):
                        raise LineError(key.line, "<< takes a mapping, or a list of mappings.")
                    merged = source.value | merged
            elif key.value in own:
                problem = f"duplicate key {key.value!r}, first given on line {own[key.value].line}."
                raise LineError(key.line, problem)
            else:
                own[key.value] = replace(item, line=key.line)
        return merged | own
