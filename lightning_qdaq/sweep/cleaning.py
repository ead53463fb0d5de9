"""Apply ``keep``: delete the checkpoints that nobody will want."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.options import Options
from lightning_qdaq.store import paths
from lightning_qdaq.system.files import size_of

_LEAST_SECONDS = 10.0
_LOOK_SHARE = 0.01  # Ranking a large sweep takes time, of which the launcher spends at most this.


def unwanted(results: SweepResults, keep: int, *, races: bool, is_over: bool) -> Iterator[Path]:
    """The checkpoints of trials that have ended for good, outside the best rows and the baseline.

    A row that may still get a seed could rise or fall, so it is spared and takes no row's place.
    Until the sweep ``is_over``, that holds for a row whose failed trial may get a retry, and for
    every row if it ``races``.
    """
    if races and keep and not is_over:
        return
    for group in results.groups:
        yield from _unwanted_in_group(group, keep, is_over=is_over)


def _unwanted_in_group(results: SweepResults, keep: int, *, is_over: bool) -> Iterator[Path]:
    spared = results.baseline.trials if results.baseline else ()
    unsettled = ("pending", "running", "interrupted", *(() if is_over else ("failed", "timeout")))
    rows = [row for row in results.summary() if all(t.status not in unsettled for t in row.trials)]
    has_ranking = results.objective.has_direction and any(
        trial.score is not None for trial in results
    )
    for row in rows[keep:] if has_ranking or keep == 0 else ():
        for trial in row.trials:
            has_lost = trial.status in ("completed", "pruned") and trial not in spared
            if has_lost and trial.dir and results.out and _lies_in(trial.dir, results.out):
                yield from paths.checkpoints(trial.dir)


def delete(checkpoints: Iterable[Path], *, dry_run: bool = False) -> tuple[int, int, list[str]]:
    """Return how many are gone, the bytes that this frees, and why each of the others is not."""
    listed, refusals = list(checkpoints), {}
    size = size_of(listed, freed=True)
    for path in () if dry_run else listed:
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        except FileNotFoundError:  # The sweep and `qdaq clean` may both be at it.
            pass
        except OSError as error:
            refusals[path] = f"Cannot delete {path}: {error.strerror}."
    return len(listed) - len(refusals), size - size_of(refusals, freed=True), [*refusals.values()]


class Cleaning:
    """A chore of the scheduler's, so that the disk does not fill before the sweep ends.

    Attributes:
        count: How many checkpoints it has deleted.
        size: The bytes that they took.
        refusals: Why it could not delete others, when it last tried.
    """

    def __init__(
        self, options: Options, results: Callable[[], SweepResults], clock: Callable[[], float]
    ) -> None:
        self.count = self.size = 0
        self.refusals: list[str] = []
        self._options, self._results, self._clock = options, results, clock
        self._due = clock() + _LEAST_SECONDS

    def __call__(self) -> None:
        if (began := self._clock()) >= self._due:
            self.clean(is_over=False)
            self._due = began + max(_LEAST_SECONDS, (self._clock() - began) / _LOOK_SHARE)

    def clean(self, *, is_over: bool) -> None:
        if (keep := self._options.keep) is not None:
            races = self._options.race or self._options.prune
            checkpoints = unwanted(self._results(), keep, races=races, is_over=is_over)
            count, size, self.refusals = delete(checkpoints)
            self.count, self.size = self.count + count, self.size + size


def _lies_in(folder: Path, root: Path) -> bool:
    """A link, or an edited journal, could lead anywhere."""
    return Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(root))
