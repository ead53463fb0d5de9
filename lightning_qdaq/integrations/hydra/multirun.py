"""One ``--multirun`` as one sweep, however many batches its sweeper launches."""

from __future__ import annotations

import logging
import math
import os
import signal
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from lightning_qdaq import checks
from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.integrations.hydra.app import App
from lightning_qdaq.integrations.hydra.jobs import HydraJob, overrides_of, read_job
from lightning_qdaq.integrations.hydra.layout import JobLayout
from lightning_qdaq.integrations.hydra.planning import (
    options_of_rows,
    plan_batch,
    remarks,
    variables_left_behind,
)
from lightning_qdaq.integrations.hydra.returns import job_return, raised_error, returned_value
from lightning_qdaq.integrations.hydra.sweepers import SweeperTraits
from lightning_qdaq.options import Options
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.process.pool import start_method
from lightning_qdaq.snapshot.process_state import ProcessState
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.space import AUTO_SEEDS
from lightning_qdaq.sweep.versions.freezing import serving
from lightning_qdaq.text import counted, printable

log = logging.getLogger(__name__)

_RESUME = "To resume, run the same command again with hydra.sweep.dir={out}"

# Hydra never tells a launcher that the sweep is over. So a folder is let go when its launcher is
# collected, or when this process asks for it again: a traceback may keep a launcher for long.
_releases: dict[str, Callable[[], object]] = {}


class Refusal(CompactHydraException, QdaqError):
    """Hydra prints such an error with no traceback."""


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except QdaqError as error:
        raise Refusal(f"hydra/launcher=qdaq: {error}") from error


class Multirun:
    """Holds the sweep's folder throughout, so that ``qdaq wait`` and its kin see one sweep."""

    @_refusing()
    def __init__(
        self,
        known: Mapping[str, object],
        settings: Mapping[str, Any],
        context: HydraContext,
        task: TaskFunction,
        config: DictConfig,
    ) -> None:
        given = _plain(known, settings)
        self._context = context
        self._config = config
        self._sweeper = SweeperTraits.of(config.hydra.sweeper)
        self._seed_key = given.pop("seed_key")
        if not isinstance(self._seed_key, str | None):
            raise ArgumentError(f"seed_key must be an override's key, not {self._seed_key!r}.")
        out = os.path.realpath(str(config.hydra.sweep.dir))
        self._options = _options(given, self._sweeper, task, context, out)
        self._backend = find_backend(self._options)
        self._backend.check_yaml_numbers()
        self._deadline = math.inf
        if self._options.max_time is not None:
            self._deadline = time.monotonic() + checks.duration("max_time", self._options.max_time)
        self._said: set[str] = set()
        self._has_failure = False
        # Already now, before the sweeper writes multirun.yaml into a folder that may be in use.
        if out in _releases:
            _releases.pop(out)()
        self._folder = SweepFolder(Path(out))
        _releases[out] = weakref.finalize(self, self._folder.close)
        self._layout = self._folder.layout = JobLayout(self._folder)

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """Run one batch of the sweeper's, whose first job has the number ``first``."""
        try:
            return self._launch(batch, first)
        except KeyboardInterrupt:  # The sweep has said how to resume.
            raise SystemExit(128 + signal.SIGINT) from None

    def _launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        is_stopped = self._folder.ownership.claim.activity == "stopping"
        if is_stopped or time.monotonic() >= self._deadline:
            # The batch before has ended whole, and the sweeper has its results.
            raise SystemExit(int(self._has_failure))
        if not batch:
            return []
        setup_globals()
        self._configure_log()
        with _refusing():
            with serving(self._folder):  # A later batch gets the config files of the first.
                jobs = [self._compose(first + index, each) for index, each in enumerate(batch)]
                if self._options.has_auto_seeds:
                    jobs = self._with_auto_seeds(jobs, batch)
            trials = self._run(jobs)
        failed = [trial for trial in trials.values() if trial.has_failed]
        if failed:
            self._has_failure = True
        if any(trial.status in ("pending", "interrupted") for trial in trials.values()):
            if failed and self._options.on_failure != "continue":
                raise raised_error(failed[0])
            raise SystemExit(int(self._has_failure))
        answers = [self._answer(job, trials.get(job.id)) for job in jobs]
        return _one_for_each_row(answers, len(batch))

    def _configure_log(self) -> None:
        hydra = self._config.hydra
        # Hydra 1.4 may limit which classes a logging config can name.
        whitelist = getattr(self._context, "execution_whitelist", None)
        limits: dict[str, Any] = {} if whitelist is None else {"execution_whitelist": whitelist}
        configure_log(hydra.hydra_logging, hydra.verbose, **limits)

    def _compose(self, position: int, overrides: Sequence[str]) -> HydraJob:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        ours, its = (_launcher_settings(each) for each in (self._config, config))
        for name in (*ours, *its):
            if ours.get(name) != its.get(name):
                raise ArgumentError(
                    f"The job {' '.join(overrides)} sets hydra.launcher.{name} in a config that is "
                    "swept over, but the launcher has one value for all jobs. Set the same on the "
                    "command line, or move it to the primary config."
                )
        return read_job(position, config, self._seed_key)

    def _with_auto_seeds(
        self, jobs: list[HydraJob], batch: Sequence[Sequence[str]]
    ) -> list[HydraJob]:
        """Return a job for each of the sweeper's and each seed that the race may give it."""
        if self._seed_key is None or any(job.overrides_seed for job in jobs):
            raise ArgumentError(
                "hydra.launcher.seeds=auto gives each job its seed, as an override of "
                "hydra.launcher.seed_key. Set that key, and remove the command's own seeds."
            )
        seeded = [[*each, f"++{self._seed_key}={n}"] for n in range(AUTO_SEEDS) for each in batch]
        return [self._compose(position, overrides) for position, overrides in enumerate(seeded)]

    def _run(self, jobs: Sequence[HydraJob]) -> dict[str, TrialResult]:
        distinct: dict[str, HydraJob] = {}
        for job in jobs:
            distinct.setdefault(job.id, job)
        options, is_all = self._options, self._sweeper.is_one_batch
        if options.max_time is not None:  # The limit is for all batches together.
            options = replace(options, max_time=max(self._deadline - time.monotonic(), 1e-3))
        plan = plan_batch(options, self._backend, distinct, is_all=is_all)
        for remark in self._remarks(distinct, len(jobs)):
            if remark not in self._said:
                self._said.add(remark)
                log.info(printable(remark))
        if not is_all and self._backend.forks_launcher and start_method() == "auto":
            _warm_up()
        self._layout.jobs = distinct
        results = execute(plan, resume_hint=_RESUME, folder=self._folder).results
        self._configure_log()  # An inline job has put its own in place.
        return {trial.id: trial for trial in results}

    def _remarks(self, jobs: Mapping[str, HydraJob], asked: int) -> Iterator[str]:
        yield from remarks(jobs, asked, self._seed_key)
        if not self._backend.passes_variables:
            yield from variables_left_behind(jobs)
        size, lanes = self._sweeper.batch_size, len(self._backend.slots)
        if self._options.trials_per_device != "auto":
            lanes *= self._options.lanes_per_slot
        if size is not None and size < lanes:
            yield (
                f"The sweeper launches {counted(size, 'job')} at a time, which leaves "
                f"{counted(lanes - size, 'slot')} idle. To use all, set "
                f"hydra.sweeper.{self._sweeper.batch_key}={lanes}."
            )

    def _answer(self, job: HydraJob, trial: TrialResult | None) -> JobReturn:
        if trial is None:  # A race or the pruning has saved it.
            return job_return(job.config, None)
        config = self._layout.config(job)
        listed = " ".join(filter_overrides(overrides_of(config)))
        log.info(printable(f"\t#{config.hydra.job.num} : {listed} : {trial.status}", keep="\t"))
        goes_on = self._options.on_failure == "continue"  # Most sweepers end at a failed job.
        if trial.status == "completed":
            returned = self._folder.state.records[trial.id].returned
            if goes_on and returned is not None and math.isnan(returned):
                return job_return(config, self._sweeper.value_of_failure())
            return job_return(config, returned_value(trial, returned))
        if self._sweeper.is_grid and not trial.has_failed:
            return job_return(config, None)
        if goes_on:
            return job_return(config, self._sweeper.value_of_failure())
        if trial.has_failed:
            return job_return(config, raised_error(trial), has_failed=True)
        error = QdaqError(
            f"The job {trial.name} was {trial.status}, so the sweeper has no value for it. "
            f"qdaq retry {self._folder.root} {config.hydra.job.num} lets it run again."
        )
        return job_return(config, error, has_failed=True)


