"""Check a sweep's arguments, before anything is started or written."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.backends.pool import start_method
from lightning_qdaq.backends.ray_requests import parse_request
from lightning_qdaq.devices.slots import Slot, find_slots
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.sweep import space
from lightning_qdaq.sweep.search import Search
from lightning_qdaq.sweep.space import TrialSpec
from lightning_qdaq.worker.command import Command
from lightning_qdaq.worker.messages import Rules, Style


@dataclass(frozen=True)
class Options:
    """The keywords of ``run_sweep``, as they were given."""

    configs: Any = None
    search: Search | None = None
    seeds: Any = (0,)
    devices: Any = "auto"
    trials_per_device: int = 1
    out: str | os.PathLike[str] | None = None
    monitor: str | None = None
    mode: Mode | None = None
    timeout: float | None = None
    retries: int = 0
    on_failure: str = "raise"
    on_change: str = "warn"
    threads: int | None = None
    min_free_fraction: float = 0.9
    backend: str = "local"
    progress: bool = True


@dataclass(frozen=True)
class Plan:
    """A sweep whose arguments are sound.

    Attributes:
        trials: Empty under a search, which adds ``constants`` to each of its proposals.
        slots: Empty on Ray, where they depend on the cluster.
    """

    function: Callable[..., object] | None
    options: Options
    trials: list[TrialSpec]
    slots: list[Slot]
    seeds: list[int] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    style: Style = "trial"
    group_timeout: timedelta = Rules.group_timeout

    @property
    def size(self) -> int:
        search = self.options.search
        return search.n_trials * len(self.seeds) if search else len(self.trials)

    @property
    def mode(self) -> Mode:
        return self.options.mode or "min"

    @property
    def out(self) -> Path | None:
        return None if self.options.out is None else Path(self.options.out).expanduser().absolute()


def make_plan(fn: Callable[..., object], grid: object = None, **keywords: Any) -> Plan:
    options = Options(**keywords)
    check_callable("fn", fn, "the trial")
    check_options(options)
    seeds = space.check_seeds(options.seeds)
    trials, constants = [], {}
    if options.search is None:
        trials = space.expand(grid, options.configs, seeds)
        name_sets = {tuple(trial.params) for trial in trials}
    else:
        constants = space.constants(grid)
        _check_search(options, constants)
        name_sets = {(*options.search.names, *constants)}
    if isinstance(fn, Command):
        for names in name_sets:
            fn.check(names)
        if options.backend != "ray":
            fn.check_program()
    return Plan(fn, options, trials, plan_slots(options), seeds, constants)


def check_callable(name: str, function: object, argument: str) -> None:
    if not callable(function):
        hint = " To run a program, pass Command(...)." if isinstance(function, str) else ""
        raise ArgumentError(f"{name} must be callable, not a {type(function).__name__}.{hint}")
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError as error:
        raise ArgumentError(f"{name} must take one argument, {argument}: {error}.") from None


def check_options(options: Options) -> None:
    checks.one_of("backend", options.backend, ("local", "inline", "ray"))
    checks.one_of("on_failure", options.on_failure, ("raise", "stop", "continue"))
    checks.one_of("on_change", options.on_change, ("warn", "error", "rerun"))
    checks.whole_number("trials_per_device", options.trials_per_device, 1)
    checks.whole_number("retries", options.retries, 0)
    checks.fraction("min_free_fraction", options.min_free_fraction)
    if options.threads is not None:
        checks.whole_number("threads", options.threads, 1)
    if options.timeout is not None:
        checks.seconds("timeout", options.timeout)
    if options.mode is not None:
        checks.one_of("mode", options.mode, ("min", "max"))
    if options.monitor is not None:
        if not isinstance(options.monitor, str) or not options.monitor:
            raise ArgumentError(f"monitor must be a metric's name, not {options.monitor!r}.")
        if options.mode is None:
            raise ArgumentError(f"monitor={options.monitor!r} needs mode='min' or mode='max'.")
    if not isinstance(options.progress, bool):
        raise ArgumentError(f"progress must be True or False, not {options.progress!r}.")
    if options.out is not None:
        if not isinstance(options.out, str | os.PathLike) or not os.fspath(options.out):
            raise ArgumentError(f"out must be a folder's path, not {options.out!r}.")
        if "://" in os.fspath(options.out) or "\0" in os.fspath(options.out):
            raise ArgumentError(f"out must be a folder on a file system, not {options.out!r}.")
        if os.path.isfile(os.path.expanduser(options.out)):
            raise ArgumentError(f"out must be a folder, but {options.out} is a file.")


def plan_slots(options: Options) -> list[Slot]:
    if options.backend == "ray":
        parse_request(options.devices)
        return []
    slots = find_slots(options.devices)
    if options.backend == "local":
        start_method()
        return slots
    reason = "backend='inline' runs one trial at a time in this process, so it cannot"
    if options.timeout is not None:
        raise ArgumentError(f"{reason} enforce a timeout. Leave it out.")
    if any(len(slot.devices) > 1 for slot in slots):
        raise ArgumentError(f"{reason} use a slot of several devices. List single ones.")
    return slots


def _check_search(options: Options, constants: dict[str, Any]) -> None:
    search = options.search
    if not isinstance(search, Search):
        raise ArgumentError(f"search must be an OptunaSearch, not a {type(search).__name__}.")
    if options.configs is not None:
        raise ArgumentError("Pass search or configs, not both: a search makes the configurations.")
    if both := [name for name in constants if name in search.names]:
        raise ArgumentError(f"{both[0]!r} is in both grid and search. Keep it in one of them.")
    search.check(options.mode or "min")
