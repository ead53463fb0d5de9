"""Work out a sweep's trials and its backend, before anything is started or written.

This is the only module of the three that reads ``Options``: ``space`` and ``candidates`` are given
plain values.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.backends.base import Backend
from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.command.command import Command
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.objective import Objective
from lightning_qdaq.options import Options
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.sweep.planning import baselines, space
from lightning_qdaq.sweep.planning.candidates import Candidate, group_key, make_candidates, only
from lightning_qdaq.sweep.planning.space import Search, TrialSpec
from lightning_qdaq.text import printable, show_params


@dataclass(frozen=True)
class Plan:
    """A sweep whose arguments are sound, or one group of it.

    A strategy runs one contest, and is given the plan of that contest: the sweep's own, or under
    ``by`` one of ``groups``.

    Attributes:
        trials: All that may run, but for a search's proposals and the confirmation.
        folds: Under a search, what is added to a proposal: constants, with each value of ``over``.
        baseline: The id of the baseline's configuration; of one of them under ``over``.
        candidates: ``trials`` by the rows of the ranking, if the contest chooses among them.
        search: The contest's own search.
        max_trials: The most that the contest may cost. A group has its share of the sweep's limit.
        by: The parameters whose values make the groups.
        groups: Under ``by``, a plan for each group. They have the candidates, folds and baselines.
        group: What identifies this group in the folder. It is empty for a whole sweep.
        group_params: This group's values of ``by``.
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
    search: Search | None = None
    max_trials: float | None = None
    by: list[str] = field(default_factory=list)
    groups: list[Plan] = field(default_factory=list)
    group: str = ""
    group_params: dict[str, Any] = field(default_factory=dict)

    @property
    def contests(self) -> list[Plan]:
        """The plan of each group, or else this one."""
        return self.groups or [self]

    @property
    def baselines(self) -> list[str]:
        """The ``baseline`` of each contest that has one."""
        return [contest.baseline for contest in self.contests if contest.baseline]

    @property
    def constants(self) -> dict[str, Any]:
        """What the grid adds to a search's proposals."""
        return self.folds[0] if self.folds else {}

    @property
    def width(self) -> int:
        """How many trials make up one seed of a row."""
        if self.candidates:
            return len(self.candidates[0].seeds[0])
        return max(len(self.folds), 1)

    @property
    def size(self) -> int:
        """The most trials that can run."""
        if self.groups:
            return sum(group.size for group in self.groups)
        confirmed_rows = 2 if self.baseline else 1
        return self.ranking_size + self.options.confirm * confirmed_rows * self.width

    @property
    def ranking_size(self) -> int:
        """The most trials that the contest can run before its confirmation."""
        proposals = self.search.n_trials if self.search else 0
        return len(self.trials) + proposals * len(self.seeds) * self.width

    @property
    def prunes(self) -> bool:
        """Whether trials wait for a verdict after each value of the monitor."""
        if self.groups:
            return any(group.prunes for group in self.groups)
        has_one_trial = len(self.seeds) * self.width == 1
        search_prunes = bool(self.search and self.options.monitor and has_one_trial)
        return self.options.prune or search_prunes

    @property
    def objective(self) -> Objective:
        return self.options.objective

    @property
    def mode(self) -> Mode:
        """The direction, for a sweep that cannot do without one."""
        return self.objective.require_direction("This sweep")

    @property
    def out(self) -> Path | None:
        if self.options.out is None:
            return None
        return Path(self.options.out).expanduser().absolute()

    def with_trials(self, by_id: Mapping[str, TrialSpec]) -> Plan:
        """Return the plan with each of its trials replaced by the one that has the same id."""
        return replace(
            self,
            trials=[by_id[trial.id] for trial in self.trials],
            candidates=[candidate.with_trials(by_id) for candidate in self.candidates],
            groups=[group.with_trials(by_id) for group in self.groups],
        )

    def limited(self, max_trials: float | None) -> Plan:
        """Return the plan under a limit of cost, of which each group gets an equal share.

        A group that cannot use its share even if all its trials run leaves the rest to the others.
        The shares depend on no score, so no group gains by running first.
        """
        if max_trials is None or not self.groups:
            return replace(self, max_trials=max_trials)
        shares = fair_shares(max_trials, [group.ranking_size for group in self.groups])
        if min(shares) < 1:
            raise ArgumentError(
                f"max_trials={max_trials} is less than one trial for each of the "
                f"{len(self.groups):,} groups. It is the limit for all of them together."
            )
        groups = [group.limited(share) for group, share in zip(self.groups, shares, strict=True)]
        return replace(self, max_trials=max_trials, groups=groups)


def make_plan(options: Options) -> Plan:
    """Check the options against each other, and return the plan that follows from them."""
    seeds = space.check_seeds(options.seeds)
    over = checks.parameter_names("over", options.over)
    by = checks.parameter_names("by", options.by)
    _check_choosing(options, seeds)
    checks.apart(by, over)

    trials: list[TrialSpec] = []
    folds: list[dict[str, Any]] = []
    if options.search is None:
        trials = space.expand(options.grid, options.configs, seeds)
        known = space.names_of([trial.params for trial in trials])
        checks.known_parameters("over", over, known)
        checks.known_parameters("by", by, known)
    else:
        folds = space.beside_search(options.grid, [*by, *over])
        _check_search(options, folds[0], by, over)

    backend = find_backend(options)
    plan = Plan(options, backend, trials, seeds, folds, over=over, search=options.search, by=by)
    baseline = None
    if options.baseline is not None:
        baseline = baselines.check_baseline(options.baseline, over)
    plan = _as_study(plan, baseline) if by else _as_contest(plan, baseline)

    if isinstance(options.fn, Command):
        _check_command(options.fn, options.search, [trial.params for trial in plan.trials], folds)
    if options.confirm:
        space.check_size(plan.size)
    return plan.limited(options.max_trials)


