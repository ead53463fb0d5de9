"""The figures that a fit logs while it runs: its recent speed, and the time that is left."""

from __future__ import annotations

import math
from typing import Any

from lightning_qdaq.callbacks.base import is_named
from lightning_qdaq.callbacks.timing.phases import Glance


class RecentFigures:
    """Describes the stretch of training since it was last asked.

    Attributes:
        due: The number of batches after which to ask next.
    """

    def __init__(self, trainer: Any, start: Glance, batches: int, samples: int) -> None:
        self._trainer = trainer
        self._last = start
        self._samples = samples
        self._pace_from = (start.wall, batches)
        self._has_warmed_up = False
        self.due = self._next_due(batches)

    def since_last(
        self, now: Glance, batches: int, samples: int, batch_idx: int
    ) -> dict[str, float]:
        """Return the figures, less those that cannot be known. They leave out validation."""
        trainer, last, figures = self._trainer, self._last, {}
        passed = {phase: now.seconds[phase] - last.seconds[phase] for phase in now.seconds}
        validation = passed.pop("validation")
        seconds = now.wall - last.wall - validation
        if samples > self._samples and seconds > 0:
            rate = (samples - self._samples) * trainer.world_size / seconds
            figures["time/recent_samples_per_second"] = rate
        if sum(passed.values()) > 0:
            figures["time/recent_data_share"] = passed["data"] / sum(passed.values())
        remaining = self._remaining_seconds(now.wall, batches, batch_idx)
        if math.isfinite(remaining):
            figures["time/remaining_seconds"] = remaining
        if not self._has_warmed_up:  # The first stretch pays for compiling and starting workers.
            self._pace_from, self._has_warmed_up = (now.wall, batches), True
        self._last, self._samples, self.due = now, samples, self._next_due(batches)
        return figures

    def _next_due(self, batches: int) -> int:
        trainer = self._trainer
        steps = trainer.log_every_n_steps - trainer.global_step % trainer.log_every_n_steps
        if not trainer.lightning_module.automatic_optimization:  # A batch may take several steps.
            steps = trainer.log_every_n_steps
        return int(batches + steps * trainer.accumulate_grad_batches)

    def _remaining_seconds(self, wall: float, batches: int, batch_idx: int) -> float:
        """Extend the pace so far, with its validations and checkpoints, to the nearest limit."""
        trainer, (since, batches_then) = self._trainer, self._pace_from
        left = math.inf
        if trainer.max_epochs not in (None, -1):
            epochs = trainer.max_epochs - trainer.current_epoch
            left = epochs * trainer.num_training_batches - batch_idx - 1
        if trainer.max_steps != -1:
            steps = trainer.max_steps - trainer.global_step
            left = min(left, steps * trainer.accumulate_grad_batches)
        limits = [
            math.inf if math.isinf(left) else left * (wall - since) / (batches - batches_then)
        ]
        for callback in trainer.callbacks:  # Lightning's own Timer stands for `max_time`.
            if is_named(callback, "Timer") and hasattr(callback, "time_remaining"):
                limits.append(callback.time_remaining())
        return max(min(limit for limit in limits if limit is not None), 0.0)
