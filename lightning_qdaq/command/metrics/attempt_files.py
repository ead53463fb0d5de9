"""Tell which rows of a trial's metrics files count: this attempt's, and those it resumed from."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lightning_qdaq.command.invocation import Invocation, Resuming
from lightning_qdaq.command.metrics.event_files import EventFile, is_event_file
from lightning_qdaq.command.metrics.history import (
    common_length,
    count_kept,
    has_position,
    is_position,
)
from lightning_qdaq.command.metrics.labels import FILE, LabelledRow, named
from lightning_qdaq.command.metrics.metrics_file import (
    MAX_BYTES,
    is_one_document,
    parse_metrics,
    whole_lines,
)
from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.runtime.session import Context
from lightning_qdaq.store.program_files import expand, modified_at, newest_last, unescaped
from lightning_qdaq.system.files import replacing
from lightning_qdaq.system.locks import LockFile

_NOTE = ".metrics-start.json"  # In the trial's folder.
_OWN_FILE = "Put {dir} or {id} in its path, so that each trial has its own."


@dataclass
class _FoundFile:
    """A metrics file as an attempt found it.

    Attributes:
        stamp: Its size and time, which a move of the sweep's folder leaves as they are.
        count: How many whole rows it had.
        digest: Of those rows.
        torn: The spans of the lines that killed attempts left unfinished.
        is_foreign: Whether it was there before the trial, and no attempt has replaced it.
    """

    stamp: list[int]
    count: int = 0
    digest: str = ""
    torn: list[list[int]] = field(default_factory=list)
    is_foreign: bool = False


@dataclass
class _AttemptStart:
    """The rows that an attempt has inherited, and the files that it found.

    The trial's folder keeps this. The next attempt then derives from the files what this one has
    come to, even if it was killed before it could report.
    """

    earlier: list[LabelledRow] = field(default_factory=list)
    files: dict[str, _FoundFile] = field(default_factory=dict)
    resuming: Resuming = Resuming.NO

    @classmethod
    def load(cls, path: Path) -> _AttemptStart | None:
        try:
            note = json.loads(path.read_bytes())
            return cls(
                [LabelledRow(*row) for row in note["earlier"]],
                {name: _FoundFile(**found) for name, found in note["files"].items()},
                Resuming(note["resuming"]),
            )
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def save(self, path: Path) -> None:
        note = {
            "earlier": [[row.numbers, row.labels] for row in self.earlier],
            "files": {name: asdict(found) for name, found in self.files.items()},
            "resuming": self.resuming.value,
        }
        with replacing(path) as draft:
            draft.write_text(json.dumps(note))


@dataclass
class FileReading:
    """What the files say of the trial.

    Attributes:
        kept: The rows of earlier attempts that this one has resumed from.
        new: The rows of this attempt.
        inherited: How many of all these rows are the work of earlier attempts. That exceeds
            ``len(kept)`` if the program has written its old rows back.
        has_only_grown: Whether the files still begin with all of the earlier rows.
        is_unplaced: Whether nothing in them tells where this attempt began.
        doubts: About numbers that are left out.
    """

    kept: list[LabelledRow] = field(default_factory=list)
    new: list[LabelledRow] = field(default_factory=list)
    inherited: int = 0
    has_only_grown: bool = False
    is_unplaced: bool = False
    doubts: list[str] = field(default_factory=list)


class AttemptFiles:
    """The files that ``metrics_file`` names, as one attempt finds and changes them.

    Create it before the program starts.

    Attributes:
        earlier: The rows that the attempts so far have come to.
        redone_before: How many of them the last of those attempts had inherited itself.
    """

    def __init__(self, context: Context, invocation: Invocation, cleanup: ExitStack) -> None:
        assert invocation.metrics_file is not None
        self.redone_before: int | None = None
        self._folder = context.dir
        self._attempt = context.attempt
        self._objective = context.rules.objective
        self._recorded = context.marks
        self._pattern = invocation.metrics_file
        self._is_own = invocation.owns_metrics_file
        self._event_files: dict[Path, EventFile] = {}
        self._shrunk: set[Path] = set()  # The files that have had fewer rows than were found.
        if not self._is_own:
            self._claim(cleanup)
        self._start = self._begin(invocation.resuming, is_scraped=bool(invocation.scrape))
        self._shrunk.clear()  # Only this attempt's doing counts.
        self._began = modified_at(self._folder / _NOTE)
        self.earlier = self._start.earlier

    def read(self, *, is_whole: bool) -> FileReading:
        """Return what the files say now, or raise ``TrialFailure``.

        Args:
            is_whole: Whether the program has finished writing them.
        """
        return self._read(self._start, is_whole=is_whole)

    # What an attempt inherits.

    def _begin(self, resuming: Resuming, *, is_scraped: bool) -> _AttemptStart:
        before = _AttemptStart.load(self._folder / _NOTE)
        if before is None and self._is_own and self._attempt > 1:
            # An earlier release ran the attempts so far, and noted only a foreign file.
            found_first = self._folder / ".metrics-found.json"
            has_found_none = found_first.exists() and found_first.read_bytes() == b"null"
            if has_found_none or self._pattern.startswith(glob.escape(str(self._folder))):
                before = _AttemptStart()
        start = _AttemptStart(resuming=resuming)
        if before and self._is_own:
            try:
                reading = self._read(before, is_whole=False)
                start.earlier = reading.kept + reading.new
                self.redone_before = reading.inherited
            except TrialFailure:  # It was killed in the middle of a rewrite.
                start.earlier = self._recorded_rows()
        elif not is_scraped:  # Another trial may have had the file since.
            start.earlier = self._recorded_rows()
        for path, stamp in self.stamps().items():
            start.files[self._key(path)] = self._found(path, stamp, before)
        start.save(self._folder / _NOTE)
        return start

    def _recorded_rows(self) -> list[LabelledRow]:
        return [LabelledRow(row) for row in self._recorded if row]

    def _found(self, path: Path, stamp: list[int], before: _AttemptStart | None) -> _FoundFile:
        known = before.files.get(self._key(path)) if before else None
        found = _FoundFile(stamp, torn=list(known.torn) if known else [])
        rows: list[LabelledRow] = []
        with suppress(TrialFailure):
            rows = self._rows_of(path, found, [], is_whole=False)
        found.count, found.digest = len(rows), _digest(rows)
        if not is_event_file(path) and stamp[0] <= MAX_BYTES:
            with suppress(OSError):
                whole = len(whole_lines(path.read_bytes()))
                if whole < stamp[0] and [whole, stamp[0]] not in found.torn:
                    found.torn.append([whole, stamp[0]])
        if before is None or not self._is_own:
            found.is_foreign = not path.is_relative_to(self._folder) or not self._is_own
        elif known and known.is_foreign:
            has_its_rows = known.count > 0 and _digest(rows[: known.count]) == known.digest
            found.is_foreign = known.stamp == stamp or (has_its_rows and len(rows) > known.count)
        return found

    # Reading.

    def stamps(self) -> dict[Path, list[int]]:
        """Return the stamp of each file that the pattern names, with the newest last."""
        found: list[Path] = []
        for path in map(Path, expand(self._pattern)):
            found += path.rglob("*tfevents*") if path.is_dir() else [path]
        stamps = {}
        for path in newest_last(found):
            with suppress(OSError):
                status = path.stat()
                stamps[path] = [status.st_size, status.st_mtime_ns]
        return stamps

    def _key(self, path: Path) -> str:
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)

    def _read(self, start: _AttemptStart, *, is_whole: bool) -> FileReading:
        """Return what the files say of the attempt that began with ``start``."""
        reading, added = FileReading(), {}
        appends = rewrites = False
        for path, stamp in self.stamps().items():
            found = start.files.get(self._key(path))
            if found and found.stamp == stamp:
                continue
            rows = self._rows_of(path, found, reading.doubts, is_whole=is_whole)
            if found and self._was_added_to(path, found, rows):
                rows, appends = rows[found.count :], True
            elif found:
                rewrites = True
            if rows:
                added[path] = rows
        reading.new = _joined(added)
        kept = self._count_kept(start, reading.new, list(added))
        reading.is_unplaced = kept is None
        if kept is None:
            kept = len(start.earlier) if appends else 0
        reading.kept, reading.inherited = start.earlier[:kept], kept
        if rewrites and not kept:  # A program that resumes may write its earlier rows back.
            before, after = ([row.numbers for row in rows] for rows in (start.earlier, reading.new))
            reading.inherited = common_length(before, after)
        keeps_old_rows = (appends or (rewrites and not kept)) and not self._shrunk
        reading.has_only_grown = keeps_old_rows and reading.inherited == len(start.earlier)
        return reading

    def _was_added_to(self, path: Path, found: _FoundFile, rows: list[LabelledRow]) -> bool:
        """Return whether ``rows`` are those that were ``found``, and then those of this attempt.

        This also notes a file that has shrunk, and raises ``TrialFailure`` if the program has
        appended to a file from before the trial.
        """
        if len(rows) < found.count:
            self._shrunk.add(path)
        if not found.count or _digest(rows[: found.count]) != found.digest:
            return False
        if found.is_foreign and len(rows) == found.count:  # The same result, written anew.
            return False
        is_rewritten = path in self._shrunk or _is_document(path)
        if found.is_foreign and not is_rewritten:
            advice = "Delete it, and run the trial again." if self._is_own else _OWN_FILE
            raise TrialFailure(
                f"The metrics_file {path} holds rows from before the trial. {advice}"
            )
        new_rows_have_position = any(has_position(row.numbers) for row in rows[found.count :])
        return not found.is_foreign and (new_rows_have_position or not is_rewritten)

    def _count_kept(
        self, start: _AttemptStart, new: list[LabelledRow], paths: list[Path]
    ) -> int | None:
        if not start.earlier:
            return 0
        if len(start.earlier) == len(new) == 1 and paths[0].suffix.lower() == ".json":
            return 0  # One object with the latest values, and no history.
        objective = self._objective
        rows = named(start.earlier + new, objective)
        return count_kept(
            rows[: len(start.earlier)],
            rows[len(start.earlier) :],
            objective.monitor,
            was_given_checkpoint=start.resuming is Resuming.FROM_CHECKPOINT,
        )

    def _rows_of(
        self, path: Path, found: _FoundFile | None, doubts: list[str], *, is_whole: bool
    ) -> list[LabelledRow]:
        monitor = self._objective.monitor
        try:
            if is_event_file(path):
                return self._event_files.setdefault(path, EventFile(path)).rows()
            size = path.stat().st_size
            if size > MAX_BYTES:
                raise TrialFailure(
                    f"The metrics_file {path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. "
                    "Let the program write fewer rows, or use scrape."
                )
            data = path.read_bytes() if is_whole else whole_lines(path.read_bytes())
            if found and found.torn:
                # Read the file as it is. If that fails, cut out the lines that a kill has torn.
                with suppress(ValueError):
                    return parse_metrics(path, data, monitor, doubts.append)
                for start, end in reversed(found.torn):
                    data = data[:start] + data[end:]
            return parse_metrics(path, data, monitor, doubts.append)
        except OSError as error:
            raise UnreadableFile(
                f"Cannot read the metrics_file {path}: {error.strerror}."
            ) from None
        except ValueError as error:
            raise UnreadableFile(f"The metrics_file {path} is malformed: {error}.") from None

    # A file that this attempt has not written.

    def check_nothing_is_missed(self) -> None:
        """Having found no new rows, raise unless an earlier attempt had finished."""
        stamps, files = self.stamps(), self._start.files
        shown = next(reversed(stamps), unescaped(self._pattern))
        is_written = any(
            self._key(path) not in files or files[self._key(path)].stamp != stamp
            for path, stamp in stamps.items()
        )
        namesake = next((path for path in self._namesakes() if path not in stamps), None)
        if namesake:
            raise TrialFailure(
                f"The program did not write its metrics_file, {shown}, but {namesake}. Give "
                "metrics_file a pattern that matches each attempt's file, with * for what differs."
            )
        if self.earlier and self._is_own:
            return
        if is_written:
            raise TrialFailure(f"The metrics_file {shown} holds no named number.")
        why = ", which is older than the trial" if stamps else ""
        raise TrialFailure(f"The program did not write its metrics_file, {shown}{why}.")

    def _namesakes(self) -> Iterator[Path]:
        """Yield the files that this attempt may have written in place of the ``metrics_file``."""
        path = Path(unescaped(self._pattern))
        # As results.csv and results-2.csv, version_0 and version_1, or train and train2.
        stem = re.sub(r"[-_.]?[0-9]+$", "", path.stem)
        name = re.sub(r"\*+", "*", f"{stem}*{path.suffix}")  # To rglob, ** is a folder.
        found = list(self._folder.rglob(name))
        if not path.is_relative_to(self._folder) and path.parent.name:
            sibling = glob.escape(re.sub(r"(?<=version_)\d+$", "", path.parent.name))
            found += path.parent.parent.glob(f"{sibling}*/{glob.escape(path.name)}")
        return (each for each in found if modified_at(each) >= self._began and each.name != _NOTE)

    def _claim(self, cleanup: ExitStack) -> None:
        digest = hashlib.sha256(os.fsencode(os.path.realpath(self._pattern))).hexdigest()[:16]
        with suppress(OSError):  # Some file systems refuse locks.
            path = self._folder.parent.parent / f".metrics-{digest}.lock"
            lock = LockFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
            cleanup.callback(lock.close)
            if not lock.try_lock():
                shown = unescaped(self._pattern)
                raise TrialFailure(
                    f"Another running trial has the metrics_file {shown} too. {_OWN_FILE}"
                )


class UnreadableFile(TrialFailure):
    """A metrics file cannot be read as it is now."""


def _joined(files: dict[Path, list[LabelledRow]]) -> list[LabelledRow]:
    """Return the rows of all files. Where several have one metric, each file labels its rows."""
    # A new event file goes on from the one before it in the same folder.
    runs: dict[Path, list[LabelledRow]] = {}
    for path in sorted(files, key=lambda path: (len(str(path)), path)):
        runs.setdefault(path.parent if is_event_file(path) else path, []).extend(files[path])
    runs = _without_snapshots(runs)
    if len(runs) < 2:
        return next(iter(runs.values()), [])
    names = [{name for row in rows for name in row.numbers} for rows in runs.values()]
    counts = Counter(name for each in names for name in each if not is_position(name))
    if max(counts.values(), default=0) < 2:
        return [row for rows in runs.values() for row in rows]
    parts = [path.with_suffix("").parts if path in files else path.parts for path in runs]
    shared = set.intersection(*map(set, parts))
    return [
        LabelledRow(row.numbers, {FILE: "/".join(p for p in own if p not in shared)} | row.labels)
        for own, rows in zip(parts, runs.values(), strict=True)
        for row in rows
    ]


def _without_snapshots(runs: dict[Path, list[LabelledRow]]) -> dict[Path, list[LabelledRow]]:
    """Leave out files that another continues, as transformers saves one with each checkpoint."""
    if len(runs) < 2:
        return runs
    longest = max(runs.values(), key=len)

    def is_snapshot(rows: list[LabelledRow]) -> bool:
        history = rows[:-1]  # The last row may sum up the others.
        return 0 < len(history) < len(longest) - 1 and history == longest[: len(history)]

    return {path: rows for path, rows in runs.items() if not is_snapshot(rows)}


def _is_document(path: Path) -> bool:
    with suppress(OSError):
        return path.suffix.lower() == ".json" and is_one_document(path.read_bytes())
    return False


def _digest(rows: list[LabelledRow]) -> str:
    text = json.dumps([[row.numbers, row.labels] for row in rows])
    return hashlib.sha256(text.encode()).hexdigest()
