"""The trial's side: run one job as Hydra would, and keep what it returned or raised."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import run_job
from hydra.types import HydraContext, TaskFunction
from omegaconf import read_write

from lightning_qdaq.integrations.hydra import exchange
from lightning_qdaq.runtime.session import current_session
from lightning_qdaq.runtime.values import as_number
from lightning_qdaq.store.events import Doubt
from lightning_qdaq.trial import Trial


class _Singletons:
    """Unpickling it gives a process the sender's resolvers, config store and ``version_base``."""

    def __init__(self) -> None:
        # Only so that the fingerprint comes to their code.
        self._resolvers = Singleton.get_state()["omegaconf_resolvers"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Singleton.set_state, (Singleton.get_state(),)


class App:
    """The function of every trial. Its fingerprint takes in the callbacks and resolvers too."""

    def __init__(self, task: TaskFunction, context: HydraContext, *, rank_by_return: bool) -> None:
        self.task = task
        self.context = context
        self.rank_by_return = rank_by_return
        self.singletons = _Singletons()

    def __call__(self, trial: Trial) -> object:
        config, context = exchange.load(exchange.config_file(trial.dir)), self.context
        if trial.rank:  # The job's callbacks and its copies of the config are rank 0's business.
            context = replace(context, callbacks=copy.copy(context.callbacks))
            context.callbacks.callbacks = []
            with read_write(config.hydra):
                config.hydra.output_subdir = None
        _seed(trial)
        ended = run_job(
            task_function=self.task,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=context,
        )
        try:
            value = ended.return_value
        except Exception as error:
            with suppress(Exception):  # The traceback alone will do.
                exchange.save_result(
                    exchange.error_file(trial.dir, trial.attempt, trial.rank), error
                )
            raise
        if trial.rank == 0:
            _keep(trial, value)
        if isinstance(value, Mapping):
            numbers = {str(name): as_number(value[name]) for name in value}
            return {name: number for name, number in numbers.items() if number is not None}
        return as_number(value) if self.rank_by_return else None


def _seed(trial: Trial) -> None:
    """Give a job with no seed override a random state of its own, as Hydra's launcher does."""
    from lightning_qdaq.callbacks.seed_choice import apply_seed  # It imports Lightning.

    session = current_session()
    assert session is not None
    seed = exchange.drawn_seed(trial.dir)
    if seed is not None:
        apply_seed(seed)  # Nobody has chosen it, so the job's ExperimentSetup may have another.
    session.seed_watch.has_other_way = True  # The job reads its seed from its config.


def _keep(trial: Trial, value: object) -> None:
    """Save the value. Most sweepers ignore it, so one that cannot be saved fails no job."""
    try:
        exchange.save_result(exchange.value_file(trial.dir), value)
    except OSError:
        raise
    except Exception as error:
        exchange.save_result(exchange.value_file(trial.dir), None)
        session = current_session()
        assert session is not None
        what = f"The job returned a {type(value).__name__} that cannot be pickled"
        session.send(Doubt(f"{what}, so Hydra's sweeper got None in its place: {error}."))
