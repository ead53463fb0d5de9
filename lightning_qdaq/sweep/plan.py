"""Work out a sweep's trials and its backend, before anything is started or written."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_qdaq.backends.base import Backend
from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.command.command import Command
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.sweep import space
from lightning_qdaq.sweep.candidates import Candidate, check_over, find_baseline, group
from lightning_qdaq.sweep.space import Search, TrialSpec


@dataclass(frozen=True)
class Plan:
    """A sweep whose arguments are sound.

    Attributes:
        trials: All that may run, but for a search's proposals and the confirmation.
        folds: Under a search, what is added to a proposal: constants, with each value of ``over``.
        candidates: ``trials`` by the rows of the ranking, if the sweep chooses among them.
        baseline: The id of the baseline's configuration; of one of them under ``over``.
    """

    options: Options
    backend: Backend
    trials: list[TrialSpec]
    seeds: list[int] = field(default_factory=list)
    folds: list[dict[str, Any]] = field(default_factory=list)
    role: Role = field(default_factory=Role)
    baseline: str | None = None
    over: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def constants(self) -> dict[str, Any]:
        return self.folds[0] if self.folds else {}

    @property
    def width(self) -> int:
        """How many trials make up one seed of a row."""
        return len(self.candidates[0].seeds[0]) if self.candidates else max(len(self.folds), 1)

    @property
    def size(self) -> int:
        """The most trials that can run."""
        search: Search | None = self.options.search
        proposed = search.n_trials * len(self.seeds) if search else 0
        confirming = self.options.confirm * (2 if self.baseline else 1)
        return len(self.trials) + (proposed + confirming) * self.width

    @property
    def prunes(self) -> bool:
        """Whether trials wait for a verdict after each value of the monitor."""
        has_one_trial = len(self.seeds) * self.width == 1
        by_search = self.options.search and self.options.monitor and has_one_trial
        return self.options.prune or bool(by_search)

    @property
    def mode(self) -> Mode:
        return self.options.mode or "min"

    @property
    def out(self) -> Path | None:
        return None if self.options.out is None else Path(self.options.out).expanduser().absolute()


def make_plan(options: Options) -> Plan:
    seeds, over = space.check_seeds(options.seeds), check_over(options.over)
    _check_choosing(options, seeds)
    trials, folds, candidates, baseline = [], [], [], None
    if options.search is None:
        trials = space.expand(options.grid, options.configs, seeds)
        if over or options.race or options.prune or options.confirm or options.baseline is not None:
            candidates = group(trials, over)
    else:
        folds = space.beside_search(options.grid, over)
        _check_search(options, folds[0], over)
    if options.baseline is not None:
        baseline = find_baseline(options, candidates, folds, seeds, over)
        if not any(baseline is candidate for candidate in candidates):
            candidates.append(baseline)
            trials += baseline.trials
    if isinstance(options.fn, Command):
        _check_command(options.fn, options.search, [trial.params for trial in trials], folds)
    plan = Plan(
        options,
        find_backend(options),
        trials,
        seeds,
        folds,
        baseline=baseline.id if baseline else None,
        over=over,
        candidates=candidates,
    )
    if options.confirm:
        space.check_size(plan.size)
    return plan


def check_proposed(names: Collection[str], constants: Collection[str]) -> None:
    if both := [name for name in constants if name in names]:
        raise ArgumentError(f"{both[0]!r} is in both grid and search. Keep it in one of them.")


def _check_command(
    command: Command,
    search: Search | None,
    configs: list[dict[str, Any]],
    folds: list[dict[str, Any]],
) -> None:
    if search is None:
        command.check_configs(configs)
        return
    given = dict.fromkeys(name for params in (*folds, *configs) for name in params)
    command.check([*(search.names or ()), *given], complete=search.names is not None)


def _check_choosing(options: Options, seeds: list[int]) -> None:
    if options.race and len(seeds) < 2:
        raise ArgumentError(
            "race decides who gets more seeds, so it needs several, such as seeds=range(5). To "
            "end poor trials early with one seed, pass prune=True."
        )
    if options.prune and options.monitor is None:
        raise ArgumentError(
            "prune compares learning curves, so it needs a monitor and a mode, such as "
            "monitor='val_loss', mode='min'."
        )


def _check_search(options: Options, constants: dict[str, Any], over: list[str]) -> None:
    search = options.search
    if not isinstance(search, Search):
        raise ArgumentError(f"search must be an OptunaSearch, not a {type(search).__name__}.")
    if options.configs is not None:
        raise ArgumentError("Pass search or configs, not both: a search makes the configurations.")
    if missing := [name for name in over if name not in constants]:
        raise ArgumentError(
            f"over names {missing[0]!r}, which is no parameter of grid. Beside a search, list its "
            f"values there, as in grid={{{missing[0]!r}: [0, 1, 2]}}."
        )
    check_proposed(search.names or (), constants)
    search.check(options.mode or "min")
