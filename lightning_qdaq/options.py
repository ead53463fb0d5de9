"""The arguments of ``run_sweep``: each with its type, default, check and description.

The function's signature and docstring and the keys of a sweep file follow from ``Options``.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from lightning_qdaq import checks
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.objective import Objective, ScoreRule, check_score_rule
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.trial import Trial

Check = Callable[[str, Any], object]
_MOST_PACKED = 4
_MOST_SHARING = 1024
# Those whose values are words of ours, and so are taken in any letter case.
_WORDS = (
    "seeds",
    "devices",
    "trials_per_device",
    "mode",
    "score",
    "on_failure",
    "on_change",
    "backend",
)


def _option(default: object, doc: str, check: Check | None = None) -> Any:
    """``check`` is given the name and the value, unless that and the default are both ``None``.

    An option with no check here is checked by the part that interprets it.
    """
    return field(default=default, metadata={"doc": doc, "check": check})


def _at_least(least: int) -> Check:
    return partial(checks.whole_number, least=least)


def _between(least: int, most: int) -> Check:
    return partial(checks.whole_number, least=least, most=most)


def _one_of(*choices: str) -> Check:
    return partial(checks.one_of, choices=choices)


def _count_or_auto(name: str, value: object) -> None:
    if isinstance(value, str):
        if value != "auto":
            raise ArgumentError(f"{name} must be a whole number or 'auto', not {value!r}.")
    else:
        checks.whole_number(name, value, 1, _MOST_SHARING)


@dataclass(frozen=True)
class Options:
    fn: Callable[[Trial], object] = field(
        metadata={
            "doc": "Any callable, or a ``Command``. It runs in a fresh, seeded process, and may "
            "return a number (its score), a dict of metrics or nothing.",
            "check": partial(checks.function_of, argument="the trial"),
        }
    )
    grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = _option(
        None,
        "Name to values, or a list of such grids. Lists, ranges and 1-D arrays are axes; anything "
        "else is a constant.",
    )
    _: KW_ONLY
    configs: Iterable[Mapping[str, Any]] | None = _option(
        None, "Parameter dicts, each of which is crossed with ``grid``."
    )
    search: Any = _option(None, "An ``OptunaSearch``, which proposes parameters as results arrive.")
    seeds: Iterable[int] | Literal["auto"] = _option(
        (0,),
        'Every configuration runs once per seed. ``"auto"`` is a race over the seeds 0 to 29, '
        "which ends when the winner is known to within ``margin``.",
    )
    over: str | Sequence[str] | None = _option(
        None, "Parameters, such as a fold, over whose values a seed's score is the mean."
    )
    by: str | Sequence[str] | None = _option(
        None,
        "Parameters, such as a method and a data set. Each combination of their values is a group "
        "with a ranking, a race and a winner of its own.",
    )
    race: bool = _option(
        False, "Give a configuration no more seeds once it is clearly behind.", checks.flag
    )
    prune: bool = _option(
        False,
        "Pause a configuration in its first seed when its curve is far behind. It goes on if the "
        "finished curves show that it may still win.",
        checks.flag,
    )
    margin: float | None = _option(
        None,
        "A difference in score that is too small to matter. A race ends once no configuration can "
        "be better than the leader by more. Under ``seeds='auto'`` it is by default the leaders' "
        "standard deviation between seeds.",
        partial(checks.at_least, least=0),
    )
    max_trials: float | None = _option(
        None,
        "The most that the sweep may cost in full trials, those of earlier calls included. A "
        "pruned trial counts by its share, and confirming is extra.",
        partial(checks.at_least, least=1),
    )
    max_time: float | str | timedelta | None = _option(
        None,
        'Seconds, a ``timedelta``, or text such as ``"1h30m"``. After that long this call ends as '
        "by ``qdaq stop --now``.",
        checks.duration,
    )
    baseline: Mapping[str, Any] | None = _option(
        None, "The parameters of the configuration to compare with. It is never dropped or pruned."
    )
    confirm: int = _option(
        0, "On how many new seeds the winner and the baseline run afterwards.", _between(0, 10_000)
    )
    devices: str | Sequence[int | str | Sequence[int | str]] = _option(
        "auto",
        'The slots: ``[1, 3]``, ``[[0, 1], [2, 3]]``, ``["cpu", "cpu"]``, ``"1,3"``, ``"cpu"`` '
        '(one per core) or ``"auto"`` (every visible GPU, or else ``"cpu"``).',
    )
    trials_per_device: int | Literal["auto"] = _option(
        1,
        'How many trials share a slot at once. ``"auto"`` is up to four, as its memory allows.',
        _count_or_auto,
    )
    out: str | os.PathLike[str] | None = _option(
        None,
        "The sweep's folder, by default a new one under ``runs/``. The same call again keeps the "
        "trials that it holds, and runs the rest.",
        checks.folder,
    )
    monitor: str | None = _option(None, "The metric that ranks trials.", checks.metric_name)
    mode: Mode | None = _option(
        None,
        "Whether the lowest or the highest score is best. Without it, nothing is ranked.",
        _one_of("min", "max"),
    )
    score: ScoreRule | None = _option(
        None,
        'Which value is the score: the ``"best"`` or ``"last"`` of the monitor, the mean of so '
        'many last reports, the ``"mean"`` of the best of each fit, or the ``"returned"`` number. '
        "Without it, the sweep stops where that is unclear.",
        check_score_rule,
    )
    timeout: float | None = _option(None, "Seconds allowed per attempt.", checks.seconds)
    stall: float | None = _option(
        None,
        "Seconds with no report, output or training step, after which an attempt has timed out.",
        checks.seconds,
    )
    retries: int = _option(0, "Extra attempts after a failure or a time-out.", _at_least(0))
    on_failure: Literal["raise", "stop", "continue"] = _option(
        "raise",
        'When a trial fails: ``"raise"`` finishes the others and then raises, ``"stop"`` ends them '
        'and raises, and ``"continue"`` finishes them and returns the results.',
        _one_of("raise", "stop", "continue"),
    )
    on_change: Literal["error", "accept", "rerun", "warn"] = _option(
        "error",
        'When ``out`` holds results of other code: ``"error"`` shows the change and refuses, '
        '``"accept"`` counts them as the new code\'s, ``"rerun"`` runs them again, and ``"warn"`` '
        "keeps and marks them.",
        _one_of("error", "accept", "rerun", "warn"),
    )
    keep: int | None = _option(
        None, "Only so many best configurations, and the baseline, keep checkpoints.", _at_least(0)
    )
    threads: int | None = _option(
        None,
        "PyTorch threads per trial; by default its share of the usable cores.",
        _between(1, 4096),
    )
    min_free_fraction: float = _option(
        0.9,
        "Avoid a GPU while another program leaves less than this share of its memory free.",
        checks.fraction,
    )
    backend: str = _option(
        "local",
        '``"local"`` processes, ``"inline"`` for a debugger, a ``"ray"`` cluster, or ``"slurm"``.',
    )
    slurm: Mapping[str, Any] | None = _option(
        None, "For ``backend='slurm'``: the long options of ``sbatch`` for each attempt's job."
    )
    progress: bool = _option(True, "Whether to show the live view.", checks.flag)

    @property
    def lanes_per_slot(self) -> int:
        """The most trials that can share a slot."""
        return _MOST_PACKED if self.trials_per_device == "auto" else int(self.trials_per_device)

    @property
    def objective(self) -> Objective:
        return Objective(self.monitor, self.mode, self.score)

    @property
    def has_auto_seeds(self) -> bool:
        return isinstance(self.seeds, str) and self.seeds == "auto"

    @property
    def margin_in_use(self) -> float | Literal["auto"] | None:
        """The margin, where ``"auto"`` stands for the leaders' standard deviation."""
        if self.margin is not None:
            return float(self.margin)
        return "auto" if self.has_auto_seeds else None

    @property
    def is_limited(self) -> bool:
        """Whether a limit may cut the sweep short."""
        return self.max_trials is not None or self.max_time is not None

    def needing_direction(self) -> list[str]:
        """Return the names of the options in use that act on which score is the better."""
        names = ("search", "race", "prune", "margin", "confirm", "keep")
        in_use = [name for name in names if getattr(self, name)]
        return ["seeds='auto'" if n == "race" and self.has_auto_seeds else n for n in in_use]

    def __post_init__(self) -> None:
        for option in fields(self):
            value, check = getattr(self, option.name), option.metadata["check"]
            if option.name in _WORDS and isinstance(value, str):
                value = value.lower()
                object.__setattr__(self, option.name, value)
            if check and not (value is None and option.default is None):
                check(option.name, value)
        if self.has_auto_seeds:
            object.__setattr__(self, "race", True)
        if self.mode is None:  # A study has a direction of its own.
            object.__setattr__(self, "mode", getattr(self.search, "mode", None))
        self.objective.check()
