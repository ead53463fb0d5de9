"""The state machine that follows a Trainer from phase to phase.

A callback's hooks cannot draw the lines. Between two batches they see the loader, the loggers, the
progress bar and checkpoints as one stretch, and they miss the start of each further LBFGS closure.
Lightning announces all of these to its profiler, so the machine listens there.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from lightning_qdaq.callbacks.timing.clocks import clock_for

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from torch.optim import Optimizer
    from torch.utils.hooks import RemovableHandle

PHASES = ("data", "forward", "backward", "optimizer", "validation", "other")

# What follows a manual backward is clipping if a step comes next, and otherwise a forward pass.
_UNDECIDED = "undecided"
_MANUAL_STEP = "optimizer_step"

# The phase that begins with each action, by the last part of the action's name.
_COMMON = {
    "run_training_epoch": "data",
    "train_dataloader_next": "data",
    "on_train_batch_start": "other",
    "training_step": "forward",
    "on_before_backward": "backward",
    "on_before_optimizer_step": "optimizer",
    "on_train_batch_end": "other",
    "on_train_epoch_end": "other",
    "on_sanity_check_start": "validation",
    "on_validation_model_zero_grad": "validation",
    "on_validation_model_eval": "validation",
    "on_validation_end": "other",
    "on_sanity_check_end": "other",
    "test_next": "data",
    "on_test_batch_start": "other",
    "test_step": "forward",
    "on_test_batch_end": "other",
    "on_test_epoch_end": "other",
    "predict_next": "data",
    "on_predict_batch_start": "other",
    "predict_step": "forward",
    "on_predict_batch_end": "other",
    "on_predict_epoch_end": "other",
}
_AUTOMATIC = _COMMON | {
    "optimizer_step": "optimizer",
    "on_before_zero_grad": "optimizer",
    "lr_scheduler_step": "optimizer",
}
_MANUAL = _COMMON | {"on_after_backward": _UNDECIDED}


@dataclass(frozen=True)
class Glance:
    """The host's time so far, and the seconds per phase that the device has accounted for."""

    wall: float
    seconds: Mapping[str, float]


class _Transitions(dict[str, str | None]):
    """The phase for each action's full name, worked out once: a step has dozens of actions."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        self._rules = rules

    def __missing__(self, action: str) -> str | None:
        self[action] = self._rules.get(action.rpartition(".")[2])
        return self[action]


class PhaseTracker:
    """Charges every moment, from its making until ``detach``, to exactly one phase."""

    def __init__(self, trainer: Trainer) -> None:
        self._started = perf_counter()
        self._clock = clock_for(trainer.strategy.root_device)
        self._phase = self._previous = "other"
        self._transitions = _Transitions(_AUTOMATIC)
        self._hooks: list[RemovableHandle] = []
        self._shadowed: list[tuple[object, str, object]] = []
        self._profiler = trainer.profiler  # type: ignore[attr-defined]
        self._profiler_start = self._shadow(self._profiler, "start", self._action_started)
        self._profiler_stop: Callable[[str], None] | None = None
        # A step has some twenty actions, so even a call that does nothing shows in its time.
        self._is_profiled = (
            getattr(self._profiler_start, "__qualname__", None) != "PassThroughProfiler.start"
        )
        if _fetches_in_step(trainer.lightning_module):
            self._follow_stops()
        # It starts the loader's workers and may fetch a batch, with no action of its own.
        self._setup_data = self._shadow(trainer.fit_loop, "setup_data", self._open_loader)

    def follow_manual_optimization(self, optimizers: Iterable[Optimizer]) -> None:
        self._transitions = _Transitions(_MANUAL)
        self._follow_stops()
        for optimizer in optimizers:
            # Wrappers that skip Optimizer.__init__ take no hooks. Lightning announces their steps.
            with suppress(AttributeError):
                self._hooks.append(optimizer.register_step_pre_hook(self._step_started))
                self._hooks.append(optimizer.register_step_post_hook(self._step_stopped))

    def read(self, failed: bool = False) -> dict[str, float]:
        """Return the seconds per phase so far, which add up to the wall time.

        After a failure a GPU may be broken, or stuck waiting for a rank that died. It is then not
        waited for, and the time that it has not accounted for counts as ``"other"``.
        """
        with suppress(RuntimeError) if failed else nullcontext():
            self._enter(self._phase)
            self._clock.settle(wait=not failed)
        seconds = {phase: self._clock.seconds.get(phase, 0.0) for phase in PHASES[:-1]}
        wall = perf_counter() - self._started
        return seconds | {"other": max(wall - sum(seconds.values()), 0.0)}

    def glance(self) -> Glance:
        """Return the figures so far, without waiting for a GPU."""
        self._enter(self._phase)
        self._clock.settle(wait=False)
        seconds = {phase: self._clock.seconds.get(phase, 0.0) for phase in PHASES}
        return Glance(perf_counter() - self._started, seconds)

    def detach(self) -> None:
        """Leave the Trainer as it was found."""
        for hook in self._hooks:
            hook.remove()
        for owner, name, previous in self._shadowed:
            if previous is None:
                vars(owner).pop(name, None)
            else:
                setattr(owner, name, previous)

    def _shadow(self, owner: object, name: str, replacement: object) -> Callable[..., None]:
        original: Callable[..., None] = getattr(owner, name)
        self._shadowed.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, replacement)
        return original

    def _follow_stops(self) -> None:
        if self._profiler_stop is None:
            self._profiler_stop = self._shadow(self._profiler, "stop", self._action_stopped)

    def _enter(self, phase: str) -> None:
        ended = self._phase
        if ended is _UNDECIDED:
            ended = "optimizer" if phase == "optimizer" else "forward"
        self._clock.lap(ended)
        self._phase, self._previous = phase, ended

    def _action_started(self, action_name: str) -> None:
        phase = self._transitions[action_name]
        if phase is not None and phase != self._phase:
            self._enter(phase)
        if self._is_profiled:
            self._profiler_start(action_name)

    def _action_stopped(self, action_name: str) -> None:
        assert self._profiler_stop is not None
        self._profiler_stop(action_name)
        if action_name == _MANUAL_STEP:
            self._step_stopped()
        elif self._phase == "data" and self._previous == "forward":
            self._enter("forward")  # The step has fetched a batch itself, and goes on.

    def _open_loader(self) -> None:
        self._within("data", self._setup_data)

    def _within(self, phase: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self._phase
        self._enter(phase)
        result = work(*args, **kwargs)
        self._enter(outer)
        return result

    def _step_started(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._enter("optimizer")
        if callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": partial(self._within, "forward", kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], partial(self._within, "forward", args[1]), *args[2:])
        return args, kwargs

    def _step_stopped(self, *_: object) -> None:
        # A step that wraps another ends twice, and what lies between is the optimizer's too.
        self._phase = "optimizer"
        self._enter("forward")


def _fetches_in_step(module: LightningModule) -> bool:
    steps = (module.training_step, module.test_step, module.predict_step)
    return any("dataloader_iter" in inspect.signature(step).parameters for step in steps)
