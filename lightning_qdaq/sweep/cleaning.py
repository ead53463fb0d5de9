"""Apply ``keep``: delete the checkpoints that no possible winner needs.

``choose`` decides, and ``delete`` acts. In doubt a checkpoint stays: disk space can be freed later,
but weights cannot be had back.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.outcomes import DoubtKind, TrialResult
from lightning_qdaq.store import paths, program_files
from lightning_qdaq.store.events import Call
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.system.files import size_of
from lightning_qdaq.text import counted, show_params

_LEAST_SECONDS = 10.0
_LOOK_SHARE = 0.01  # Ranking a large sweep takes time, of which the launcher spends at most this.


@dataclass(frozen=True)
class CleaningPlan:
    """The checkpoints to delete, and why others stay that the user may expect to go."""

    checkpoints: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Deletion:
    """How many checkpoints are gone, the bytes that this frees, and why each other one is not."""

    count: int
    size: int
    errors: list[str]


def choose(
    state: SweepState,
    keep: int,
    *,
    is_over: bool,
    by: Sequence[str] | None = None,
    returned: SweepResults | None = None,
) -> CleaningPlan:
    """Choose the checkpoints of the folder's latest sweep that lie outside its ``keep`` best rows.

    Args:
        is_over: Whether the sweep has run all its trials and retries.
        by: The parameters whose values make the groups; by default the sweep's.
        returned: What the running call returns. It may have fewer seeds than the folder, and so
            another winner.
    """
    if not state.calls:
        return CleaningPlan()
    if keep and state.calls[-1].races and not is_over:
        return CleaningPlan(remarks=["The race has not ended, so any configuration may still win."])
    own, others = _configs_by_sweep(state)
    ids = [key for key, record in state.records.items() if record.trial.config in own]
    rankings = [] if returned is None else [returned]
    if returned is None or len(returned) + len(returned.confirmation) < len(ids):
        rankings.append(results_of(state, dict.fromkeys(ids), state.root, by=by))
    obstacle = _why_unranked(rankings[0]) if keep else None
    if obstacle:
        return CleaningPlan(remarks=[obstacle])

    kept: list[Row] = []
    losers = {trial.id: trial for trial in rankings[0] if trial.config_id not in others}
    for results in rankings:
        behind: set[str] = set()
        for group in results.groups:
            best, rest = _divide(list(group.summary()), keep, is_over=is_over)
            kept += best
            behind.update(trial.id for row in rest for trial in row.trials)
        losers = {key: trial for key, trial in losers.items() if key in behind}

    plan = _select_files(_TrialFiles(state), losers.values(), kept)
    if others:
        plan.remarks.append(
            f"An earlier sweep in this folder has {counted(len(others), 'configuration')}, whose "
            "checkpoints stay. To rank them with the rest, run one sweep over all, with keep."
        )
    return plan


def delete(checkpoints: Iterable[Path], *, dry_run: bool = False) -> Deletion:
    listed = list(checkpoints)
    size = size_of(listed, freed=True)
    if dry_run:
        return Deletion(len(listed), size, [])
    errors = {}
    for path in listed:
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        except FileNotFoundError:  # The sweep and `qdaq clean` may both be at it.
            pass
        except OSError as error:
            errors[path] = f"Cannot delete {path}: {error.strerror}."
    return Deletion(
        len(listed) - len(errors), size - size_of(errors, freed=True), [*errors.values()]
    )


class Cleaning:
    """Applies ``keep`` from time to time, so that the disk does not fill before the sweep ends.

    Attributes:
        count: How many checkpoints it has deleted.
        size: The bytes that they took.
        remarks: Why others stayed, when it last tried.
    """

    def __init__(
        self,
        keep: int | None,
        state: SweepState,
        results: Callable[[], SweepResults],
        clock: Callable[[], float],
    ) -> None:
        self.count = self.size = 0
        self.remarks: list[str] = []
        self._keep, self._state, self._results, self._clock = keep, state, results, clock
        self._due = clock() + _LEAST_SECONDS

    def __call__(self) -> None:
        began = self._clock()
        if began >= self._due:
            self.clean(is_over=False)
            self._due = began + max(_LEAST_SECONDS, (self._clock() - began) / _LOOK_SHARE)

    def clean(self, *, is_over: bool) -> None:
        if self._keep is None:
            return
        plan = choose(self._state, self._keep, is_over=is_over, returned=self._results())
        deletion = delete(plan.checkpoints)
        self.count += deletion.count
        self.size += deletion.size
        self.remarks = [*plan.remarks, *deletion.errors]


def _why_unranked(results: SweepResults) -> str | None:
    for trial in results:
        if DoubtKind.RELEASED_SCORE in trial.doubts or DoubtKind.UNCLEAR_SCORE in trial.doubts:
            doubts = " ".join(trial.warnings)
            return f"No checkpoint is deleted while the scores are in doubt. {doubts}"
    if all(trial.score is None for trial in results):
        return "No trial has a score, so none is behind."
    return None


def _configs_by_sweep(state: SweepState) -> tuple[set[str], set[str]]:
    """Return the configurations of the folder's latest sweep, and those of any other.

    An earlier sweep all of whose configurations the latest has too is a part of that.
    """

    def sweep_of(call: Call) -> object:
        return call.sweep or call.objective  # Older formats say no more than how they ranked.

    sweeps: dict[object, set[str]] = {}
    for call in state.calls:
        sweeps.setdefault(sweep_of(call), set()).update(call.configs)
    for record in state.records.values():
        for attempt in record.attempts:
            sweeps[sweep_of(state.calls[attempt.call])].add(record.trial.config)
    started = {record.trial.config for record in state.records.values() if record.attempts}
    own = sweeps[sweep_of(state.calls[-1])]
    others: set[str] = set()
    for configs in sweeps.values():
        if not configs & started <= own:
            others |= configs & started
    return own, others


def _divide(rows: list[Row], keep: int, *, is_over: bool) -> tuple[list[Row], list[Row]]:
    """Return the rows of a ranking that must keep their checkpoints, and those that have lost.

    A row that may still get a seed can rise or fall, so it is in neither, and takes no row's place.
    """
    if keep and not any(row.leads for row in rows):  # No score is finite.
        return [], []
    settled = [row for row in rows if not (row.is_unfinished or row.has_lost_seed)]
    if keep:  # Without a score, it is not known to be behind.
        settled = [row for row in settled if not any(map(_lacks_score, row.trials))]
    best, lost = settled[:keep], settled[keep:]
    if is_over and len(best) == keep:
        # The same call again tries a lost seed again, so the row's other seeds must be behind.
        for row in rows:
            is_behind = not best or (row.n > 0 and best[-1].is_ahead_of(row))
            if row.has_lost_seed and not row.is_unfinished and is_behind:
                lost.append(row)
    baselines = [row for row in rows if row.baseline]
    return [*best, *baselines], [row for row in lost if not row.baseline]


def _lacks_score(trial: TrialResult) -> bool:
    return trial.status == "completed" and trial.score is None


class _TrialFiles:
    """Finds the checkpoints that belong to a trial, and to no other."""

    def __init__(self, state: SweepState) -> None:
        self._root = Path(os.path.realpath(state.root))
        records = [*state.records.values(), *state.undefined.values()]
        self._folders = {state.folder(record) for record in records}
        parents = {folder.parent for folder in self._folders}
        self._above_trials = parents.union(*(parent.parents for parent in parents))

    def of(self, trial: TrialResult) -> list[Path]:
        if trial.dir is None or not self._is_inside(trial.dir):
            return []
        found = paths.checkpoints(trial.dir, other_trials=self._folders)
        # A pattern of the user's may match more than was meant.
        named = program_files.checkpoints(trial.dir)
        found += [p for p in named if p != trial.log and self._owner(p) == trial.dir]
        own = {path for path in found if not (path.is_dir() and self._holds_trial(path))}
        return sorted(path for path in own if own.isdisjoint(path.parents))

    def _owner(self, path: Path) -> Path | None:
        """Return the innermost folder of a trial that ``path`` is or lies in."""
        return next((each for each in (path, *path.parents) if each in self._folders), None)

    def _is_inside(self, folder: Path) -> bool:
        """Whether it lies below the sweep's folder. A link or a damaged line can lead anywhere."""
        real = Path(os.path.realpath(folder))
        return self._root in real.parents and real != self._root / paths.TRIALS

    def _holds_trial(self, folder: Path) -> bool:
        """Whether a folder that is named like a checkpoint leads to a job's, as under Hydra."""
        return folder in self._folders or folder in self._above_trials


def _select_files(
    files: _TrialFiles, losers: Iterable[TrialResult], kept: list[Row]
) -> CleaningPlan:
    ended = [trial for trial in losers if trial.status in ("completed", "pruned")]
    checkpoints = [path for trial in ended for path in files.of(trial)]
    if not checkpoints:
        return CleaningPlan()
    needed: set[Path] = set()
    for row in kept:
        held = [path for trial in row.trials for path in files.of(trial)]
        held += [trial.checkpoint for trial in row.trials if trial.checkpoint]
        if row.n and not any(path.exists() for path in held):
            remark = (
                f"No checkpoint is deleted, because {show_params(row.params) or 'the best row'} "
                "should keep its own, but has none. An earlier keep may have deleted them under "
                "another ranking. To get its weights, run that configuration in a new folder."
            )
            return CleaningPlan(remarks=[remark])
        for path in held:  # It may be a link to the file of a trial that has lost.
            real = Path(os.path.realpath(path))
            needed.update([real, *real.parents])
    return CleaningPlan([path for path in checkpoints if not _is_among(path, needed)])


def _is_among(path: Path, real_paths: Collection[Path]) -> bool:
    return Path(os.path.realpath(path.parent), path.name) in real_paths
