"""YAML and JSON as plain data that knows its lines.

ruamel.yaml parses, and the values are built here from its events. So no tag can construct an
object, and a file that is too deep or expands too far is refused while it is read.
"""

from __future__ import annotations

import codecs
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from lightning_qdaq.errors import ArgumentError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000

# YAML 1.2's core schema, and thousands separated as in Python.
_DIGITS = r"(?:[0-9]{1,3}(?:_[0-9]{3})+|[0-9]+)"
_SCALARS: list[tuple[str, Callable[[str], object]]] = [
    (r"|~|null|Null|NULL", lambda text: None),
    (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    (rf"[-+]?{_DIGITS}", int),
    (r"0x[0-9a-fA-F]+|0o[0-7]+", lambda text: int(text, 0)),
    (rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
]
# What text pasted from a web page or a paper brings along, and YAML takes for part of a string:
# spaces other than ASCII's, opening curly quotes, and a minus or a dash as a number's sign.
_PASTED = re.compile(
    r"[^\S \t\n]|[\u200b\u2060\ufeff]|^[\u2018\u201c\u201e]"
    r"|(?:^|(?<=[0-9.][eE]))[\u2013\u2212](?=[0-9.])"
)
_LONGEST_NUMBER = 1000
_TEXT_TAG = "tag:yaml.org,2002:str"


class LineError(ArgumentError):
    """Something is wrong on one line of a document."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, or a list or dict of nodes.

    Attributes:
        line: From 1. In a dict, that of its key.
        bare: A scalar as it was written, unless it was quoted.
        size: How many values it holds once aliases are expanded.
        depth: How many levels those take.
    """

    value: Any
    line: int
    bare: str | None = None
    size: int = 1
    depth: int = 0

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
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8").lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LineError(line, "this is not UTF-8 text. Save the file as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def parse(text: str) -> Node:
    """Return the one document in ``text``; an empty one has the value ``None``."""
    try:
        return _Builder(YAML(typ="safe", pure=True).parse(text)).document()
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
    elif "mapping values" in problem:
        problem += ". Check the indentation, and quote text that holds ': '"
    return LineError(mark.line + 1, f"{problem}.\n  {source[0].strip()[:100]}".rstrip())


class _Builder:
    def __init__(self, stream: Iterator[Any]) -> None:
        self._events = stream
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        root = Node(None, 1)
        for event in self._events:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, 0)
                if node.value is not None and root.value is not None:
                    raise LineError(node.line, "a second document starts. Keep one sweep a file.")
                root = root if node.value is None else node
        return root

    def _node(self, event: Any, level: int) -> Node:
        line, before = event.start_mark.line + 1, self._values
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"*{event.anchor} names no anchor that ends above it. Quote it if text."
                raise LineError(line, problem)
            node = self._anchors[event.anchor]
            self._count(line, node.size, level + node.depth)
            return node

        self._count(line, 1, level)
        scalar = isinstance(event, events.ScalarEvent)
        if event.tag is not None and not (scalar and event.tag == _TEXT_TAG):
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise LineError(line, f"the tag {tag} is not allowed: a sweep file holds plain data.")
        if scalar:
            node = _scalar(event, line)
        else:
            items = []
            while not isinstance(inner := next(self._events), events.CollectionEndEvent):
                items.append(self._node(inner, level + 1))
            value = _mapping(items) if isinstance(event, events.MappingStartEvent) else items
            depth = 1 + max((item.depth for item in items), default=0)
            node = Node(value, line, size=self._values - before, depth=depth)
        if event.anchor is not None:
            self._anchors[event.anchor] = node
        return node

    def _count(self, line: int, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise LineError(line, f"values are nested more than {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES:
            raise LineError(line, f"the file holds more than {MAX_VALUES:,} values.")


def _scalar(event: Any, line: int) -> Node:
    text: str = event.value
    if event.style or event.tag:
        # JSON writes a character past U+FFFF as two escapes.
        return Node(text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"), line)
    if pasted := _PASTED.search(text):
        name = unicodedata.name(pasted[0], "character").lower()
        problem = f"{text[:40]!r} holds a {name} (U+{ord(pasted[0]):04X})"
        raise LineError(line, f"{problem}. Type it again in ASCII, or quote the text to keep it.")
    if re.match(r"//(\s|$)|/\*\s", text):
        raise LineError(line, f"a comment starts with #, in JSON too, and not with {text[:2]}.")
    for pattern, convert in _SCALARS:
        if re.fullmatch(pattern, text):
            if len(text) > _LONGEST_NUMBER:
                raise LineError(line, "this number is too long. Quote it if it is text.")
            return Node(convert(text), line, text)
    return Node(text, line, text)


def _mapping(items: list[Node]) -> dict[object, Node]:
    own: dict[object, Node] = {}
    merged: dict[object, Node] = {}
    for key, node in zip(items[::2], items[1::2], strict=True):
        if isinstance(key.value, list | dict):
            raise LineError(key.line, "a key must be a name. Quote text that holds {} or [].")
        if node.bare == "" and ":" in (key.bare or ""):  # {lr:0.1} is one key with no value.
            raise LineError(key.line, f"put a space after the colon in {key.bare}.")
        if key.bare == "<<":
            for source in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(source.value, dict):
                    raise LineError(key.line, "<< takes a mapping, or a list of mappings.")
                merged = source.value | merged
        elif key.value in own:
            first = own[key.value].line
            raise LineError(key.line, f"duplicate key {key.value!r}, first given on line {first}.")
        else:
            own[key.value] = replace(node, line=key.line)
    return merged | own
