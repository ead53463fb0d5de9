"""The options of a ranking's table, and their checks."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.text import printable

Digits = int | Mapping[str, int] | None
Bold = bool | Literal["tied"] | Mapping[str, Mode]
Percent = bool | str | Collection[str]


@dataclass(frozen=True)
class Style:
    """As in ``to_latex``. ``marks`` adds "tied" to the rows' notes; ``intervals``, a column."""

    digits: Digits = None
    bold: Bold = False
    percent: Percent = False
    names: Mapping[str, str] | None = None
    columns: Sequence[str] | None = None
    marks: bool = False
    intervals: bool = False

    def is_percent(self, metric: str) -> bool:
        if isinstance(self.percent, bool):
            return self.percent
        return metric in ([self.percent] if isinstance(self.percent, str) else self.percent)

    def scale_and_digits(self, metric: str) -> tuple[int, int | None]:
        digits = self.digits.get(metric) if isinstance(self.digits, Mapping) else self.digits
        return (100, 2 if digits is None else digits) if self.is_percent(metric) else (1, digits)


def check_style(style: Style, metrics: Sequence[str]) -> None:
    """Refuse an option of the wrong kind, or one that names another metric than ``metrics``."""

    def refuse(option: str, expected: str) -> ArgumentError:
        return ArgumentError(f"{option} is {expected}, not {getattr(style, option)!r}.")

    digits, bold, percent = style.digits, style.bold, style.percent
    counts = list(digits.values()) if isinstance(digits, Mapping) else [digits]
    if digits is not None and any(type(count) is not int or count < 0 for count in counts):
        raise refuse("digits", "a number of decimals, such as 2, or one for each metric")
    if isinstance(digits, Mapping):
        check_names("digits", digits, metrics, "metric")

    if isinstance(bold, Mapping):
        is_valid = all(mode in ("min", "max") for mode in bold.values())
        check_names("bold", bold, metrics, "metric")
    else:
        is_valid = bold in (True, False, "tied")
    if not is_valid:
        raise refuse("bold", "True, 'tied', or a mode for each metric, such as {'acc': 'max'}")

    if not isinstance(percent, bool | Collection):
        raise refuse("percent", "True, or the metrics to show as percentages")
    if not isinstance(percent, bool):
        named = [percent] if isinstance(percent, str) else percent
        check_names("percent", named, metrics, "metric")

    names = {} if style.names is None else style.names
    if not isinstance(names, Mapping) or not all(isinstance(t, str) for t in names.values()):
        raise refuse("names", "a title for each column, such as {'lr': 'Learning rate'}")
    is_list = isinstance(style.columns, list | tuple)
    if style.columns is not None and not (is_list and style.columns):
        raise refuse("columns", "a list of the columns to show, such as ['lr', 'val_acc']")


def check_names(option: str, names: Collection[str], known: Collection[str], noun: str) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            choices = [*known, *(["interval"] if noun == "column" else [])]
            raise ArgumentError(
                f"{option} names {name!r}, which is no {noun} of this table. "
                f"Choose from: {printable(', '.join(dict.fromkeys(choices)))}."
            )
