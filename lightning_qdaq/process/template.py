"""The warm process: it has imported torch and Lightning once, and forks the supervisors."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import threadpoolctl

from lightning_qdaq.devices.numbering import cuda_has_started
from lightning_qdaq.process import supervisor
from lightning_qdaq.process.children import Children, die_with_parent, fork
from lightning_qdaq.process.forking import forks_lack_cuda
from lightning_qdaq.process.inheritance import Inheritance
from lightning_qdaq.process.limits import reporting_limits
from lightning_qdaq.process.titles import set_title
from lightning_qdaq.runtime.messages import Ready, Setup
from lightning_qdaq.runtime.values import as_number
from lightning_qdaq.system.channel import Channel, readable


@dataclass(frozen=True)
class Unfit:
    """The template's last word: its imports have started CUDA, which its forks could not use."""


def fork_template(setup: Setup, others: Iterable[Channel]) -> tuple[int, Channel]:
    """Fork the template from this process, and return its pid and its channel.

    Args:
        others: This process's channels, whose peers must see their end when it dies.
    """
    ours, theirs = Channel.pair()
    inheritance = Inheritance.prepare()

    def become_template() -> None:
        os.setsid()
        for channel in (ours, *others):
            channel.close()
        inheritance.settle()
        serve(theirs, setup, inheritance)

    with closing(theirs):
        pid = fork(become_template)
    return pid, ours


def serve(launcher: Channel, setup: Setup, inheritance: Inheritance) -> None:
    set_title("template")
    with reporting_limits(launcher):
        children = Children()
        setup.process.adopt()
        if setup.needs_torch and not _load_torch(setup):
            launcher.send(Unfit())
        else:
            _warm_up()
            # Collections would write to every object, and so copy the memory that forks share.
            gc.freeze()
            launcher.send(Ready(os.getpid()))
            _fork_supervisors(launcher, setup, inheritance, children)
    os._exit(0)


def _load_torch(setup: Setup) -> bool:
    """Import PyTorch and Lightning, and return whether forks can still use CUDA."""
    # Importing can take a minute on a network drive, and nothing needs cleaning up yet.
    die_with_parent(os.getppid())
    collects = gc.isenabled()
    gc.disable()  # Importing makes little garbage, and spends a fifth of its time looking.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The caller may have made them errors.
        setup.process.load_torch()
    if cuda_has_started() or forks_lack_cuda():
        return False
    threadpoolctl.threadpool_limits(setup.rules.threads, user_api="blas")
    die_with_parent(None)
    gc.freeze()
    if collects:
        gc.enable()
    return True


def _warm_up() -> None:
    """Fill the caches of the abstract classes that test a trial's result, or each trial would."""
    results: list[object] = [0, 0.0, None, {}]
    for result in results:
        isinstance(result, Mapping)
        as_number(result)


def _fork_supervisors(
    launcher: Channel, setup: Setup, inheritance: Inheritance, children: Children
) -> None:
    """Fork a supervisor for each socket that the launcher sends, and clean up after the dead."""
    # The template keeps a copy of each supervisor's socket. So the launcher learns of its death
    # only when the processes that it left behind are gone.
    supervisors: dict[int, Channel] = {}

    def become_supervisor(own: Channel) -> None:
        children.forget()
        for channel in (launcher, *waiting, *supervisors.values()):
            channel.close()
        os.setsid()
        set_title("supervisor")
        with reporting_limits(own):
            supervisor.serve(own, setup, inheritance)

    while supervisors or not launcher.at_end:
        sources: list[Channel | Children] = [children] if launcher.at_end else [children, launcher]
        if launcher in readable(sources, None):
            launcher.drain()
            waiting = [Channel.adopt(descriptor) for descriptor in launcher.take_descriptors()]
            while waiting:
                channel = waiting.pop()
                supervisors[fork(partial(become_supervisor, channel))] = channel
        ended = children.reap()
        if ended:
            dead = [supervisors.pop(pid) for pid in ended if pid in supervisors]
            if any(ended.values()):
                children.kill_all(spare=supervisors)
            for channel in dead:
                channel.close()
