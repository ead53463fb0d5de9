"""Find the row that ``baseline`` means, or make a new one for it."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.store.rows import matching, rows_with
from lightning_qdaq.sweep.planning.candidates import (
    Candidate,
    Params,
    make_candidate,
    only,
    without,
)
from lightning_qdaq.sweep.planning.space import check_name, names_of, varying
from lightning_qdaq.text import printable, show_params


def check_baseline(baseline: object, over: Collection[str]) -> dict[str, Any]:
    """Return the option ``baseline`` as a dict of parameters."""
    if not isinstance(baseline, Mapping):
        raise ArgumentError(
            f"baseline must be a dict of parameters, such as {{'lr': 0.1}}, not {baseline!r}."
        )
    for name in baseline:
        if check_name(name) in over:
            raise ArgumentError(
                f"baseline names {name!r}, but every row is a mean over that. Leave it out."
            )
    return dict(baseline)


def fitting_groups(
    baseline: Params,
    groups: Sequence[Params],
    names: Sequence[Collection[str]],
    by: Collection[str],
) -> list[bool]:
    """Return whether the baseline holds in each group.

    It does unless it has another value of ``by``, or names a parameter that only other groups have.

    Args:
        groups: Each group's values of ``by``.
        names: The parameters that each group has.
    """
    agreeing = set(matching(only(baseline, by), range(len(groups)), groups.__getitem__))
    anywhere = set().union(*names)
    fits = []
    for index, own_names in enumerate(names):
        is_foreign = any(name in anywhere and name not in own_names for name in baseline)
        fits.append(index in agreeing and not is_foreign)
    if not any(fits):
        raise ArgumentError(
            f"baseline={dict(baseline)!r} fits no group, such as {show_params(groups[0])}. A "
            "baseline is compared within a group: add its values to the grid, or take the "
            "parameter that sets it apart out of by."
        )
    return fits


def find_row(baseline: Params, candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the row that the baseline's parameters pick, if there is one."""
    found = rows_with(baseline, candidates, lambda candidate: candidate.params)
    if len(found) > 1:
        differing = ", ".join(sorted(varying([candidate.params for candidate in found])))
        raise ArgumentError(
            f"baseline={dict(baseline)!r} matches {len(found):,} rows, such as "
            f"{show_params(found[0].params)} and {show_params(found[1].params)}. "
            f"Say which, by its {printable(differing)}."
        )
    return found[0] if found else None


def add_to_grid(
    baseline: Params,
    candidates: Sequence[Candidate],
    seeds: Sequence[int],
    over: Sequence[str],
    by: Sequence[str],
) -> Candidate:
    """Return a new row for the baseline, which has the constants and the folds of the others."""
    rows = [candidate.params for candidate in candidates]
    constants = without(rows[0], varying(rows))
    varied = [name for name in names_of(rows) if name not in constants]
    needed = [name for name in varied if all(name in row for row in rows)]
    _check_new_row(baseline, constants, varied, needed)
    for name, value in baseline.items():
        others = [row[name] for row in rows if name in row]
        if isinstance(value, list) and any(type(other) is not list for other in others):
            raise ArgumentError(f"baseline is one row, so give {name!r} one value, not {value!r}.")
    folds = [only(trial.params, over) for trial in candidates[0].seeds[0]]
    params = {**baseline, **without(constants, baseline)}
    return make_candidate(params, folds, seeds, {*baseline, *over, *by})


def add_to_search(
    baseline: Params,
    proposed: Sequence[str],
    folds: Sequence[Params],
    seeds: Sequence[int],
    over: Sequence[str],
    by: Sequence[str],
) -> Candidate:
    """Return a row for the baseline beside a search, which proposes the parameters ``proposed``."""
    constants = without(folds[0], over)
    _check_new_row(baseline, constants, proposed, proposed)
    params = {**baseline, **without(constants, baseline)}
    return make_candidate(params, folds, seeds, {*baseline, *over, *by})


def _check_new_row(
    baseline: Params, constants: Params, varied: Sequence[str], needed: Sequence[str]
) -> None:
    """Refuse a new row that looks like a slip, rather than let its trials fail or mislead."""
    unnamed = [name for name in (*varied, *constants) if name not in baseline]
    for name in without(baseline, [*varied, *constants]):
        near = difflib.get_close_matches(name, unnamed, n=1, cutoff=0.8)
        if near:
            raise ArgumentError(
                f"baseline names {name!r}, which is no parameter. Did you mean {near[0]!r}?"
            )
    # One that changes a constant, such as the method, may well lack the others' parameters.
    shared = baseline.keys() & constants.keys()
    if varying([baseline, constants]) & shared:
        return
    for name in needed:
        if name not in baseline:
            raise ArgumentError(
                f"baseline={dict(baseline)!r} is no row of the sweep, and cannot be added without "
                f"a value for {name!r}. Give it one, or make it a grid of its own in a list of "
                "grids."
            )
