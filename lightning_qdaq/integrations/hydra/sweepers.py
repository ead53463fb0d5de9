"""What the launcher needs to know of Hydra's sweeper, read from its config."""

from __future__ import annotations

import math
from dataclasses import dataclass

from omegaconf import DictConfig, ListConfig, OmegaConf

from lightning_qdaq.outcomes import Mode

# Where the sweepers for Optuna, Nevergrad and Hydra's own say how many jobs make a batch.
_BATCH_KEYS = ("n_jobs", "optim.num_workers", "max_batch_size")


@dataclass(frozen=True)
class SweeperTraits:
    """How a sweeper launches jobs, and what it does with their values.

    Attributes:
        is_grid: Whether it is Hydra's own, which only asks whether a job has failed.
        modes: The direction of each of its objectives.
        batch_key: The key that limits its batches, if one does.
        refuses_nan: Whether it ends when it is told NaN, as Optuna's does.
    """

    is_grid: bool
    modes: tuple[Mode, ...]
    batch_key: str | None
    batch_size: int | None
    refuses_nan: bool

    @classmethod
    def of(cls, sweeper: DictConfig) -> SweeperTraits:
        target = str(sweeper.get("_target_"))
        sizes = {key: OmegaConf.select(sweeper, key) for key in _BATCH_KEYS}
        key = next((key for key, size in sizes.items() if isinstance(size, int) and size > 0), None)
        return cls(
            is_grid=target.endswith(".BasicSweeper"),
            modes=_modes(sweeper),
            batch_key=key,
            batch_size=sizes[key] if key else None,
            refuses_nan="optuna" in target.lower(),
        )

    @property
    def is_one_batch(self) -> bool:
        return self.is_grid and self.batch_size is None

    @property
    def mode(self) -> Mode | None:
        """Its direction, if it has exactly one."""
        return self.modes[0] if len(self.modes) == 1 else None

    def value_of_failure(self) -> float | list[float]:
        """Return what stands for a job that has no value, so that the sweeper goes on."""
        if not self.refuses_nan:
            return math.nan
        worst = [math.inf if mode == "min" else -math.inf for mode in self.modes]
        return worst[0] if len(worst) == 1 else worst


def _modes(sweeper: DictConfig) -> tuple[Mode, ...]:
    """Return the directions, as the sweepers for Optuna, Nevergrad and Ax each spell them."""
    direction = sweeper.get("direction")
    if direction is not None:
        directions = direction if isinstance(direction, ListConfig) else [direction]
        return tuple("max" if str(each).endswith("maximize") else "min" for each in directions)
    maximizes = OmegaConf.select(sweeper, "optim.maximize")
    if isinstance(maximizes, bool):
        return ("max" if maximizes else "min",)
    minimizes = OmegaConf.select(sweeper, "ax_config.experiment.minimize")
    if isinstance(minimizes, bool):
        return ("min" if minimizes else "max",)
    return ()
