"""Expand a grid, configurations and seeds into trials."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from lightning_qdaq import checks
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.outcomes import Mode, TrialResult
from lightning_qdaq.store.events import Subject
from lightning_qdaq.store.identity import (
    canonical,
    config_id,
    encode_params,
    trial_id,
    without_numpy,
)
from lightning_qdaq.text import show_params

AUTO_SEEDS = 30
MAX_TRIALS = 1_000_000
MAX_SEED = 2**32 - 1  # NumPy's limit.


@dataclass(frozen=True, slots=True)
class TrialSpec:
    """A trial to run.

    Attributes:
        function: Replaces the sweep's, as each job's does.
        confirms: Whether it checks the ranking afterwards, and so has no part in it.
        settings: Texts that count as this trial's own code, by the name that a message gives them.
        evaluates: For an evaluation, the weights that it is given.
        checkpoint: Where those are.
    """

    id: str
    config_id: str
    name: str
    params: dict[str, Any]
    seed: int
    function: Callable[..., object] | None = None
    confirms: bool = False
    settings: Mapping[str, str] | None = None
    evaluates: Subject | None = None
    checkpoint: Path | None = None

    def confirming(self, seed: int) -> TrialSpec:
        """Return the trial that confirms this one's configuration on ``seed``."""
        name = f"{self.name.rpartition('seed=')[0]}seed={seed}"
        key = trial_id(encode_params(self.params), seed)
        return replace(self, id=key, name=name, seed=seed, confirms=True)


