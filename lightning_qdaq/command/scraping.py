"""Find metrics in a program's output while it is being written."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import compress, count, zip_longest

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.runtime.diagnosis import without_escapes

Row = dict[str, int | float]
POSITIONS = ("epoch", "step")

# A pattern's time can grow with the square of the text, so long lines are searched in windows.
_WINDOW, _LONGEST_MATCH = 4096, 1024
_LONGEST_WAIT = 1 << 16  # Characters that may wait for the end of their line.
_EXPONENT = re.compile(r"[eE][-+]?\d+")
_AFTER_MINUS = re.compile(r"(?<=[-\u2212])(?<![\w-].)|(?<=\d[eE][-+])")
_DIGIT = re.compile(r"\d")


def compile_patterns(scrape: object) -> dict[str, re.Pattern[str]]:
    if not isinstance(scrape, Mapping):
        example = r'{"acc": r"Accuracy: ([\d.]+)"}'
        raise ArgumentError(
            f"scrape must map metrics to patterns, as in {example}, not {scrape!r}."
        )
    patterns = {}
    for name, pattern in scrape.items():
        if not isinstance(getattr(pattern, "pattern", pattern), str):
            raise ArgumentError(f"scrape[{name!r}] must be a regular expression, not {pattern!r}.")
        try:
            patterns[str(name)] = compiled = re.compile(pattern)
        except re.error as error:
            raise ArgumentError(f"scrape[{name!r}] is no regular expression: {error}.") from None
        if not compiled.groups:
            raise ArgumentError(
                f"scrape[{name!r}] has no group. Put the number in parentheses: ([\\d.]+)."
            )
    return patterns


def parse_number(text: str) -> int | float | None:
    for kind in (int, float) if "_" not in text else ():  # Python would read 2024_01 as a number.
        with suppress(ValueError):
            return kind(text)
    return None


class Scraper:
    """Turns output into reports. The matches of different patterns on one line are one report.

    Attributes:
        doubts: What casts doubt on the numbers, until someone takes it.
    """

    def __init__(self, patterns: Mapping[str, re.Pattern[str]]) -> None:
        self._patterns = patterns
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""
        self._position: Row = {}
        self._drawn: list[Row] = []
        self._found: set[str] = set()
        self._no_numbers: dict[str, str] = {}
        self._doubted: set[str] = set()
        self.doubts: list[str] = []

    def feed(self, output: bytes, *, is_last: bool = False) -> list[Row]:
        text = self._rest + self._decoder.decode(output, is_last)
        end = len(text) if is_last else max(text.rfind("\n"), text.rfind("\r")) + 1
        rows, self._rest = self._scan(text[:end]), text[end:]
        if len(self._rest) > _LONGEST_WAIT:
            line = without_escapes(self._rest[:-100]) + self._rest[-100:]
            rows += self._rows(line, len(line) - _LONGEST_MATCH)
            self._rest = line[-_LONGEST_MATCH:]
        return list(map(self._placed, rows))

    def lacks(self) -> dict[str, str]:
        """What is wrong with each pattern that has given no number, by its metric."""
        return {
            name: f"The pattern for {name!r}, {pattern.pattern}, "
            + (
                f"matched {self._no_numbers[name][:40]!r}, which is not a number."
                if name in self._no_numbers
                else "never matched a line of the program's output."
            )
            for name, pattern in self._patterns.items()
            if name not in self._found
        }

    def _scan(self, text: str) -> list[Row]:
        text = without_escapes(text)
        lines = text.splitlines()
        # Most lines match nothing, and are passed over without a step of Python's.
        heads = lines
        numbers = set(compress(count(), map(_WINDOW.__lt__, map(len, lines))))
        if numbers:
            heads = [line[:_WINDOW] for line in lines]
        for pattern in self._patterns.values():
            numbers.update(compress(count(), map(pattern.search, heads)))
        whole = text.splitlines(keepends=True) if numbers else []
        rows = []
        for number in sorted(numbers):
            if found := self._rows(lines[number], len(lines[number]) + 1):
                rows += found if found != self._drawn else []
                # A progress bar draws the same values again and again.
                self._drawn = found if whole[number].endswith("\r") else []
        return rows

    def _rows(self, line: str, limit: int) -> list[Row]:
        columns = [list(self._values(name, line, limit)) for name in self._patterns]
        return [
            {k: value for k, value in zip(self._patterns, values, strict=True) if value is not None}
            for values in zip_longest(*columns)
        ]

    def _values(self, name: str, line: str, limit: int) -> Iterator[int | float]:
        for match in _matches(self._patterns[name], line, limit):
            group = next((i for i, text in enumerate(match.groups(), 1) if text is not None), 0)
            # ([\d.]+) takes the full stop of a sentence, and leaves the end of 1e-05.
            exponent = _EXPONENT.match(line, match.end(group))
            text = match[group].strip() + (exponent[0] if exponent else "")
            if (number := parse_number(text.rstrip(".,"))) is None:
                self._no_numbers[name] = text
                if _DIGIT.search(text):
                    self._doubt(name, "matched values that are no plain numbers, and are left out")
            else:
                if name not in self._doubted and _is_cut(match, group):
                    self._doubt(name, "took only part of a number, such as -0.5 or 1,234.5")
                self._found.add(name)
                yield number

    def _doubt(self, name: str, what: str) -> None:
        if name not in self._doubted:
            self._doubted.add(name)
            self.doubts.append(
                f"The pattern for {name!r}, {self._patterns[name].pattern}, {what}. Compare the "
                "trial's history with its log, and correct the pattern or what the program prints."
            )

    def _placed(self, row: Row) -> Row:
        """An epoch that is printed as a heading holds for the lines below it."""
        self._position |= {key: row[key] for key in POSITIONS if key in row}
        return self._position | row


def _matches(pattern: re.Pattern[str], line: str, limit: int) -> Iterator[re.Match[str]]:
    """Those that begin before ``limit``."""
    start = 0
    while start < min(limit, len(line)):
        end = start + _WINDOW
        sure = limit if end >= len(line) else min(limit, end - _LONGEST_MATCH)
        for match in pattern.finditer(line, start, end):
            if match.start() >= sure:
                break
            start = match.end()
            yield match
        start = max(start, sure)


def _is_cut(match: re.Match[str], group: int) -> bool:
    """Whether the number goes on beside the group, by a mark that the pattern does not spell."""
    line, pattern, (start, end) = match.string, match.re.pattern, match.span(group)
    if _AFTER_MINUS.match(line, start) and "-(" not in pattern:
        return True
    marks = [mark for mark, spelled in ((",", ","), (".", "\\.")) if spelled not in pattern]
    beside = [line[max(start - 2, 0) : start][::-1]]
    beside += [line[end : end + 2]] if match[group].lstrip("-+").isdecimal() else []
    return any(text[1:].isdecimal() and text[0] in marks for text in beside)
