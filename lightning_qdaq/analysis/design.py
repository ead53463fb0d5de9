"""What a folder knows of its trials beyond each one's own record."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_qdaq.analysis.statistics.bound import Standard
from lightning_qdaq.outcomes import TrialResult

# The folder that stands for its code, if merged folders differ in theirs, and its id.
Config = tuple[str | None, str]


@dataclass(frozen=True)
class Design:
    """How a sweep was set up, and what it decided.

    Attributes:
        baselines: The configuration to compare with; under ``by``, one for each group that has one.
        over: The parameters that rows leave out.
        by: The parameters whose values make the groups.
        dropped: Why a configuration got no more seeds.
        standard: How much evidence a lead takes.
        ran_ahead: The ids of the trials whose scores the race did not need.
        encoded: The stored form of each configuration's parameters, by its id. Two classes of one
            name look alike once loaded, but differ here.
        codes: For each trial's folder, the sweep that stands for its code. Empty if all have one.
        roots: The folders of the sweeps that the trials come from.
        warnings: Doubts that belong to no single trial.
        confirming: The trials that ran on new seeds after the ranking.
        confirmed: In the design of those trials: the ranking's configurations, best first.
    """

    baselines: frozenset[Config] = frozenset()
    over: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    dropped: Mapping[Config, str] = field(default_factory=dict)
    standard: Standard = field(default_factory=Standard)
    ran_ahead: Collection[str] = frozenset()
    encoded: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    codes: Mapping[Path | None, str] = field(default_factory=dict)
    roots: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()
    confirming: tuple[TrialResult, ...] = ()
    confirmed: tuple[Config, ...] = ()

    def config(self, trial: TrialResult) -> Config:
        return self.codes.get(trial.dir) if self.codes else None, trial.config_id

    def stored_params(self, trial: TrialResult) -> Mapping[str, Any]:
        """Return the trial's parameters in a form that is equal only for equal values."""
        stored = self.encoded.get(trial.config_id)
        return stored or {name: repr(value) for name, value in trial.params.items()}

    def root_of(self, trial: TrialResult) -> Path | None:
        """Return the folder of the sweep that ran the trial."""
        if trial.dir is None or len(self.roots) == 1:
            return self.roots[0] if trial.dir else None
        holders = [root for root in self.roots if trial.dir.is_relative_to(root)]
        return max(holders, key=lambda root: len(root.parts), default=None)

    def of_confirmation(self, ranking: Sequence[Config]) -> Design:
        """Return the design of the confirming trials, given the ranking's configurations."""
        return replace(
            self,
            dropped={},
            standard=Standard(),
            ran_ahead=(),
            warnings=(),
            confirming=(),
            confirmed=tuple(ranking),
        )
