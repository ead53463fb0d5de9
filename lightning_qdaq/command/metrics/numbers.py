"""Read numbers as programs print them, and find each one whole in a line."""

from __future__ import annotations

import bisect
import re
from contextlib import suppress

_MANTISSA = r"(?:\d+(?:\.\d+)?|\.\d+)"
_SIGN = r"(?:(?<![\w.+\-\u2212])[-+\u2212])"  # Not the hyphen of top-5, nor that of --1.
_GROUPED = r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?!,?\d)"
_NOT_FINITE = r"\b(?i:nan)\b|(?:(?<=[:=+-])|(?<=[:=] ))(?i:inf)\b"
# The lookahead lets the search pass quickly over text that starts no number.
_NUMBER = re.compile(
    rf"(?=[-+\u2212\d.nNiI]){_SIGN}?"
    rf"(?:(?P<grouped>{_GROUPED})|(?P<digits>{_MANTISSA})(?P<exponent>[eE][-+]?\d+)?|{_NOT_FINITE})"
)
_MAY_BE_SPECIAL = re.compile(r"[-+\u2212,eE][\d.]|[nN][aA][nN]|[iI][nN][fF]")
_RUN_OF_DIGITS = re.compile(r"[\d.]*")


def parse_number(text: str) -> int | float | None:
    """Return the number that all of ``text`` spells, or ``None``."""
    if "_" in text:  # Python would read 2024_01 as a number.
        return None
    text = text.replace("\u2212", "-")
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None


def simplify(text: str) -> str:
    """Return ``text`` with each number written in digits and a point alone."""
    return _NUMBER.sub(_simplified, text) if _MAY_BE_SPECIAL.search(text) else text


class SimplifiedLine:
    r"""A line in which ``[\d.]+`` matches every number, also ``-0.5``, ``1e-05`` and ``nan``.

    Attributes:
        text: The line without the signs, exponents and thousands separators of its numbers.
    """

    def __init__(self, line: str, *, keeps_text: bool = False) -> None:
        self._starts: list[int] = []
        self._numbers: list[tuple[int, str]] = []  # Each one's end in ``text``, and its original.
        self.text = line if keeps_text else simplify(line)
        if self.text == line:
            return
        shift = 0
        for match in _NUMBER.finditer(line):
            simple = _simplified(match)
            if simple != match[0]:
                self._starts.append(match.start() + shift)
                self._numbers.append((match.start() + shift + len(simple), match[0]))
                shift += len(simple) - len(match[0])

    def whole_number(self, start: int, end: int) -> tuple[str, int, int]:
        """Return the printed number that ``text[start:end]`` is part of, and its span in ``text``.

        What the span holds beyond one number, such as the ``/50`` of ``45/50``, stays with it.
        """
        text = self.text
        while start > 0 and _continues(text, start - 1, start):
            start -= 1
        if text[end - 1 : end].isdecimal() or text[end - 1 : end] == ".":
            run = _RUN_OF_DIGITS.match(text, end)
            assert run is not None
            end = run.end()
        end = start + len(text[start:end].rstrip(".,;%"))  # As at the end of a sentence.
        index = bisect.bisect_left(self._starts, start)
        if self._starts[index : index + 1] == [start]:
            number_end, printed = self._numbers[index]
            return printed + text[number_end:end], start, max(end, number_end)
        return text[start:end], start, end


def _simplified(number: re.Match[str]) -> str:
    if number["grouped"]:
        return number["grouped"].replace(",", "")
    digits = number["digits"]
    if digits is None:
        return "0.0"
    return f"{digits}.0" if number["exponent"] and "." not in digits else digits


def _continues(text: str, before: int, start: int) -> bool:
    """Return whether the character at ``before`` belongs to the number that begins at ``start``."""
    first, character = text[start : start + 1], text[before]
    if character == ".":  # As in 0.5 and .5, but not in "done...5" or "No.5".
        earlier = text[max(before - 1, 0) : before]
        return first.isdecimal() and earlier != "." and not earlier.isalpha()
    return character.isdecimal() and (first.isdecimal() or first == ".")