@runtime_checkable
class Search(Protocol):
    """Proposes parameters as results arrive. A ``key`` names one proposal of one sweep for good."""

    n_trials: int

    @property
    def names(self) -> Collection[str] | None:
        """The parameters that it proposes, if they are the same each time."""

    def check(self, mode: Mode) -> None:
        """Refuse to rank by ``mode`` if the search ranks the other way."""

    def for_group(self, params: Mapping[str, Any]) -> Search:
        """Return a search of its own for the group that has these values of ``by``."""

    def begin(self, mode: Mode, monitor: str | None, *, default_pruner: bool) -> None:
        """Called once per sweep, before anything below.

        Without ``default_pruner``, it prunes only by a rule that the user has given it.
        """

    def ask(self, key: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Make a new proposal. Return what was drawn, and the parameters that follow from it."""

    def discard(self, key: str) -> None:
        """The proposal could not be made, or was refused. Its key will be used for another."""

    def restore(self, key: str, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """Take up an earlier call's proposal, as the journal shows it. Return its parameters."""

    def should_prune(self, key: str, values: Sequence[float]) -> bool:
        """Whether to end the proposal's first trial, whose monitor has had ``values`` so far."""

    def tell(self, key: str, trials: Sequence[TrialResult]) -> None:
        """Learn how the trials that stand for the proposal have ended. Called once."""


def make_trials(
    params: Mapping[str, Any], seeds: Sequence[int], shown: Collection[str]
) -> list[TrialSpec]:
    """Return one configuration's trials, named after the parameters in ``shown``."""
    encoded = encode_params(params)
    own = without_numpy(dict(params))
    config = config_id(encoded)
    label = show_params({name: value for name, value in own.items() if name in shown})
    return [
        TrialSpec(trial_id(encoded, seed), config, f"{label} seed={seed}".lstrip(), own, seed)
        for seed in seeds
    ]


def expand(grid: object, configs: object, seeds: Sequence[int]) -> list[TrialSpec]:
    """Return a trial for each of ``configs``, each combination of each grid, and each seed."""
    grids, bases = _grids(grid), _configs(configs)
    in_grids = set(names_of(grids))
    for name in names_of(bases):
        if name in in_grids:
            raise ArgumentError(f"{name!r} is in both grid and configs. Keep it in one of them.")
    check_size(len(bases) * sum(map(_size, grids)) * len(seeds))

    shown = _telling_names(grids, bases)
    trials: dict[str, TrialSpec] = {}
    for base, axes in itertools.product(bases, grids):
        for values in _combinations(axes):
            for trial in make_trials(base | values, seeds, shown):
                if trial.id in trials:
                    twice = show_params(trial.params) or "with no parameters"
                    raise ArgumentError(
                        f"The trial {twice} is given twice. To repeat it, add seeds."
                    )
                trials[trial.id] = trial
    return list(trials.values())


def beside_search(grid: object, may_vary: Collection[str]) -> list[dict[str, Any]]:
    """Return what a grid adds to the proposals of a search.

    That is its constants, once for each combination of the parameters in ``may_vary``.
    """
    axes, *others = _grids(grid)
    if others:
        raise ArgumentError(
            "Beside a search, grid cannot be a list of grids. For conditions, give the search a "
            "function as its space."
        )
    for name, values in axes.items():
        if len(values) > 1 and name not in may_vary:
            raise ArgumentError(
                f"Beside a search, grid can hold only constants. Move {name!r} to its space, or "
                "name it in over or by."
            )
    return [trial.params for trial in expand(axes, None, [0])]


def check_size(count: int) -> None:
    if count > MAX_TRIALS:
        raise ArgumentError(f"This sweep has {count:,} trials, and the limit is {MAX_TRIALS:,}.")


def names_of(configs: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the parameters that any of ``configs`` has, in the order first seen."""
    return list(dict.fromkeys(name for params in configs for name in params))


def varying(configs: Sequence[Mapping[str, Any]]) -> set[str]:
    """Return the parameters that not all of ``configs`` have, or not with one value."""

    def pairs(params: Mapping[str, Any]) -> set[tuple[str, str]]:
        return {(name, canonical(value)) for name, value in encode_params(params).items()}

    first = pairs(configs[0])
    return {name for params in configs[1:] for name, _ in first ^ pairs(params)}


def check_seeds(seeds: object) -> list[int]:
    if isinstance(seeds, str) and seeds == "auto":
        return list(range(AUTO_SEEDS))
    if isinstance(seeds, str | Mapping) or not isinstance(seeds, Iterable):
        raise ArgumentError(
            f"seeds must list the seeds, such as [0, 1, 2] or range(3), or be 'auto', "
            f"not {seeds!r}."
        )
    listed = [
        checks.whole_number("Each of seeds", seed, 0)
        for seed in itertools.islice(seeds, MAX_TRIALS + 1)
    ]
    if not listed:
        raise ArgumentError("seeds is empty, so no trial would run.")
    if max(listed) > MAX_SEED:
        raise ArgumentError(f"The seed {max(listed)} is too large: the limit is {MAX_SEED}.")
    if len(set(listed)) < len(listed):
        raise ArgumentError("seeds lists a seed twice, which would run the same trial twice.")
    return listed


def _telling_names(
    grids: Sequence[Mapping[str, Sequence[Any]]], bases: Sequence[Mapping[str, Any]]
) -> set[str]:
    """Return the parameters that tell the trials apart, or all of them if none does."""
    names = {name for axes in grids for name, values in axes.items() if len(values) > 1}
    names |= varying(bases)
    names |= varying([next(_combinations(axes)) for axes in grids])
    return names or set(names_of([*grids, bases[0]]))


def _grids(grid: object) -> list[dict[str, Sequence[Any]]]:
    if grid is None:
        return [{}]
    listed: Sequence[Any] = grid if isinstance(grid, list | tuple) else [grid]
    if not listed:
        raise ArgumentError("grid is an empty list, so no trial would run.")
    for each in listed:
        if not isinstance(each, Mapping):
            raise ArgumentError(
                "grid must map names to values, or be a list of such grids, but it "
                f"{'is' if each is grid else 'holds'} a {type(each).__name__}."
            )
    return [{check_name(name): _axis(name, v) for name, v in each.items()} for each in listed]


def _size(axes: Mapping[str, Sequence[Any]]) -> int:
    return math.prod(map(len, axes.values()))


def _combinations(axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _axis(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, tuple | set | frozenset):
        raise ArgumentError(
            f"grid[{name!r}] is a {type(values).__name__}, which is ambiguous. Write "
            f"{list(values)!r} to try each value, or [{values!r}] to pass it whole."
        )
    if isinstance(values, Iterator | MappingView):
        raise ArgumentError(
            f"grid[{name!r}] is a {type(values).__name__}, which is ambiguous. Write list(values) "
            "to try each value, or [list(values)] to pass them whole."
        )
    if getattr(values, "ndim", None) == 1 and not isinstance(values, type):
        values = values.tolist()
    if not isinstance(values, list | range):
        return [values]
    if not values:
        raise ArgumentError(f"grid[{name!r}] is empty, so no trial would run.")
    if isinstance(values, range) and values[sys.maxsize :]:  # Too long even for len().
        raise ArgumentError(f"grid[{name!r}] has more values than the limit of {MAX_TRIALS:,}.")
    return values


def _configs(configs: object) -> list[dict[str, Any]]:
    if configs is None:
        return [{}]
    expected = "configs must be a list of dicts, such as [{'lr': 0.1}, {'lr': 0.01}]."
    if not isinstance(configs, Iterable) or isinstance(configs, str | Mapping):
        raise ArgumentError(expected)
    listed = list(configs)
    if not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentError(expected)
    if not listed:
        raise ArgumentError("configs is empty, so no trial would run.")
    return [{check_name(name): value for name, value in config.items()} for config in listed]


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"A parameter's name must be a string that is not empty, not {name!r}.")
    return name
