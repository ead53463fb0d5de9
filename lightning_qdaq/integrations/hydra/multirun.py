"""One ``--multirun`` as one sweep, however many batches its sweeper launches."""

from __future__ import annotations

import logging
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from lightning_qdaq import checks
from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.integrations.hydra.app import App
from lightning_qdaq.integrations.hydra.folder import JobFolders
from lightning_qdaq.integrations.hydra.jobs import Job, overrides_of, read_job
from lightning_qdaq.integrations.hydra.planning import (
    options_of_rows,
    plan_batch,
    remarks,
    variables_left_behind,
)
from lightning_qdaq.integrations.hydra.returns import job_return, raised_error, returned_value
from lightning_qdaq.options import Options
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.process.pool import start_method
from lightning_qdaq.snapshot.modules import ProjectModules
from lightning_qdaq.snapshot.process_state import ProcessState
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.text import printable

log = logging.getLogger(__name__)

_RESUME = "To resume, run the same command again with hydra.sweep.dir={out}"
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # With it, imports that look for GPUs start no CUDA.
_FAILED = ("failed", "timeout")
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
        self._context, self._config = context, config
        self._seed_key = given.pop("seed_key")
        if not isinstance(self._seed_key, str | None):
            raise ArgumentError(f"seed_key must be an override's key, not {self._seed_key!r}.")
        checks.flag("rank_by_return", rank_by_return := given.pop("rank_by_return"))
        sweeper = config.hydra.sweeper
        # Hydra's own sweeper only asks whether a job has failed. Others act on what it returned.
        self._is_grid = str(sweeper.get("_target_")).endswith(".BasicSweeper")
        self._is_one_batch = self._is_grid and sweeper.get("max_batch_size") in (None, -1)
        if given["mode"] is given["monitor"] is None and _maximizes(sweeper):
            given["mode"] = "max"
        out = os.path.realpath(str(config.hydra.sweep.dir))
        self._options = Options(App(task, context, rank_by_return=rank_by_return), out=out, **given)
        if not self._is_one_batch and (names := options_of_rows(self._options)):
            raise ArgumentError(
                f"hydra.launcher.{names[0]} must know all jobs at once, so it needs Hydra's basic "
                "sweeper with no max_batch_size."
            )
        self._backend = find_backend(self._options)
        self._backend.check_yaml_numbers()
        self._said: set[str] = set()
        self._has_failure = False
        # Already now, before the sweeper writes multirun.yaml into a folder that may be in use.
        if release := _releases.pop(out, None):
            release()
        self._folder = JobFolders(Path(out))
        _releases[out] = weakref.finalize(self, self._folder.close)

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        if self._is_stopped:  # The batch before has ended whole, and the sweeper has its results.
            raise SystemExit(int(self._has_failure))
        if not batch:
            return []
        setup_globals()
        self._configure_log()
        jobs = [self._compose(first + index, overrides) for index, overrides in enumerate(batch)]
        with _refusing():
            trials = self._run(jobs)
        failed = [trial for trial in trials.values() if trial.status in _FAILED]
        self._has_failure |= bool(failed)
        if any(trial.status in ("pending", "interrupted") for trial in trials.values()):
            if failed and self._options.on_failure != "continue":
                raise raised_error(failed[0])
            raise SystemExit(int(self._has_failure))
        return [self._answer(job, trials.get(job.id)) for job in jobs]

    @property
    def _is_stopped(self) -> bool:
        return self._folder.ownership.claim.activity == "stopping"

    def _configure_log(self) -> None:
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)

    def _compose(self, position: int, overrides: Sequence[str]) -> Job:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        return read_job(position, config, self._seed_key)

    def _run(self, jobs: Sequence[Job]) -> dict[str, TrialResult]:
        distinct: dict[str, Job] = {}
        for job in jobs:
            distinct.setdefault(job.id, job)
        plan = plan_batch(self._options, self._backend, distinct, is_all=self._is_one_batch)
        unsent = () if self._backend.passes_variables else variables_left_behind(distinct)
        for remark in (*remarks(distinct, len(jobs), self._seed_key), *unsent):
            if remark not in self._said:
                self._said.add(remark)
                log.info(printable(remark))
        if not self._is_one_batch and self._backend.forks_launcher and start_method() == "auto":
            _warm_up()
        self._folder.jobs = distinct
        results = execute(plan, resume_hint=_RESUME, folder=self._folder).results
        self._configure_log()  # An inline job has put its own in place.
        return {trial.id: trial for trial in results}

    def _answer(self, job: Job, trial: TrialResult | None) -> JobReturn:
        if trial is None:  # A race or the pruning has saved it.
            return job_return(job.config, None)
        config = self._folder.config(job)
        listed = " ".join(filter_overrides(overrides_of(config)))
        log.info(printable(f"\t#{config.hydra.job.num} : {listed} : {trial.status}", keep="\t"))
        if trial.status == "completed":
            score = self._folder.state.records[trial.id].returned
            return job_return(config, returned_value(trial, score))
        if trial.status in _FAILED:
            if self._options.on_failure == "continue":  # Most sweepers end at a failed job.
                return job_return(config, math.nan)
            return job_return(config, raised_error(trial), has_failed=True)
        if self._is_grid:
            return job_return(config, None)
        error = QdaqError(
            f"The job {trial.name} was {trial.status}, so the sweeper has no value for it. "
            f"qdaq retry {self._folder.root} {trial.id} lets it run again."
        )
        return job_return(config, error, has_failed=True)


@cache
def _warm_up() -> None:
    """Each batch forks a template from this process, so import here, once, what those would."""
    is_set = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        ProcessState.capture(ProjectModules()).load_torch()
    finally:
        if not is_set:
            del os.environ[_NVML_CHECK]


def _plain(known: Mapping[str, object], settings: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in settings if name not in known]:
        raise ArgumentError(
            f"hydra.launcher has no option {unknown[0]!r}. It takes {', '.join(known)}."
        )
    return {
        name: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        for name, value in {**known, **settings}.items()
    }


def _maximizes(sweeper: DictConfig) -> bool:
    """As the sweepers for Optuna, Nevergrad and Ax each spell it."""
    return (
        str(sweeper.get("direction")).endswith("maximize")
        or OmegaConf.select(sweeper, "optim.maximize") is True
        or OmegaConf.select(sweeper, "ax_config.experiment.minimize") is False
    )
