"""Run a function over the checkpoints of a sweep's trials, as a sweep of its own."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.evaluations import with_evaluations
from lightning_qdaq.analysis.labels import some
from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.command.command import Command
from lightning_qdaq.console import messages
from lightning_qdaq.errors import ArgumentError, warn
from lightning_qdaq.options import Options
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.store import paths
from lightning_qdaq.store.evaluations import subject_of
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.text import counted, printable
from lightning_qdaq.trial import Trial

_OPTIONS = (
    *("devices", "trials_per_device", "timeout", "stall", "retries", "on_failure", "on_change"),
    *("threads", "min_free_fraction", "backend", "slurm", "progress"),
)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}")
_ROLE = Role(noun="evaluation", is_ranked=False)
_RESUME_HINT = "To go on, call evaluate again."


@dataclass(frozen=True)
class Evaluated:
    """The trials and their design, with the new metrics.

    Attributes:
        failures: What has failed, if ``on_failure`` says to raise an error for that.
    """

    trials: list[TrialResult]
    design: Design
    failures: str | None


def run_evaluation(
    trials: Sequence[TrialResult],
    design: Design,
    fn: Callable[[Trial], object],
    name: str | None,
    given: Mapping[str, Any],
) -> Evaluated:
    """Run ``fn`` for each completed trial that has a checkpoint, unless that was done already."""
    for option in given:
        if option not in _OPTIONS:
            listed = ", ".join(_OPTIONS)
            raise ArgumentError(f"evaluate has no option {option!r}. It takes name, {listed}.")
    settings = {"on_change": "rerun", **given}
    Options(fn, **settings)  # Checks them, also if there is nothing to run.
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ArgumentError(f"name must be up to 80 letters, digits, _, . and -, not {name!r}.")
    name = name or _name_of(fn)

    failures = None
    for root, specs in _subjects([*trials, *design.confirming], design).items():
        options = Options(fn, out=root / paths.EVALUATIONS / name, **settings)
        if isinstance(fn, Command):
            fn.check_evaluation([spec.params for spec in specs])
        plan = Plan(options, find_backend(options), specs, role=_ROLE)
        results = execute(plan, resume_hint=_RESUME_HINT, says_doubts=False).results
        if results.failed and options.on_failure != "continue":
            failures = failures or f"In the evaluation {name}, {messages.failures(results)}"
            if options.on_failure == "stop":
                break

    joined, design = with_evaluations(trials, design)
    added = dict.fromkeys(metric for trial in joined for metric in trial.evaluated)
    apart = [metric for metric in added if metric.startswith(f"{name}.")]
    if apart:
        listed = printable(", ".join(apart))
        warn(f"The trials had metrics of the same names already, so the new ones are: {listed}.")
    return Evaluated(joined, design, failures)


def _subjects(trials: Sequence[TrialResult], design: Design) -> dict[Path, list[TrialSpec]]:
    """Return what to run, by the folder of its sweep, and name the trials that cannot be run."""
    specs = defaultdict(list)
    lacking = []
    for trial in trials:
        if trial.status != "completed":
            continue
        root = design.root_of(trial)
        if root is None or trial.checkpoint is None or not trial.checkpoint.exists():
            lacking.append(trial.name)
            continue
        subject = subject_of(trial, trial.checkpoint, root)
        specs[root].append(
            TrialSpec(
                trial.id,
                trial.config_id,
                trial.name,
                trial.params,
                trial.seed,
                evaluates=subject,
                checkpoint=trial.checkpoint,
            )
        )
    if lacking:
        warn(
            printable(
                f"Not evaluated, for want of a checkpoint: {counted(len(lacking), 'trial')} "
                f"({some(lacking)}). They saved none, or keep or qdaq clean has deleted it."
            )
        )
    return specs


def _name_of(fn: object) -> str:
    """Return the name of a function, or of a command's script or program.

    Arguments are no part of it: a call with corrected ones must replace the wrong metrics.
    """
    if isinstance(fn, functools.partial):
        return _name_of(fn.func)
    if isinstance(fn, Command):
        name = _program_name(fn.template)
    else:
        name = getattr(fn, "__name__", type(fn).__name__)
    return re.sub(r"[^A-Za-z0-9_-]+", "", name).lstrip("-")[:60] or "evaluation"


def _program_name(words: Sequence[str]) -> str:
    for before, word in zip(["", *words], words, strict=False):
        if before == "-m":
            return word.rpartition(".")[2]
        if word.endswith((".py", ".sh")):
            return Path(word).stem
    return Path(words[0]).stem
