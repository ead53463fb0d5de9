"""Make the plan for one batch of jobs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from lightning_qdaq.backends.base import Backend
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.integrations.hydra.jobs import HydraJob
from lightning_qdaq.options import Options
from lightning_qdaq.sweep.planning.plan import Plan, make_plan
from lightning_qdaq.sweep.planning.space import varying


def options_of_rows(options: Options) -> list[str]:
    """Return the options in use that compare rows, and so must know all jobs at once."""
    names = ["seeds"] if options.has_auto_seeds else []
    names += [name for name in ("race", "prune", "over", "by") if getattr(options, name)]
    optional = ("baseline", "margin", "max_trials", "keep")
    return names + [name for name in optional if getattr(options, name) is not None]


def plan_batch(
    options: Options, backend: Backend, jobs: Mapping[str, HydraJob], *, is_all: bool
) -> Plan:
    """Return the plan that runs ``jobs``.

    Args:
        is_all: Whether this is the only batch, so that a name need show only what varies in it.
    """
    configs = [job.params for job in jobs.values()]
    shown = (is_all and varying(configs)) or {name for params in configs for name in params}
    trials = {key: job.trial(shown) for key, job in jobs.items()}
    names = options_of_rows(options)
    if options.keep:
        options.objective.require_direction("hydra.launcher.keep")
    if names in ([], ["keep"]):
        return Plan(options, backend, list(trials.values()))

    rows = {trial.config_id: trial.params for trial in trials.values()}
    seeds = list(dict.fromkeys(trial.seed for trial in trials.values()))
    if len(rows) * len(seeds) != len(trials):
        raise ArgumentError(
            f"hydra.launcher.{names[0]} needs the same seeds for every configuration. Give them "
            "in one override, such as seed=0,1,2."
        )
    if options.race and len(seeds) < 2:
        raise ArgumentError(
            "hydra.launcher.race decides who gets more seeds, so it needs several, such as "
            "seed=0,1,2,3,4. If their override has another name, set hydra.launcher.seed_key."
        )
    options = replace(options, configs=list(rows.values()))
    plan = make_plan(options if options.has_auto_seeds else replace(options, seeds=seeds))
    if len(plan.trials) > len(trials):
        raise ArgumentError(
            f"hydra.launcher.baseline={options.baseline!r} is none of the jobs. Add its values to "
            "the overrides."
        )
    return replace(plan.with_trials(trials), trials=list(trials.values()))


def remarks(jobs: Mapping[str, HydraJob], asked: int, seed_key: str | None) -> Iterator[str]:
    """Yield what a user of Hydra's own launcher would not expect of ``asked`` jobs."""
    if asked > len(jobs):
        yield "Jobs with the same overrides run once, and share the result. To repeat, add seeds."
    if not any(job.overrides_seed for job in jobs.values()):
        names = varying([job.params for job in jobs.values()]) - {seed_key}
        seeds = sorted(name for name in names if name.lower().endswith("seed"))
        if seeds:
            yield (
                f"Each value of {seeds[0]} makes a row of its own. If it is the seed, set "
                f"hydra.launcher.seed_key={seeds[0]}."
            )


def variables_left_behind(jobs: Mapping[str, HydraJob]) -> Iterator[str]:
    """Yield a remark for each variable whose ``oc.env`` may take its default on another node."""
    for name in sorted({name for job in jobs.values() for name in job.variables}):
        yield (
            f"On Ray, ${{oc.env:{name}}} is read on each job's node, and not here. To give the "
            f"jobs the value that it has here, add {name} to hydra.job.env_copy."
        )
