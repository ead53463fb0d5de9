"""The trial's side of an attempt: it keeps count of the history, and sends to the launcher."""

from __future__ import annotations

import math
import numbers
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lightning_qdaq.errors import ArgumentError, Pruned
from lightning_qdaq.runtime.messages import Assignment, Rules
from lightning_qdaq.runtime.seed_watch import SeedWatch
from lightning_qdaq.runtime.stages import Stage, damage_note, is_damaged
from lightning_qdaq.runtime.values import as_number, plain_report
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import (
    RETURNED,
    Cause,
    Doubt,
    Phases,
    Progress,
    Report,
    Resumed,
    is_of_fit,
)
from lightning_qdaq.system.channel import Channel
from lightning_qdaq.trial import Trial, current_trial

if TYPE_CHECKING:
    import lightning
    import torch

_SIGN_OF_LIFE_SECONDS = 0.5


class Link(Protocol):
    def send(self, message: Progress) -> bool:
        """Pass on ``message``. Return whether to prune, if it is a report that awaits a verdict."""


class ChannelLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def send(self, message: Progress) -> bool:
        self._channel.send(message)
        if isinstance(message, Report) and message.awaits_verdict:
            return bool(self._channel.receive().prune)
        return False


@dataclass(frozen=True)
class Context:
    """The facts of one process of one attempt.

    Attributes:
        cuda_indices: The slot's GPUs as CUDA counts them in this process.
        evaluated: For an evaluation, the checkpoint that it is given.
    """

    rules: Rules
    id: str
    name: str
    seed: int
    attempt: int
    dir: Path
    log: Path | None
    slot: list[int | str]
    rank: int
    world_size: int
    cuda_indices: list[int]
    marks: list[dict[str, float]]
    evaluated: Path | None = None

    @classmethod
    def of(cls, rules: Rules, given: Assignment, rank: int, *, masked: bool) -> Context:
        gpus = [device for device in given.slot if isinstance(device, int)]
        return cls(
            rules=rules,
            id=given.id,
            name=given.name,
            seed=given.seed,
            attempt=given.attempt,
            dir=given.dir,
            log=given.log,
            slot=given.slot,
            rank=rank,
            world_size=rules.role.world_size(given.slot),
            cuda_indices=list(range(len(gpus))) if masked else gpus,
            marks=given.marks,
            evaluated=given.evaluated,
        )


class _WatchedTrial(Trial):
    """Tells its session when the code reads the seed, by which it may seed its own generators."""

    def __getattribute__(self, name: str) -> Any:
        if name == "seed":
            super().__getattribute__("_runtime").seed_watch.has_other_way = True
        return super().__getattribute__(name)