def fair_shares(total: float, needs: Sequence[float]) -> list[float]:
    """Divide ``total`` equally, but give nobody more than they need."""
    shares = [0.0] * len(needs)
    smallest_first = sorted(range(len(needs)), key=lambda index: needs[index])
    for served, index in enumerate(smallest_first):
        shares[index] = min(needs[index], total / (len(needs) - served))
        total -= shares[index]
    # Equal shares must not differ by a rounding error, which could cost one group a whole trial.
    return [round(share, 6) for share in shares]


def check_proposed(names: Collection[str], constants: Collection[str]) -> None:
    """Refuse a parameter that both the search and the grid give."""
    for name in constants:
        if name in names:
            raise ArgumentError(f"{name!r} is in both grid and search. Keep it in one of them.")


def _as_contest(plan: Plan, baseline: dict[str, Any] | None) -> Plan:
    """Return the plan with its rows, and with the baseline among them."""
    options = plan.options
    chooses = plan.over or options.race or options.prune or options.confirm
    candidates = []
    if chooses or baseline is not None or options.max_trials is not None:
        candidates = make_candidates(plan.trials, plan.over)
    if baseline is None:
        return replace(plan, candidates=candidates)

    row = baselines.find_row(baseline, candidates)
    if row is not None:
        return replace(plan, candidates=candidates, baseline=row.id)
    if plan.search is None:
        row = baselines.add_to_grid(baseline, candidates, plan.seeds, plan.over, plan.by)
    else:
        proposed = list(plan.search.names or ())
        row = baselines.add_to_search(
            baseline, proposed, plan.folds, plan.seeds, plan.over, plan.by
        )
    trials = [*plan.trials, *row.trials]
    return replace(plan, trials=trials, candidates=[*candidates, row], baseline=row.id)


def _as_study(plan: Plan, baseline: dict[str, Any] | None) -> Plan:
    """Return the plan with a contest for each group."""
    groups = _split(plan)
    fits = [False] * len(groups)
    if baseline is not None:
        names = [_parameter_names(group) for group in groups]
        fits = baselines.fitting_groups(baseline, [g.group_params for g in groups], names, plan.by)

    contests = []
    for group, has_baseline in zip(groups, fits, strict=True):
        own_baseline = None
        if baseline is not None and has_baseline:
            own_baseline = baseline | group.group_params
        try:
            contests.append(_as_contest(group, own_baseline))
        except ArgumentError as error:
            raise ArgumentError(
                f"In the group {show_params(group.group_params)}: {error}"
            ) from None

    trials = {trial.id: trial for trial in plan.trials}
    for contest in contests:
        trials.update({trial.id: trial for trial in contest.trials})
    return replace(plan, trials=list(trials.values()), groups=contests)


def _split(plan: Plan) -> list[Plan]:
    """Return a plan for each combination of the values of ``by``, in the order of the grid."""
    groups: dict[str, Plan] = {}

    def group_of(params: Mapping[str, Any]) -> Plan:
        key = group_key(params, plan.by)
        if key not in groups:
            values = only(params, plan.by)
            search = plan.search.for_group(values) if plan.search else None
            groups[key] = replace(
                plan, trials=[], folds=[], search=search, group=key, group_params=values
            )
        return groups[key]

    for trial in plan.trials:
        group_of(trial.params).trials.append(trial)
    for fold in plan.folds:
        group_of(fold).folds.append(fold)
    return list(groups.values())


def _parameter_names(group: Plan) -> list[str]:
    return space.names_of([*group.folds, *(trial.params for trial in group.trials)])


def _check_command(
    command: Command,
    search: Search | None,
    configs: list[dict[str, Any]],
    folds: list[dict[str, Any]],
) -> None:
    if search is None:
        command.check_configs(configs)
        return
    given = space.names_of([*folds, *configs])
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
    for name in options.needing_direction():
        if name != "search":  # That is checked once it is known to be one.
            options.objective.require_direction(name)


def _check_search(
    options: Options, constants: dict[str, Any], by: list[str], over: list[str]
) -> None:
    search = options.search
    if not isinstance(search, Search):
        raise ArgumentError(f"search must be an OptunaSearch, not a {type(search).__name__}.")
    if options.configs is not None:
        raise ArgumentError("Pass search or configs, not both: a search makes the configurations.")
    for option, names in (("over", over), ("by", by)):
        for name in names:
            if name not in constants:
                raise ArgumentError(
                    printable(
                        f"{option} names {name!r}, which is no parameter of grid. Beside a search, "
                        f"list its values there, as in grid={{{name!r}: [0, 1, 2]}}."
                    )
                )
    check_proposed(search.names or (), constants)
    search.check(options.objective.require_direction("search"))
