"""A sweep's trials as groups, each of which is a contest of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.analysis.comparison import describe_confirmation
from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.doubts import ranking_doubts, trial_doubts
from lightning_qdaq.analysis.labels import some
from lightning_qdaq.analysis.ranking import Row, rank
from lightning_qdaq.analysis.readings import score_name
from lightning_qdaq.analysis.verdict import Verdict
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.redaction import redact_values
from lightning_qdaq.store.rows import matching, part_key
from lightning_qdaq.text import printable, show_params


@dataclass(frozen=True, eq=False)
class Group:
    """Trials that are ranked against each other. A sweep without ``by`` is one group.

    Attributes:
        params: Its values of ``by``.
        design: The sweep's, with only this group's baseline and confirming trials.
    """

    params: dict[str, Any]
    trials: Sequence[TrialResult]
    design: Design
    objective: Objective

    @property
    def name(self) -> str:
        return show_params(self.params) or f"no {' or '.join(self.design.by)}"

    @property
    def as_arguments(self) -> str:
        """The arguments of ``where`` that pick it."""
        params = redact_values(self.params)
        if all(name.isidentifier() for name in params):
            return ", ".join(f"{name}={value!r}" for name, value in params.items())
        return repr(params)

    @cached_property
    def rows(self) -> list[Row]:
        """The ranking, best first."""
        return rank(self.trials, self.objective.mode, self.design)

    @cached_property
    def score_name(self) -> str:
        return score_name(self.trials, self.objective.monitor)

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict.of(self.rows, self.score_name)

    @cached_property
    def confirmation(self) -> Group:
        """The trials that ran on new seeds, as a group that knows the order of this ranking."""
        order = []
        if self.design.confirming:
            order = [self.design.config(trial) for row in self.rows for trial in row.trials]
        design = self.design.of_confirmation(list(dict.fromkeys(order)))
        return Group(self.params, self.design.confirming, design, self.objective)

    @cached_property
    def confirmation_sentence(self) -> str | None:
        """What the new seeds have shown, if any has completed."""
        fresh = self.confirmation
        described = describe_confirmation(fresh.rows, fresh.design, fresh.score_name)
        return str(described) if described else None


@dataclass(frozen=True, eq=False)
class Study:
    """The trials of a sweep with all that is needed to rank them, as one or several groups."""

    trials: Sequence[TrialResult]
    design: Design
    objective: Objective

    @cached_property
    def groups(self) -> list[Group]:
        """In the order first seen. There is always at least one."""
        return _split(self.trials, self.design, self.objective)

    @property
    def is_ranked(self) -> bool:
        has_score = any(trial.score is not None for trial in self.trials)
        return has_score and self.objective.has_direction

    @property
    def has_winner(self) -> bool:
        return any(row.leads for group in self.groups for row in group.rows[:1])

    @property
    def table_sides(self) -> tuple[Sequence[str], Sequence[str]]:
        """The rows and columns of its table, unless told otherwise: the last of ``by`` across."""
        by = self.design.by
        return (by[:-1], by[-1:]) if len(by) > 1 else (by, ())

    @cached_property
    def doubts(self) -> list[str]:
        """The warnings about the trials, and then those about each group's ranking."""
        texts = trial_doubts(self.trials, self.design)
        for group in self.groups:
            texts += [self.about(group, text) for text in ranking_doubts(group.rows, group.design)]
        return texts

    @property
    def verdict_lines(self) -> list[str]:
        """Each group's verdict. A confirmation has none: its winner was chosen on other seeds."""
        if not self.is_ranked or self.design.confirmed:
            return []
        return [self.about(group, str(group.verdict)) for group in self.groups]

    def about(self, group: Group, text: str) -> str:
        """Return a sentence about one group, after its name if there are others."""
        return f"[{group.name}] {text}" if len(self.groups) > 1 else text

    def parameter_names(self, option: str, value: object) -> list[str]:
        """Return the names in an argument, each of which must be a parameter of some trial."""
        names = checks.parameter_names(option, value)
        known = dict.fromkeys(name for trial in self.trials for name in trial.params)
        checks.known_parameters(option, names, known)
        return names

    def averaged_over(self, over: Sequence[str]) -> Study:
        """Return the study with another ``over``. A parameter in there no longer makes groups."""
        by = tuple(name for name in self.design.by if name not in over)
        return Study(self.trials, replace(self.design, over=tuple(over), by=by), self.objective)

    def where(self, wanted: Mapping[str, Any]) -> Study:
        """Return the part whose trials, confirming ones too, have the parameters ``wanted``."""
        self.parameter_names("where", list(wanted))
        everyone = [*self.trials, *self.design.confirming]
        configs = {trial.config_id: trial.params for trial in everyone}
        chosen = set(configs)
        for name, value in wanted.items():
            found = matching({name: value}, configs, configs.__getitem__)
            if not found:
                values = [show_params({name: p[name]}) for p in configs.values() if name in p]
                known = some(list(dict.fromkeys(values)), ", ", most=10)
                raise ArgumentError(printable(f"No trial has {name}={value!r}. They have {known}."))
            chosen.intersection_update(found)
        trials = [trial for trial in self.trials if trial.config_id in chosen]
        if wanted and not trials:
            raise ArgumentError(f"No trial has all of {show_params(wanted)}.")
        confirming = tuple(trial for trial in self.design.confirming if trial.config_id in chosen)
        baselines = frozenset(config for config in self.design.baselines if config[1] in chosen)
        design = replace(self.design, confirming=confirming, baselines=baselines)
        return Study(trials, design, self.objective)


def _split(trials: Sequence[TrialResult], design: Design, objective: Objective) -> list[Group]:
    """Return the groups that ``design.by`` makes of the trials, in the order first seen."""
    if not design.by or not trials:
        return [Group({}, trials, design, objective)]

    confirming = partition(design.confirming, design, design.by)
    places = {config: place for place, config in enumerate(design.confirmed)}
    groups = []
    for key, members in partition(trials, design, design.by).items():
        configs = {design.config(trial) for trial in members}
        own_design = replace(
            design,
            baselines=frozenset(config for config in configs if config in design.baselines),
            confirming=tuple(confirming.get(key, ())),
            confirmed=tuple(sorted((c for c in configs if c in places), key=places.__getitem__)),
        )
        groups.append(Group(values_of(members[0], design.by), members, own_design, objective))
    return groups


def partition(
    trials: Iterable[TrialResult], design: Design, names: Sequence[str]
) -> dict[str, list[TrialResult]]:
    """Return the trials by their values of the parameters ``names``, in the order first seen."""
    parts: dict[str, list[TrialResult]] = defaultdict(list)
    keys: dict[str, str] = {}  # All seeds of a configuration share one.
    for trial in trials:
        if trial.config_id not in keys:
            keys[trial.config_id] = key_of(trial, design, names)
        parts[keys[trial.config_id]].append(trial)
    return dict(parts)


def key_of(trial: TrialResult, design: Design, names: Sequence[str]) -> str:
    """Return a key that trials share if they have the same values of the parameters ``names``."""
    return part_key(design.stored_params(trial), names)


def values_of(trial: TrialResult, names: Sequence[str]) -> dict[str, Any]:
    return {name: trial.params[name] for name in names if name in trial.params}
