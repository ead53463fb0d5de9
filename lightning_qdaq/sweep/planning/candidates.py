"""A sweep's trials, arranged by the rows of its ranking."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.store.identity import encode_params
from lightning_qdaq.store.rows import part_key, row_key
from lightning_qdaq.sweep.planning.space import TrialSpec, make_trials
from lightning_qdaq.text import printable, show_params

Params = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Candidate:
    """One row of the ranking, with all the trials that it can get.

    Attributes:
        params: Without those of ``over``.
        seeds: For each seed, a trial per fold: per value of ``over``, or else one.
    """

    params: dict[str, Any]
    seeds: list[tuple[TrialSpec, ...]]

    @property
    def first(self) -> TrialSpec:
        return self.seeds[0][0]

    @property
    def id(self) -> str:
        return self.first.config_id

    @property
    def trials(self) -> list[TrialSpec]:
        return [trial for folds in self.seeds for trial in folds]

    def with_trials(self, by_id: Mapping[str, TrialSpec]) -> Candidate:
        """Return the row with each of its trials replaced by the one that has the same id."""
        seeds = [tuple(by_id[trial.id] for trial in folds) for folds in self.seeds]
        return Candidate(self.params, seeds)


def make_candidate(
    params: Params, folds: Sequence[Params], seeds: Sequence[int], shown: Collection[str]
) -> Candidate:
    """Return the row of ``params``, to which each of ``folds`` adds what ``params`` lacks."""
    configs = [{**params, **without(fold, params)} for fold in folds]
    by_fold = [make_trials(config, seeds, shown) for config in configs]
    return Candidate(dict(params), list(zip(*by_fold, strict=True)))


def make_candidates(trials: Sequence[TrialSpec], over: Sequence[str]) -> list[Candidate]:
    """Return the rows of ``trials``. All have their folds in one order."""
    configs: dict[str, list[TrialSpec]] = {}
    for trial in trials:
        configs.setdefault(trial.config_id, []).append(trial)

    rows: dict[str, dict[str, list[TrialSpec]]] = {}  # Each has the seeds of each of its folds.
    row_params: dict[str, dict[str, Any]] = {}
    folds: dict[str, dict[str, Any]] = {}
    for seeds in configs.values():
        params = seeds[0].params
        encoded = encode_params(params)
        key, fold_key = row_key(encoded, over), part_key(encoded, over)
        rows.setdefault(key, {})[fold_key] = seeds
        row_params.setdefault(key, without(params, over))
        folds.setdefault(fold_key, only(params, over))

    candidates = []
    for key, row in rows.items():
        for fold_key, fold in folds.items():
            if fold_key not in row:
                raise ArgumentError(
                    f"The row {show_params(row_params[key])} lacks "
                    f"{show_params(fold) or 'a trial'} that other rows have, so their means could "
                    "not be compared. Give every row the same values of "
                    f"{printable(', '.join(over))}."
                )
        by_fold = [row[fold_key] for fold_key in folds]
        candidates.append(Candidate(row_params[key], list(zip(*by_fold, strict=True))))
    return candidates


def group_key(params: Params, by: Collection[str]) -> str:
    """Return what identifies the group of a configuration."""
    return part_key(encode_params(only(params, by)), by)


def only(params: Params, names: Collection[str]) -> dict[str, Any]:
    return {name: params[name] for name in names if name in params}


def without(params: Params, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name not in names}
