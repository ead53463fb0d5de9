"""Give the script's names to the workers that a trial starts by spawn or forkserver.

Python would have each such worker run the script's top level again, which would start another
sweep if there is no main guard. A trial's workers load a snapshot instead. As under plain Python,
they see the program as it was before the function was called.
"""

from __future__ import annotations

import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cache

from lightning_qdaq.errors import QdaqError
from lightning_qdaq.private import cpython
from lightning_qdaq.process.children import fork
from lightning_qdaq.snapshot.pickling import DeferredCall
from lightning_qdaq.snapshot.task import Snapshot, Task
from lightning_qdaq.system.channel import Channel

# A fork server imports these once, where otherwise each of its workers would.
_PRELOADED = ("torch", "lightning", "torchvision", "pandas", __name__)


class SnapshotService:
    """Lets a trial ask its supervisor, whose copy of the program no trial has changed.

    Most trials never ask, so no snapshot is taken in advance.
    """

    def __init__(self, task: Task | Snapshot) -> None:
        self._task = task
        self._requests, self._requester = socket.socketpair(type=socket.SOCK_DGRAM)

    def fileno(self) -> int:
        return self._requests.fileno()

    def answer(self) -> None:
        """In the supervisor: have a fork serve a request, which may take long."""
        _, descriptors, _, _ = socket.recv_fds(self._requests, 1, 1)
        with closing(Channel.adopt(descriptors[0])) as reply:
            fork(lambda: reply.send(pickle_for_workers(self._task)))

    def fetch(self) -> bytes:
        """In a trial: return the pickled snapshot."""
        ours, theirs = Channel.pair()
        with closing(ours):
            with closing(theirs):
                socket.send_fds(self._requester, [b"?"], [theirs.fileno()])
            try:
                data: bytes = ours.receive()
            except EOFError:
                raise QdaqError("The script's names could not be sent to a worker.") from None
        return data


def pickle_for_workers(task: Task | Snapshot) -> bytes:
    snapshot = task.snapshot_for_workers() if isinstance(task, Task) else task
    return pickle.dumps(snapshot, pickle.HIGHEST_PROTOCOL)


def provide_for_workers(fetch: Callable[[], bytes]) -> None:
    """From now on, start each spawned worker from the pickled snapshot that ``fetch`` returns."""
    fetch = cache(fetch)
    preloaded = [name for name in _PRELOADED if name in sys.modules]
    cpython.replace_main_of_workers(lambda: DeferredCall(_start_worker, fetch()), preloaded)


def _start_worker(data: bytes) -> None:
    snapshot: Snapshot = pickle.loads(data)
    snapshot.restore_names()
    provide_for_workers(lambda: data)
