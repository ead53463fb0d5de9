"""What a checkpoint holds, beyond Lightning's own, for its fit to go on exactly.

It is stored as plain containers and tensors, so that it loads with ``weights_only=True``.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from lightning_qdaq.callbacks.resuming import generators, migration
from lightning_qdaq.callbacks.resuming.data import DataDigest
from lightning_qdaq.callbacks.resuming.migration import FORMAT, KEY, TRIAL_KEY


class Point(Enum):
    """A place in the fit loop at which a checkpoint is written."""

    STEP = "step"  # After a step and its hooks. A validation that is due comes next.
    VALIDATION = "validation"  # In the callbacks' ``on_validation_end``.
    STEP_END = "step end"  # After the step's validation, if it has one.
    EPOCH = "epoch"  # After the hooks of an epoch's end.
    END = "end"  # After ``on_train_end``.
    UNKNOWN = "unknown"  # Within an epoch, with too little saved to go on from there.

    @property
    def is_within_epoch(self) -> bool:
        return self in (Point.STEP, Point.VALIDATION, Point.STEP_END)


@dataclass(frozen=True)
class EpochState:
    """How far one rank has come in an epoch.

    Attributes:
        loop: The counters of the fit loop, and the states of loaders that have one.
        before_loaders: The generators from which the loaders were made.
        before_epoch: Those with which the epoch began.
        sums: What ``self.log(on_epoch=True)`` has added up.
        prefetched: The batches drawn ahead, or ``None`` if a checkpoint cannot hold them.
        fetched: How many batches a step that takes ``dataloader_iter`` has drawn.
        gradients: Those that are being accumulated, by the name of their parameter.
    """

    loop: dict[str, Any] | None
    before_loaders: generators.State | None
    before_epoch: generators.State | None
    skips_plateau_step: bool
    sums: list[dict[str, Any]]
    prefetched: list[Any] | None
    fetched: int | None = None
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class RankState:
    """One rank at one point.

    Attributes:
        is_exact: Whether going on from here gives the unbroken run.
        last_reload: The epoch in which the training loaders were made.
        plateau_steps: The metric for each plateau scheduler that the epoch has yet to step.
        metrics: The states of the module's torchmetrics.
        logged: The Trainer's ``callback_metrics``.
        last_step: If the fit ended within an epoch, the state from before that epoch was closed.
    """

    point: Point
    is_exact: bool
    generators: generators.State | None
    last_reload: float
    has_validated: bool
    plateau_steps: dict[int, float]
    metrics: dict[str, Any]
    logged: dict[str, torch.Tensor]
    data: DataDigest | None = None
    epoch: EpochState | None = None
    last_step: RankState | None = None

    def position_only(self) -> RankState:
        """Return it for a rank or a trial that has random numbers and sums of its own."""
        epoch = self.epoch
        if epoch is not None:
            epoch = EpochState(
                epoch.loop, None, None, epoch.skips_plateau_step, [], None, epoch.fetched
            )
        last_step = self.last_step.position_only() if self.last_step else None
        return dataclasses.replace(
            self, generators=None, metrics={}, data=None, epoch=epoch, last_step=last_step
        )


@dataclass(frozen=True)
class ResumeState:
    """All ranks at one point.

    Attributes:
        seed: ``PL_GLOBAL_SEED``.
        stopped_by: The ``state_key`` of each ``EarlyStopping`` that has ended the fit.
    """

    seed: str | None
    stopped_by: list[str]
    ranks: dict[int, RankState]

    @property
    def first(self) -> RankState:
        return self.ranks[min(self.ranks)]

    def of_rank(self, rank: int) -> RankState:
        return self.ranks.get(rank) or self.first.position_only()

    def write_to(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {"format": FORMAT, **_to_plain(self)}

    @classmethod
    def read_from(cls, checkpoint: dict[str, Any]) -> ResumeState | None:
        plain = migration.resume_state(checkpoint)
        if plain is None:
            return None
        ranks = {rank: _rank_from_plain(each) for rank, each in plain["ranks"].items()}
        return cls(plain["seed"], plain["stopped_by"], ranks)


@dataclass(frozen=True)
class FitDigests:
    """What tells one fit of a trial from another."""

    model: str
    data: str


@dataclass(frozen=True)
class Best:
    """The best value of a fit so far, lowest best.

    Attributes:
        metric: The sweep's ``monitor``, or the name that was probably meant by it.
    """

    monitor: str | None
    metric: str | None
    mode: str | None
    loss: float | None


@dataclass(frozen=True)
class TrialState:
    """Where a sweep's trial stood. What an older checkpoint lacks is ``None``.

    Attributes:
        reports: How many entries the history had.
        unreported: The names in ``callback_metrics`` whose values the history did not have yet.
        fit: The number of the fit within its ``stage``.
        is_whole: Whether the trial had recorded all that came before this checkpoint.
        fit_digests: Those of the stage's fits so far, by their numbers.
        savers: For each ``ModelCheckpoint``, what decides when it saves next.
    """

    id: str
    attempt: int
    reports: int
    stopped: bool
    unreported: list[str]
    stage: str | None
    fit: int | None
    is_whole: bool = True
    fit_digests: dict[int, FitDigests] = field(default_factory=dict)
    best: Best | None = None
    batch_sizes: list[int] | None = None
    savers: dict[str, dict[str, Any]] = field(default_factory=dict)

    def write_to(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[TRIAL_KEY] = {"format": FORMAT, **_to_plain(self)}

    @classmethod
    def read_from(cls, checkpoint: dict[str, Any]) -> TrialState | None:
        plain = migration.trial_state(checkpoint)
        if plain is None:
            return None
        digests = {number: FitDigests(**each) for number, each in plain["fit_digests"].items()}
        best = plain["best"] and Best(**plain["best"])
        records: dict[str, Any] = {"fit_digests": digests, "best": best}
        return cls(**plain | records)


def is_plain(value: object) -> bool:
    """Whether a checkpoint that holds it still loads with ``weights_only=True``."""
    if type(value) is dict:
        return is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)


_RECORDS = (ResumeState, RankState, EpochState, DataDigest, TrialState, FitDigests, Best)


def _to_plain(value: Any) -> Any:
    if isinstance(value, Point):
        return value.value
    if isinstance(value, _RECORDS):
        return _to_plain(vars(value))
    if type(value) is dict:
        return {key: _to_plain(item) for key, item in value.items()}
    return value


def _rank_from_plain(plain: dict[str, Any]) -> RankState:
    records: dict[str, Any] = {
        "point": Point(plain["point"]),
        "data": plain["data"] and DataDigest(**plain["data"]),
        "epoch": plain["epoch"] and EpochState(**plain["epoch"]),
        "last_step": plain["last_step"] and _rank_from_plain(plain["last_step"]),
    }
    return RankState(**plain | records)
