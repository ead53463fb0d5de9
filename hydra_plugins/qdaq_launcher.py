"""``hydra/launcher=qdaq``.

Every Hydra program in the environment runs this file, so it imports the rest only when it is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import omegaconf
from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher
from omegaconf import OmegaConf

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from hydra.types import HydraContext, TaskFunction
    from omegaconf import DictConfig

DEFAULTS: dict[str, Any] = {
    "seed_key": "seed",
    "rank_by_return": True,
    # Those of run_sweep.
    "devices": "auto",
    "trials_per_device": 1,
    "monitor": None,
    "mode": None,
    "score": None,
    "seeds": None,  # Or "auto". Any others are the sweeper's to give.
    "over": None,
    "by": None,
    "race": False,
    "prune": False,
    "margin": None,
    "max_trials": None,
    "max_time": None,
    "baseline": None,
    "timeout": None,
    "stall": None,
    "retries": 0,
    "on_failure": "raise",
    "on_change": "rerun",  # Hydra's users, and its sweepers, expect results of today's code.
    "keep": None,
    "threads": None,
    "min_free_fraction": 0.9,
    "backend": "local",
    "slurm": None,
    "progress": True,
}


class QdaqLauncher(Launcher):
    """Runs each job of a multirun as a trial. Hydra finds only classes that are defined here."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        from lightning_qdaq.integrations.hydra.multirun import Multirun

        self._multirun = Multirun(DEFAULTS, self._settings, hydra_context, task_function, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)


def _resolve(name: str) -> object:
    from lightning_qdaq.integrations.hydra.resolver import resolve

    return resolve(name)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="qdaq",
    node={"_target_": f"{__name__}.QdaqLauncher", **DEFAULTS},
    provider="lightning-qdaq",
)
# OmegaConf 2.4 swaps which of the two names is deprecated, and Hydra would print its warning.
_register: Any = OmegaConf.register_new_resolver
if tuple(map(int, omegaconf.__version__.split(".")[:2])) >= (2, 4):
    _register = OmegaConf.register_resolver
_register("qdaq", _resolve, replace=True)
