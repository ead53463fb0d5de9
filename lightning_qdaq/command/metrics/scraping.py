"""Find metrics in a program's output while it is being written."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Mapping
from itertools import compress, count, zip_longest

from lightning_qdaq.command.metrics.history import Row, is_position
from lightning_qdaq.command.metrics.numbers import SimplifiedLine, parse_number, simplify
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.runtime.diagnosis import without_escapes

# A pattern's time can grow with the square of the text, so long lines are searched in windows.
_WINDOW = 4096
_LONGEST_MATCH = 1024
_LONGEST_WAIT = 1 << 16  # Characters that may wait for the end of their line.
_LINE_END = re.compile(r"([\r\n])")
_WINDOWS_LINE_END = re.compile(r"\r+\n")
_CURSOR_UP = re.compile(r"\x1b\[\d*[AF]")  # How a nested progress bar returns after each draw.
_CURSOR_HOME = re.compile(r"\x1b\[[01]?G")
_DIGIT = re.compile(r"\d")
_DIGITS = re.compile(r"\d*")
_MULTIPLIER = re.compile(r"[kKMBG]\b")
_SURELY_THOUSANDS = re.compile(r"[^,]*,\d{3}[.,].*")
_DECIMAL_COMMA = re.compile(r"\d,\d")


def compile_patterns(scrape: object) -> dict[str, re.Pattern[str]]:
    """Return the patterns of a ``Command``'s ``scrape``, or raise ``ArgumentError``."""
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
            compiled = re.compile(pattern)
        except re.error as error:
            raise ArgumentError(f"scrape[{name!r}] is no regular expression: {error}.") from None
        if not compiled.groups:
            raise ArgumentError(
                f"scrape[{name!r}] has no group. Put the number in parentheses: ([\\d.]+)."
            )
        patterns[str(name)] = compiled
    return patterns


