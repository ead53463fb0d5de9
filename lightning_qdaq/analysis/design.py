"""What a folder knows of its trials beyond each one's own record."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_qdaq.analysis.bound import Standard
from lightning_qdaq.outcomes import TrialResult

# The folder that stands for its code, if merged folders differ in theirs, and its id.
Config = tuple[str | None, str]


@dataclass(frozen=True)
class Design:
    """How a sweep was set up, and what it decided.

    Attributes:
        over: The parameters that rows leave out.
        dropped: Why a configuration got no more seeds.
        standard: How much evidence a lead takes.
        ran_ahead: The ids of the trials whose scores the race did not need.
        encoded: The stored form of each configuration's parameters, by its id. Two classes of one
            name look alike once loaded, but differ here.
        codes: For each trial's folder, the sweep that stands for its code. Empty if all have one.
        warnings: Doubts that belong to no single trial.
        confirming: The trials that ran on new seeds after the ranking.
        confirmed: In the design of those trials: the ranking's configurations, best first.
    """

    baseline: Config | None = None
    over: tuple[str, ...] = ()
    dropped: Mapping[Config, str] = field(default_factory=dict)
    standard: Standard = field(default_factory=Standard)
    ran_ahead: Collection[str] = frozenset()
    encoded: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    codes: Mapping[Path | None, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    confirming: tuple[TrialResult, ...] = ()
    confirmed: tuple[Config, ...] = ()

    def config(self, trial: TrialResult) -> Config:
        return self.codes.get(trial.dir) if self.codes else None, trial.config_id