def _options(
    given: dict[str, Any],
    sweeper: SweeperTraits,
    task: TaskFunction,
    context: HydraContext,
    out: str,
) -> Options:
    """Return the launcher's settings as the options of a sweep."""
    rank_by_return = given.pop("rank_by_return")
    checks.flag("rank_by_return", rank_by_return)
    if given["seeds"] is None:
        del given["seeds"]
    elif str(given["seeds"]).lower() != "auto":
        raise ArgumentError(
            "hydra.launcher.seeds can only be auto. Give other seeds as an override, such as "
            "seed=0,1,2."
        )
    # The sweeper's direction is that of the returned number.
    if sweeper.mode and rank_by_return and given["score"] in (None, "returned"):
        mode = str(given["mode"] or sweeper.mode).lower()
        if mode != sweeper.mode and given["monitor"] is None:
            raise ArgumentError(
                f"hydra.launcher.mode={mode} contradicts the sweeper's direction. Leave it out."
            )
        given["mode"] = mode
    options = Options(App(task, context, rank_by_return=rank_by_return), out=out, **given)
    names = options_of_rows(options)
    if names and not sweeper.is_one_batch:
        raise ArgumentError(
            f"hydra.launcher.{names[0]} must know all jobs at once, so it needs Hydra's basic "
            "sweeper with no max_batch_size."
        )
    return options


def _launcher_settings(config: DictConfig) -> dict[Any, Any]:
    settings = OmegaConf.to_container(config.hydra.launcher, resolve=False)
    return settings if isinstance(settings, dict) else {}


def _one_for_each_row(answers: list[JobReturn], count: int) -> list[JobReturn]:
    """Return ``count`` answers. Of a job that was given several seeds, a failed one comes first."""
    rows = [answers[index::count] for index in range(count)]
    return [min(seeds, key=lambda answer: answer.status is not JobStatus.FAILED) for seeds in rows]


@cache
def _warm_up() -> None:
    """Import once what each batch's template would, since those are forks of this process."""
    ProcessState.capture().load_torch()


def _plain(known: Mapping[str, object], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return all of the launcher's settings as plain Python values."""
    for name in settings:
        if name not in known:
            raise ArgumentError(
                f"hydra.launcher has no option {name!r}. It takes {', '.join(known)}."
            )
    return {
        name: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        for name, value in {**known, **settings}.items()
    }