class Scraper:
    """Turns output into reports. The matches of different patterns on one line are one report.

    Text that ends with a carriage return is a draw of a progress bar. Only a bar's last draw
    counts: when its line ends, when the epoch advances, or when the output does.

    Attributes:
        unclear: For each metric, why the first of its values that was left out cannot be read.
    """

    def __init__(self, patterns: Mapping[str, re.Pattern[str]]) -> None:
        self.unclear: dict[str, str] = {}
        self._patterns = patterns
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""
        self._position: Row = {}
        self._bar: Row = {}  # The latest drawn values, which do not count yet.
        self._is_bar_visible = False
        self._found: set[str] = set()
        self._no_numbers: dict[str, str] = {}

    def feed(self, output: bytes, *, is_last: bool = False) -> list[Row]:
        """Return the reports that ``output`` completes."""
        text = self._rest + self._decoder.decode(output, is_last)
        if is_last:
            text += "\n"
        # A line feed may yet follow the last carriage return.
        end = max(text.rfind("\n"), text.rstrip("\r").rfind("\r")) + 1
        self._rest = text[end:]
        rows = self._scan(text[:end])
        if len(self._rest) > _LONGEST_WAIT:
            rows += self._scan_endless_line()
        if is_last:
            rows += self._take_bar()
        return [self._placed(row) for row in rows]

    def lacks(self) -> dict[str, str]:
        """Return what is wrong with each pattern that has given no number, by its metric."""
        lacking = {}
        for name, pattern in self._patterns.items():
            if name in self._found:
                continue
            fault = "never matched a line of the program's output"
            if name in self._no_numbers:
                fault = f"matched {self._no_numbers[name][:40]!r}, which is not a number"
            lacking[name] = f"The pattern for {name!r}, {pattern.pattern}, {fault}."
        return lacking

    def _scan(self, text: str) -> list[Row]:
        text = _CURSOR_HOME.sub("\r", _CURSOR_UP.sub("\r \r", text))
        text = _WINDOWS_LINE_END.sub("\n", without_escapes(text))
        parts = _LINE_END.split(text)
        lines, endings = parts[:-1:2], parts[1::2]
        # Most lines match nothing, and are passed over without a step of Python's.
        candidates = self._candidates(lines)
        simple = simplify(text)
        if simple != text:
            candidates |= self._candidates(_LINE_END.split(simple)[:-1:2])
        has_bar = "\r" in text or self._is_bar_visible
        rows = []
        to_read = range(len(lines)) if has_bar else sorted(candidates)
        for number in to_read:
            found = self._rows(lines[number]) if number in candidates else []
            if lines[number].isspace():  # The bar is wiped, such as to print a message above it.
                self._is_bar_visible = False
            elif endings[number] == "\n":
                rows += self._end_line(found)
            else:
                rows += self._draw(found)
        return rows

    def _candidates(self, lines: list[str]) -> set[int]:
        """Return the numbers of the lines that match a pattern, or are too long to tell at once."""
        numbers = set(compress(count(), map(_WINDOW.__lt__, map(len, lines))))
        if numbers:
            lines = [line[:_WINDOW] for line in lines]
        for pattern in self._patterns.values():
            numbers.update(compress(count(), map(pattern.search, lines)))
        return numbers

    def _scan_endless_line(self) -> list[Row]:
        line = without_escapes(self._rest[:-100]) + self._rest[-100:]
        cut = max(len(line) - _LONGEST_MATCH, 0)
        cut = max(line.rfind(" ", max(cut - _LONGEST_MATCH, 0), cut), 0) or cut  # Between numbers.
        self._rest = line[cut:]
        return self._rows(line, before=cut)

    def _draw(self, found: list[Row]) -> list[Row]:
        counted = []
        for row in found:
            if self._begins_another_epoch(row):
                counted += self._take_bar()
            self._bar |= row
            self._is_bar_visible = True
        return counted

    def _end_line(self, found: list[Row]) -> list[Row]:
        counted = []
        if found and self._begins_another_epoch(found[0]):
            counted += self._take_bar()
        for row in found:  # A final value replaces the running one.
            self._bar = {k: v for k, v in self._bar.items() if k not in row or is_position(k)}
        if found and all(map(is_position, self._bar)):
            found = [self._bar | found[0], *found[1:]]
            self._take_bar()
        elif self._is_bar_visible:
            counted += self._take_bar()
        return counted + found

    def _begins_another_epoch(self, row: Row) -> bool:
        if "epoch" not in row:
            return False
        if "epoch" in self._bar:
            return row["epoch"] != self._bar["epoch"]
        # A bar that shows no epoch is summed up by a line with its metric, and ended by a heading.
        return all(is_position(name) or name not in self._bar for name in row)

    def _take_bar(self) -> list[Row]:
        bar = self._bar
        self._bar, self._is_bar_visible = {}, False
        return [bar] if bar else []

    def _rows(self, line: str, before: int | None = None) -> list[Row]:
        """Return a report for each round of matches, of those that begin ``before`` a column."""
        simple = SimplifiedLine(line)
        simple_limit = len(simple.text) + 1 if before is None else len(simplify(line[:before]))
        columns = []
        for name, pattern in self._patterns.items():
            searched, matches = simple, list(_matches(pattern, simple.text, simple_limit))
            if not matches and simple.text != line:  # The pattern spells a sign or a comma itself.
                searched = SimplifiedLine(line, keeps_text=True)
                matches = list(_matches(pattern, line, len(line) + 1 if before is None else before))
            values = (self._value(name, searched, match) for match in matches)
            columns.append([value for value in values if value is not None])
        return [
            {k: value for k, value in zip(self._patterns, values, strict=True) if value is not None}
            for values in zip_longest(*columns)
        ]

    def _value(self, name: str, line: SimplifiedLine, match: re.Match[str]) -> int | float | None:
        group = next((i for i, text in enumerate(match.groups(), 1) if text is not None), 0)
        taken = match[group]
        start = match.start(group) + len(taken) - len(taken.lstrip())
        text, start, end = line.whole_number(start, start + len(taken.strip()))
        before, after = line.text[max(start - 2, 0) : start], line.text[end : end + 2]
        if end >= match.end() and _MULTIPLIER.match(after):
            text += after[0]
        elif "," not in match.re.pattern and not is_position(name):
            if text.lstrip("-+").isdecimal() and _DECIMAL_COMMA.match(text[-1] + after):
                text += after + _DIGITS.findall(line.text, end + 2, end + 20)[0]
            elif text.isdecimal() and _DECIMAL_COMMA.match(before + text):
                text = before + text
        if _SURELY_THOUSANDS.fullmatch(text) or is_position(name):
            text = text.replace(",", "")
        number = parse_number(text)
        if number is not None:
            self._found.add(name)
        elif _DIGIT.search(text):
            self.unclear.setdefault(
                name,
                f"The pattern for {name!r}, {match.re.pattern}, points at {text[:40]!r}, which is "
                "no plain number. Correct the pattern, or print a number such as 1234.5.",
            )
        if number is None:
            self._no_numbers[name] = text or taken
        return number

    def _placed(self, row: Row) -> Row:
        """Return ``row`` with the epoch and the step that were last printed, as in a heading."""
        self._position |= {name: value for name, value in row.items() if is_position(name)}
        return self._position | row


def _matches(pattern: re.Pattern[str], line: str, limit: int) -> Iterator[re.Match[str]]:
    """Yield the matches that begin before ``limit``."""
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
