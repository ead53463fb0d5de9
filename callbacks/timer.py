"""The callback and stopwatch that says where the time goes."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_qdaq.callbacks.base import Callback, count_samples
from lightning_qdaq.callbacks.timing.advice import loader_advice
from lightning_qdaq.callbacks.timing.clocks import Stretch
from lightning_qdaq.callbacks.timing.phases import PHASES, PhaseTracker
from lightning_qdaq.callbacks.timing.recent import RecentFigures
from lightning_qdaq.callbacks.timing.spawning import Mailbox
from lightning_qdaq.callbacks.timing.stopwatch import Stopwatch
from lightning_qdaq.callbacks.timing.usage import (
    Usage,
    block_table,
    phase_table,
    print_block,
)
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.private import evaluation_loop, fit_loop
from lightning_qdaq.trial import report_phases

_STAGES = ("fit", "validate", "test", "predict")
_UNUSED_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


@dataclass
class _Run:
    """A call of the Trainer that is under way."""

    stage: str
    tracker: PhaseTracker
    batches: int = 0
    samples: int = 0
    recent: RecentFigures | None = None
    at_reset: Usage = field(default_factory=Usage)
    at_report: Usage = field(default_factory=Usage)

    def usage(self, failed: bool = False) -> Usage:
        return Usage(self.tracker.read(failed), self.batches, self.samples)


@dataclass(frozen=True)
class _Stage:
    """The figures of a call of the Trainer, and their table."""

    usage: Usage
    table: str


class Timer(Callback):
    """Says where a Trainer's time goes, and times blocks of your own.

    As a callback it divides each ``fit``, ``validate``, ``test`` and ``predict`` into phases,
    prints them on rank zero at the end, and logs them for each epoch. Every ``log_every_n_steps``
    it logs the recent speed and the time that is left. Give it to every rank.

    Args:
        verbosity_level: Blocks of a higher ``verbosity`` are not timed.
        log_fn: Called as ``log_fn("timer", {"epoch": e, "value": seconds}, {"event": label})``
            for runs 1, 2, 4, 8, ... of a block. The default prints a line.
        skip_first: Drop each block's first run, which often pays for warming up.
        print_summary: Whether to print the table when the Trainer ends.

    Attributes:
        epoch: The epoch that ``log_fn`` is told. It follows the Trainer, and can be set.

    Example:
        >>> timer = Timer(log_fn=lambda name, values, tags: None)
        >>> with timer("sum"):
        ...     total = sum(range(1000))
        >>> [(entry["event"], entry["instances"]) for entry in timer.transcript()]
        [('sum', 1)]
    """

    state_key = "lightning_qdaq.Timer"  # The default, "Timer", is that of Lightning's own.

    def __init__(
        self,
        verbosity_level: int = 1,
        log_fn: Callable[[str, dict[str, float], dict[str, str]], object] | None = None,
        skip_first: bool = False,
        *,
        print_summary: bool = True,
    ) -> None:
        if not isinstance(verbosity_level, (int, Real)):
            raise ArgumentError(f"verbosity_level must be a number, not {verbosity_level!r}.")
        if log_fn is not None and not callable(log_fn):
            raise ArgumentError(
                f"log_fn must be a function of (name, values, tags) or None, not {log_fn!r}."
            )
        self.verbosity_level = verbosity_level
        self.log_fn = print_block if log_fn is None else log_fn
        self.skip_first = skip_first
        self.print_summary = print_summary
        self.epoch: float = 0
        self._stopwatch = Stopwatch()
        self._run: _Run | None = None
        self._finished: dict[str, _Stage] = {}
        self._mailbox = Mailbox(self._take_from_rank)
        # Lightning skips a hook that is not callable. Calling these would cost about as much as
        # all the timing does.
        for hook in _UNUSED_STEP_HOOKS:
            if getattr(type(self), hook) is getattr(Callback, hook):
                setattr(self, hook, None)

    @contextmanager
    def __call__(
        self, label: str, epoch: float | None = None, verbosity: int = 1
    ) -> Iterator[None]:
        """Time a block under ``label``, with the GPU work that it launches, even if it raises."""
        if not isinstance(label, str):
            raise ArgumentError(f"A block's label must be a string, not {label!r}.")
        if verbosity > self.verbosity_level:
            yield
            return
        span = Stretch()
        try:
            yield
        finally:
            span.stop()
            runs = self._stopwatch.add(label, span, self.skip_first)
            if runs.bit_count() == 1:
                values = {"epoch": self.epoch if epoch is None else epoch, "value": span.seconds()}
                self.log_fn("timer", values, {"event": label})

    def phases(self, stage: str | None = None) -> dict[str, float]:
        """Return this rank's seconds per phase, which add up to the wall time of the last ``fit``.

        The phases are ``"data"``, ``"forward"``, ``"backward"``, ``"optimizer"``,
        ``"validation"`` and ``"other"``. A call that is under way gives its figures so far.

        Args:
            stage: ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``. By default ``"fit"``,
                or the latest of the others if there has been no ``fit``.
        """
        if stage is not None and stage not in _STAGES:
            raise ArgumentError(f"stage must be one of {', '.join(_STAGES)}, not {stage!r}.")
        stages = self._stages()
        stage = stage or ("fit" if "fit" in stages else next(reversed(stages), "fit"))
        return dict((stages[stage].usage if stage in stages else Usage()).seconds)

    def transcript(self) -> list[dict[str, Any]]:
        """Return a dict per label: ``event``, ``instances``, ``mean``, ``std`` and ``total``.

        Times are in seconds. ``std`` is the sample standard deviation, and NaN for one run.
        """
        return self._stopwatch.transcript()

    def summary(self) -> str:
        """Return the phases of each stage that has run, and the timed blocks, as text."""
        tables = [stage.table for stage in self._stages().values()]
        return self._with_blocks(tables) or "Nothing has been timed."

    def save_summary(self, path: str | os.PathLike[str]) -> None:
        """Write JSON: per label ``event``, ``average_duration``, ``n_events``, ``total_time``.

        Each phase is one event among the blocks, with a label such as ``"fit/data"``.
        """
        entries = {}
        for name, stage in self._stages().items():
            for phase, seconds in stage.usage.seconds.items():
                entries[f"{name}/{phase}"] = _summary_entry(f"{name}/{phase}", 1, seconds)
        for block in self.transcript():
            label = block["event"]
            entries[label] = _summary_entry(label, block["instances"], block["total"])
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")

    def reset(self) -> None:
        """Forget all blocks and phases. A ``fit`` that is under way counts on from zero."""
        self._stopwatch = Stopwatch()
        self._finished = {}
        if self._run is not None:
            self._run.at_reset = self._run.usage()

    def state_dict(self) -> dict[str, Any]:
        # Phases belong to one call of the Trainer. With no blocks either, the checkpoint has no
        # trace of the Timer, and resumes without one with no warning.
        blocks = self._stopwatch.state()
        return {"blocks": blocks} if blocks else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stopwatch.restore(state_dict.get("blocks", {}))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run is not None:  # Another callback's error kept the last run's end from us.
            self._run.tracker.detach()
        self._run = _Run(getattr(stage, "value", stage), PhaseTracker(trainer))
        self.epoch = trainer.current_epoch

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epoch = trainer.current_epoch  # A resume in mid-epoch has no on_train_epoch_start.
        run = self._run
        if run is None:
            return
        if not pl_module.automatic_optimization:
            run.tracker.follow_manual_optimization(trainer.optimizers)
        logs_steps = trainer.log_every_n_steps > 0  # type: ignore[attr-defined]
        if logs_steps and trainer.loggers and trainer.is_global_zero:
            run.recent = RecentFigures(trainer, run.tracker.glance(), run.batches, run.samples)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epoch = trainer.current_epoch

    def _count_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        run = self._run
        if run is None:
            return
        run.batches += 1
        run.samples += count_samples(batch)
        if run.recent is not None and run.batches >= run.recent.due:
            glance = run.tracker.glance()
            _log(trainer, run.recent.since_last(glance, run.batches, run.samples, batch_idx))

    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _count_batch

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._run is not None and self._run.stage == "validate":
            self._count_batch(trainer, *args, **kwargs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is None:
            return
        epoch = self._report(self._run, self._run.usage())
        figures = {f"time/{phase}": seconds for phase, seconds in epoch.seconds.items()}
        if epoch.samples and epoch.total:
            figures["time/samples_per_second"] = epoch.samples * trainer.world_size / epoch.total
        if trainer.is_global_zero:
            _log(trainer, figures)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._finish(trainer, failed=True)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(trainer, failed=False)

    def _finish(self, trainer: Trainer, failed: bool) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        run.tracker.detach()
        whole = run.usage(failed)
        if run.stage == "fit":
            self._report(run, whole)
        usage = whole - run.at_reset
        # After an error the other ranks may never come to compare their figures.
        ranks = [usage] if failed or trainer.world_size == 1 else _gather(trainer, usage)
        title = f"{run.stage} (interrupted)" if failed else run.stage
        table = phase_table(title, ranks, _advice(trainer, run.stage))
        self._finished.pop(run.stage, None)
        self._finished[run.stage] = _Stage(usage, table)
        if not failed:
            self._mailbox.send(trainer, (self._finished, self._stopwatch))
        if self.print_summary and trainer.is_global_zero:
            # Reading the blocks would wait for a GPU that may be stuck.
            print(table if failed else self._with_blocks([table]), flush=True)
        if whole.batches and not (failed or whole.seconds["forward"] or run.stage == "validate"):
            warnings.warn(
                "Timer could not tell the phases apart, since the Trainer's profiler did not "
                "announce the steps. Use a profiler whose profile() calls start() and stop().",
                stacklevel=2,
            )

    def _report(self, run: _Run, now: Usage) -> Usage:
        """Hand the sweep what has passed since the last report, and return it."""
        passed, run.at_report = now - run.at_report, now
        report_phases(passed.seconds)
        return passed

    def _take_from_rank(self, figures: tuple[dict[str, _Stage], Stopwatch]) -> None:
        """The spawned rank began with a copy of this Timer, so it has the earlier figures too."""
        self._finished, self._stopwatch = figures

    def _stages(self) -> dict[str, _Stage]:
        run = self._run
        if run is None:
            return self._finished
        usage = run.usage() - run.at_reset
        earlier = {name: stage for name, stage in self._finished.items() if name != run.stage}
        return earlier | {run.stage: _Stage(usage, phase_table(f"{run.stage} (so far)", [usage]))}

    def _with_blocks(self, tables: list[str]) -> str:
        transcript = self.transcript()
        return "\n\n".join([*tables, block_table(transcript)] if transcript else tables)


def _log(trainer: Trainer, figures: dict[str, float]) -> None:
    # Not through self.log: in callback_metrics, timings would make equal runs differ.
    for logger in trainer.loggers:
        logger.log_metrics(figures | {"epoch": trainer.current_epoch}, step=trainer.global_step)


def _advice(trainer: Trainer, stage: str) -> str:
    if stage == "fit":
        loaders = fit_loop.train_loaders(trainer)
    else:
        loaders = evaluation_loop.loaders(evaluation_loop.loop_of(trainer, stage))
    return loader_advice(loaders, trainer.num_devices)


def _summary_entry(label: str, count: int, total: float) -> dict[str, Any]:
    return {
        "event": label,
        "average_duration": total / count,
        "n_events": count,
        "total_time": total,
    }


def _gather(trainer: Trainer, usage: Usage) -> list[Usage]:
    # Each rank fills its row and they are summed: the strategy's all_gather warns of deprecation.
    row = [*usage.seconds.values(), usage.batches, usage.samples]
    rows = torch.zeros(trainer.world_size, len(row), dtype=torch.float64, device="cpu")
    rows[trainer.global_rank] = rows.new_tensor(row)
    rows = trainer.strategy.reduce(rows.to(trainer.strategy.root_device), reduce_op="sum")
    return [
        Usage(dict(zip(PHASES, seconds, strict=True)), int(batches), int(samples))
        for *seconds, batches, samples in rows.tolist()
    ]
