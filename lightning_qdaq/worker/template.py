"""The warm process: it has imported torch and Lightning once, and forks the keepers."""

from __future__ import annotations

import gc
import os
from functools import partial

import threadpoolctl

from lightning_qdaq.worker import keeper
from lightning_qdaq.worker.channel import Channel
from lightning_qdaq.worker.messages import Ready, Setup
from lightning_qdaq.worker.processes import Children, die_with_parent, fork, readable


def serve(launcher: Channel, setup: Setup) -> None:
    children = Children()
    setup.caller.adopt()
    if setup.needs_torch:
        # Importing can take a minute on a network drive, and nothing needs cleaning up yet.
        die_with_parent(os.getppid())
        gc.disable()  # Importing makes little garbage, and spends a fifth of its time looking.
        setup.caller.load_torch()
        threadpoolctl.threadpool_limits(setup.rules.threads, user_api="blas")
        die_with_parent(None)
    gc.freeze()  # Collections would write to every object, and so copy the memory that forks share.
    gc.enable()
    launcher.send(Ready(os.getpid()))

    # The template keeps a copy of each keeper's socket. So the launcher learns of a keeper's death
    # only when the processes that it left behind are gone.
    keepers: dict[int, Channel] = {}

    def become_keeper(own: Channel) -> None:
        children.forget()
        for channel in (launcher, *waiting, *keepers.values()):
            channel.close()
        os.setsid()
        keeper.serve(own, setup, can_fork=True)

    while keepers or not launcher.at_end:
        sources: list[Channel | Children] = [children] if launcher.at_end else [children, launcher]
        if launcher in readable(sources, None):
            launcher.drain()
            waiting = [Channel.adopt(descriptor) for descriptor in launcher.take_descriptors()]
            while waiting:
                channel = waiting.pop()
                keepers[fork(partial(become_keeper, channel))] = channel
        if ended := children.reap():
            dead = [keepers.pop(pid) for pid in ended if pid in keepers]
            if any(ended.values()):
                children.kill_all(spare=keepers)
            for channel in dead:
                channel.close()
    os._exit(0)