class Session:
    """One process's side of an attempt.

    Attributes:
        count: How many entries the history has, as far as this attempt knows.
        signal: The signal that asked the trial to stop.
        stage: The part of the trial that runs now, among the ``stages`` that it has entered.
        source: What the reports come from just now.
        on_report: Is told each report's index and entry.
        best: The best value of the monitor so far, lowest best.
        monitor_sources: Where this attempt's values of the monitor have come from.
        finds_batch_size: Whether a Trainer has searched for a batch size.
        is_program: Whether this is a program that a ``Command`` started.
        lock: Is held while a message is sent.
    """

    def __init__(self, context: Context, link: Link, *, is_program: bool = False) -> None:
        self.context = context
        self.is_program = is_program
        self.count = 0
        self.stages: dict[str, Stage] = {}
        self.source: str | None = None
        self.on_report: Callable[[int, Mapping[str, Any]], None] | None = None
        self.best: float | None = None
        self.monitor_sources: set[str | None] = set()
        self.seed_watch = SeedWatch(context.seed, self.send)
        self.seed_watch.has_other_way = is_program  # Its command line may hold the seed.
        self.finds_batch_size = False
        self.pruned = False
        self.signal: int | None = None
        self.phases: dict[str, float] = {}
        self._link = link
        self.lock = threading.RLock()
        self._next_sign = 0.0
        self._entered: Stage | None = None
        self._model: weakref.ref[Any] | None = None  # That of the latest fit.
        self._model_count = 0
        self._training: str | None = None

    @property
    def stage(self) -> Stage:
        return self._entered or self._stage("", self.context.dir / paths.CHECKPOINTS)

    def checkpoint(self) -> Path | None:
        resumed = self.stage.checkpoint
        if self.context.evaluated and self._entered is None:
            return self.context.evaluated
        return resumed

    @contextmanager
    def staging(self, name: str | int) -> Iterator[None]:
        if not isinstance(name, str | numbers.Integral) or name == "":
            raise ArgumentError(f"A stage's name is a string or an integer, not {name!r}.")
        outer, folder = self._entered, paths.stage_folder(self.stage.folder, str(name))
        path = folder.relative_to(self.context.dir / paths.CHECKPOINTS)
        self._entered = self._stage(path.as_posix(), folder)
        try:
            yield
        finally:
            self._entered = outer

    def _stage(self, name: str, folder: Path) -> Stage:
        if name not in self.stages:
            last = folder / paths.LAST_CHECKPOINT
            resumes = self.context.attempt > 1 and last.exists()
            if resumes and is_damaged(last):
                resumes = False
                self.send(Doubt(damage_note(os.path.relpath(last, self.context.dir))))
            self.stages[name] = Stage(name, folder, last if resumes else None)
        return self.stages[name]

    def trial(self, params: dict[str, Any]) -> Trial:
        context = self.context
        self.checkpoint()  # Now, before this attempt has written one.
        return _WatchedTrial(
            params=params,
            seed=context.seed,
            id=context.id,
            name=context.name,
            dir=context.dir,
            attempt=context.attempt,
            slot=list(context.slot),
            rank=context.rank,
            _runtime=self,
        )

    def trainer(self, options: dict[str, Any]) -> lightning.Trainer:
        from lightning_qdaq.runtime.lightning.trainer import build_trainer

        return build_trainer(self, options)

    def device(self) -> torch.device:
        import torch

        indices = self.context.cuda_indices
        return torch.device("cuda", indices[self.context.rank]) if indices else torch.device("cpu")

    def report(self, metrics: Mapping[str, object]) -> None:
        """Add an entry for ``trial.report``, and end the trial if it is pruned."""
        if self.count == 0:
            self._skip_what_came_before(metrics)
            if self.is_program:
                self.seed_watch.report_program()
        self.record(metrics, may_prune=True)
        if self.pruned:
            raise Pruned

    def record_returned(self, metrics: Mapping[str, object]) -> None:
        """Add the dict that the function has returned."""
        with self.reporting_from(RETURNED):
            self.record(metrics)

    @contextmanager
    def reporting_from(self, source: str) -> Iterator[None]:
        outer, self.source = self.source, source
        try:
            yield
        finally:
            self.source = outer

    def note_fit(self, model: object) -> None:
        """Take the reports that follow this fit to be about ``model``."""
        if self._model is None or self._model() is not model:
            self._model = weakref.ref(model)
            self._model_count += 1
        self._training = f"{self.stage.name}/model {self._model_count}".removeprefix("/")
        self.seed_watch.fit_count += 1

    def add_phases(self, seconds: Mapping[str, float]) -> None:
        totals = {name: self.phases.get(name, 0.0) + float(s) for name, s in seconds.items()}
        self.send(Phases(self.phases | totals))

    def as_loss(self, value: float) -> float:
        """Return a value of the monitor with the sign that makes the lowest the best."""
        return self.context.rules.objective.as_loss(value)

    def note_loss(self, loss: float) -> None:
        if not math.isnan(loss) and (self.best is None or loss < self.best):
            self.best = loss

    def show_life(self) -> None:
        """Touch the log, whose time of change tells how long the trial has been silent."""
        now = time.monotonic()
        if now >= self._next_sign and self.context.log:
            self._next_sign = now + _SIGN_OF_LIFE_SECONDS
            with suppress(OSError):
                os.utime(self.context.log)

    def note_signal(self, number: int) -> None:
        self.signal = self.signal or number

    def record(
        self, metrics: Mapping[str, object], *, may_prune: bool = False, amend: bool = False
    ) -> None:
        """Add an entry to the history, or with ``amend`` replace the last."""
        monitor = self.context.rules.monitor
        entry = plain_report(metrics)
        if monitor in entry and as_number(entry[monitor]) is None:
            raise ArgumentError(
                f"The monitor {monitor!r} must be a number, not {entry[monitor]!r}."
            )
        if not entry:
            return
        with self.lock:
            report = Report(
                index=self.count - 1 if amend else self.count,
                metrics=entry,
                awaits_verdict=may_prune and self.context.rules.prunes and monitor in entry,
                source=self.source,
                training=None if is_of_fit(self.source) else self._current_training(),
            )
            self.send(report)
            if self.on_report:
                self.on_report(self.count - 1, entry)
            if monitor in entry:
                self.monitor_sources.add(self.source)
                self.note_loss(self.as_loss(entry[monitor]))

    def send(self, message: Progress, *, from_any_rank: bool = False) -> bool:
        """Pass on rank 0's progress, and return whether the trial is pruned."""
        with self.lock:
            if isinstance(message, Report):
                self.count = message.index + 1
                self.show_life()
            elif isinstance(message, Resumed):
                self.count = message.count
            elif isinstance(message, Phases):
                self.phases = message.seconds
            is_passed_on = self.context.rank == 0 or from_any_rank or isinstance(message, Cause)
            if is_passed_on and self._link.send(message):
                self.pruned = True
            return self.pruned

    def _current_training(self) -> str | None:
        """Return what a report outside a fit is about: the last model, or else the stage."""
        if self._training is None and self._entered:
            return self._entered.name
        return self._training

    def _skip_what_came_before(self, first: Mapping[str, object]) -> None:
        """Go on in the history where code that resumes by its own means says that it is.

        It shows that by the ``step`` or ``epoch`` of its first report.
        """
        for clock in ("step", "epoch"):
            now = as_number(first.get(clock))
            if now is None:
                continue
            earlier = [i for i, mark in enumerate(self.context.marks) if mark.get(clock, now) < now]
            if earlier:
                self.send(Resumed(earlier[-1] + 1))
            return


def current_session() -> Session | None:
    trial = current_trial()
    return trial._runtime if trial and isinstance(trial._runtime, Session) else None
