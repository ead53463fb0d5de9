"""The history of a program's trial, and the rule for what a retry keeps of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache

from lightning_qdaq.objective import Objective
from lightning_qdaq.runtime.session import Session
from lightning_qdaq.runtime.values import as_number
from lightning_qdaq.store.events import Progress, Report, Resumed

Row = dict[str, int | float]

UNPLACED = (
    "The trial was started again, and its reports replaced those of the earlier attempt. If the "
    "program resumed, the score leaves those out: add a pattern for 'epoch' or 'step', or such a "
    "column in its metrics_file."
)
_POSITION = re.compile(
    r"(?:(?:history|trainer|train|val)/)?(?:fold|epoch|(?:global)?_?step|iter(?:ation|_num)?)",
    re.IGNORECASE,
)


@cache
def is_position(name: str) -> bool:
    """Return whether ``name`` says when a report was made, as ``epoch`` and ``step`` do."""
    return _POSITION.fullmatch(name) is not None


def has_position(row: Row) -> bool:
    return any(map(is_position, row))


def is_same_row(a: Row, b: Row) -> bool:
    return a == b or repr(a) == repr(b)  # NaN equals nothing.


def common_length(a: Sequence[Row], b: Sequence[Row]) -> int:
    """Return how many rows two histories share from their start."""
    differing = (i for i, pair in enumerate(zip(a, b, strict=False)) if not is_same_row(*pair))
    return next(differing, min(len(a), len(b)))


def best_index(rows: Sequence[Row], objective: Objective) -> int | None:
    """Return the place of the first row with the monitor's best value, if any has one."""
    best, value = None, None
    for index, row in enumerate(rows):
        if objective.is_better(row.get(objective.monitor or ""), than=value):
            best, value = index, row[objective.monitor or ""]
    return best


def count_kept(
    earlier: Sequence[Row], new: Sequence[Row], monitor: str | None, *, was_given_checkpoint: bool
) -> int | None:
    """Return how many ``earlier`` reports lie before the point where the ``new`` ones begin.

    Those are the epochs that the attempt has resumed from. The rest is work that it does again, so
    a program that starts over keeps nothing. Returns ``None`` if nothing tells where it began.
    """
    if not earlier or all(is_position(name) for row in new for name in row):
        return len(earlier)  # It had finished, and has nothing to add.
    if any(map(has_position, new)) and any(map(has_position, earlier)):
        return _count_before(earlier, new, monitor)
    if is_same_row(earlier[0], new[0]):
        return 0
    return len(earlier) if was_given_checkpoint else None


def _count_before(earlier: Sequence[Row], new: Sequence[Row], monitor: str | None) -> int:
    # Only reports of one metric are compared: a program may count steps for its loss and epochs
    # for its accuracy, and call both "step".
    firsts: dict[str, Row] = {}
    for row in filter(has_position, new):
        for name in _metrics(row):
            firsts.setdefault(name, row)

    def is_redone(row: Row, names: Sequence[str]) -> bool:
        return any(name in firsts and _is_at_or_after(row, firsts[name]) for name in names)

    # The monitor has the last word. Other numbers may be logged anew at every start.
    kept = 0
    if monitor in firsts:
        for index, row in enumerate(earlier):
            if monitor in row and is_redone(row, [monitor]):
                break
            if monitor in row and has_position(row):
                kept = index + 1
    for index in range(kept, len(earlier)):
        if is_redone(earlier[index], _metrics(earlier[index])):
            # Some programs print an epoch's metrics before its number.
            unplaced = next(i for i, row in enumerate(new) if has_position(row))
            return max(index - unplaced, 0)
    return len(earlier)


def _metrics(row: Row) -> list[str]:
    """Return the names of the row's results, or one empty name for a mere heading."""
    return [name for name in row if not is_position(name)] or [""]


def _is_at_or_after(row: Row, other: Row) -> bool:
    shared = [name for name in row if is_position(name) and name in other]
    # Epochs may be counted within each fold, and steps within each epoch.
    shared.sort(key=lambda name: ("fold" not in name.lower(), "epoch" not in name.lower()))
    return bool(shared) and [row[name] for name in shared] >= [other[name] for name in shared]


class ProgramHistory:
    """The trial's history, through which all reports for and from its program pass.

    Attributes:
        earlier: The reports of earlier attempts.
        inherited: How many reports at the history's start are still their work.
        redone_before: Where the work of the attempt before this one began, if that is known.
        on_redo: Is told ``inherited`` whenever that falls.
        has_own_reports: Whether the program reports by itself.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.objective = session.context.rules.objective
        self.earlier: list[Row] = list(session.context.marks)
        self.inherited = len(self.earlier)
        self.redone_before: int | None = None
        self.on_redo: Callable[[int], None] | None = None
        self.has_own_reports = False
        self._entries = list(self.earlier)
        self._length = len(self.earlier)

    @property
    def rows(self) -> list[Row]:
        return self._entries[: self._length]

    def correct_earlier(self, rows: list[Row], redone_before: int | None) -> None:
        """Take ``rows`` for the earlier reports. A file may hold more than was read in time."""
        self.earlier = rows
        self.inherited = len(rows)
        self.redone_before = redone_before

    def redo_from(self, index: int) -> None:
        """Note that the reports from ``index`` on are this attempt's own work."""
        if index < self.inherited:
            self.inherited = index
            if self.on_redo:
                self.on_redo(index)

    def resume(self, count: int) -> None:
        """Keep the first ``count`` reports, and go on after them."""
        self._send(Resumed(count))

    def append(self, row: Row, *, may_prune: bool) -> int:
        """Add a report, and return its index."""
        index, rules = self.session.count, self.session.context.rules
        awaits_verdict = may_prune and rules.prunes and self.objective.monitor in row
        self._send(Report(index, row, awaits_verdict))
        return index

    def retract(self, indices: Sequence[int]) -> None:
        """Take back the reports at these ascending indices."""
        count = self.session.count
        if indices and indices[0] == count - len(indices):
            self._send(Report(indices[0], {}))  # The history now ends with this empty entry.
            self.session.count = self._length = indices[0]
        elif indices:
            for index in indices:
                self._send(Report(index, {}))
            self.resume(count)

    def forward(self, message: Progress) -> bool:
        """Pass on a message of the program's own, and return whether the trial is pruned."""
        if isinstance(message, Report | Resumed):
            self.has_own_reports = True
        if isinstance(message, Report):
            self.redo_from(message.index)
        return self._send(message)

    def _send(self, message: Progress) -> bool:
        if isinstance(message, Report):
            numbers = {name: as_number(value) for name, value in message.metrics.items()}
            self._entries += [{} for _ in range(message.index + 1 - len(self._entries))]
            self._entries[message.index] = {k: v for k, v in numbers.items() if v is not None}
            self._length = message.index + 1
        elif isinstance(message, Resumed):
            self._length = message.count
        # A program has held back what its rank must not tell.
        return self.session.send(message, from_any_rank=True)
