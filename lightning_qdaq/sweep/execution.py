"""Carry out a plan: open the folder, start the backend, run, and answer for the result."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_qdaq.backends.base import Backend
from lightning_qdaq.backends.inline import InlineBackend
from lightning_qdaq.backends.lanes import Lanes
from lightning_qdaq.backends.local import LocalBackend
from lightning_qdaq.backends.ray_requests import cluster_slots
from lightning_qdaq.devices.discovery import usable_cores
from lightning_qdaq.devices.leases import Claimant, script_name
from lightning_qdaq.errors import QdaqError, SweepError
from lightning_qdaq.sweep import announcements
from lightning_qdaq.sweep.cargo import Cargo, pack_cargo
from lightning_qdaq.sweep.changes import heed_earlier_code
from lightning_qdaq.sweep.code import Fingerprint
from lightning_qdaq.sweep.folder import SweepFolder
from lightning_qdaq.sweep.ledger import Call, Ledger
from lightning_qdaq.sweep.plan import Plan
from lightning_qdaq.sweep.progress import ProgressView
from lightning_qdaq.sweep.results import SweepResults
from lightning_qdaq.sweep.scheduler import Scheduler
from lightning_qdaq.sweep.screens import Screen, choose_screen
from lightning_qdaq.sweep.supply import SearchSupply, Supply
from lightning_qdaq.worker.command import Command
from lightning_qdaq.worker.messages import Outcome, Rules, Setup
from lightning_qdaq.worker.processes import KEEPER_VARIABLE


@dataclass(frozen=True)
class Ending:
    results: SweepResults
    last_outcome: Outcome | None

    def checked(self, on_failure: str) -> SweepResults:
        if self.results.failed and on_failure != "continue":
            raise SweepError(announcements.failures(self.results), self.results)
        return self.results


def execute(plan: Plan) -> Ending:
    _refuse_rerun_by_lightning()
    cargo = pack_cargo(plan)
    screen = choose_screen(
        redraw=plan.options.progress and plan.style == "trial" and plan.options.backend != "inline"
    )
    keeps_folder = plan.style == "trial" or plan.out is not None
    with ExitStack() as stack:
        if plan.options.backend == "ray":
            plan = stack.enter_context(_on_cluster(plan))
        out = plan.out if keeps_folder else Path(stack.enter_context(TemporaryDirectory("-qdaq")))
        folder = stack.enter_context(closing(SweepFolder(out)))
        rules = _begin_call(plan, folder, cargo.code)
        search = plan.options.search
        supply = SearchSupply(plan, folder, search) if search else Supply(plan, folder)
        kept_in = folder.root if keeps_folder else None
        for line in announcements.opening(plan, supply, rules.threads, kept_in):
            screen.say(line)
        scheduler = _run(plan, folder, supply, cargo, rules, screen) if supply.remaining else None
        results = _results(plan, folder.ledger, supply, kept_in)
    if scheduler and scheduler.interrupts.received:
        screen.say(announcements.interruption(plan, results))
        scheduler.interrupts.pass_on()
    elif plan.options.progress:
        screen.say(announcements.closing(results))
    return Ending(results, scheduler.last_outcome if scheduler else None)


@contextmanager
def _on_cluster(plan: Plan) -> Iterator[Plan]:
    from lightning_qdaq.backends.ray_cluster import joined, living_nodes

    with joined():
        nodes = [node.resources for node in living_nodes()]
        slots = cluster_slots(plan.options.devices, plan.options.threads or 1, nodes)
        yield replace(plan, slots=slots[: plan.size])  # Each one costs a process of Ray's.


def _run(
    plan: Plan, folder: SweepFolder, supply: Supply, cargo: Cargo, rules: Rules, screen: Screen
) -> Scheduler:
    view = ProgressView(screen, folder.ledger, supply.kept, verbose=plan.options.progress)
    with closing(view), closing(_start_backend(plan, folder, cargo, rules)) as backend:
        scheduler = Scheduler(plan, folder, supply, backend, view)
        with scheduler.interrupts:
            scheduler.run()
    return scheduler


def _start_backend(plan: Plan, folder: SweepFolder, cargo: Cargo, rules: Rules) -> Backend:
    options = plan.options
    needs_torch = not isinstance(plan.function, Command)
    setup = Setup(rules, cargo.function, cargo.caller, needs_torch, folder.guard)
    if options.backend == "ray":
        from lightning_qdaq.backends.ray import RayBackend

        return RayBackend(setup, plan.slots, options.trials_per_device, folder.root)
    purpose = (
        f"the sweep in {folder.root}" if plan.style == "trial" else f"the script {script_name()}"
    )
    claimant = Claimant(plan.slots, options.min_free_fraction, purpose)
    lanes = Lanes(plan.slots, options.trials_per_device, claimant)
    if options.backend == "inline" and plan.function is not None:
        return InlineBackend(plan.function, rules, lanes)
    return LocalBackend(setup, lanes)


def _begin_call(plan: Plan, folder: SweepFolder, code: Fingerprint) -> Rules:
    options, calls = plan.options, folder.ledger.calls
    if plan.style == "trial":
        heed_earlier_code(folder.ledger, code, options.on_change)
    # The thread count changes results, so a folder keeps the one that it has.
    threads = int(options.threads or (calls[-1].threads if calls else _share_of_cores(plan)))
    folder.record_call(Call(options.monitor, plan.mode, threads, code))
    return Rules(
        style=plan.style,
        threads=threads,
        monitor=options.monitor,
        mode=plan.mode,
        timeout=None if options.timeout is None else float(options.timeout),
        prunes=bool(options.search and options.monitor and len(plan.seeds) == 1),
        group_timeout=plan.group_timeout,
    )


def _share_of_cores(plan: Plan) -> int:
    if plan.options.backend == "ray":
        return 1
    sizes = [len(slot.devices) if plan.style != "job" else 1 for slot in plan.slots]
    lanes = sorted(sizes * plan.options.trials_per_device, reverse=True)
    at_once = 1 if plan.options.backend == "inline" else plan.size
    return max(usable_cores() // sum(lanes[:at_once]), 1)


def _results(plan: Plan, ledger: Ledger, supply: Supply, out: Path | None) -> SweepResults:
    trials = [ledger.result(ledger.records[t.id], t.params) for t in supply.trials.values()]
    if out is None:
        trials = [replace(trial, dir=None, checkpoint=None) for trial in trials]
    return SweepResults(trials, monitor=plan.options.monitor, mode=plan.mode, out=out)


def _refuse_rerun_by_lightning() -> None:
    is_rerun = os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" not in os.environ
    if is_rerun and KEEPER_VARIABLE in os.environ:
        raise QdaqError(
            "A Trainer in a job has started another rank by running this script again, which would "
            "start the jobs again. Use run_sweep with a slot of several devices, or launch."
        )
