"""Messages and open files over a private Unix socket."""

from __future__ import annotations

import array
import os
import pickle
import select
import socket
import struct
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from lightning_qdaq.system.locks import LockFile

_HEADER = struct.Struct("!Q")
_CHUNK = 1 << 16
_MAX_DESCRIPTORS = 250


@dataclass
class _Outgoing:
    """What is left to send of one message."""

    data: memoryview
    # A fork closes every LockFile, so that it keeps no GPU that is still on its way.
    files: list[LockFile] = field(default_factory=list)

    def close_files(self) -> None:
        while self.files:
            self.files.pop().close()


class Channel:
    """One end of a connection, which carries pickled messages in order.

    ``send`` waits until the peer has taken the message. ``post`` never waits, and is for a peer
    that may be suspended. If the peer is gone, both drop the message: reading tells of that.

    Attributes:
        at_end: Whether the peer has closed its end, and all that it said has been read.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # Whatever the user's socket.setdefaulttimeout says.
        connection.set_inheritable(False)
        self.at_end = False
        self._socket = connection
        self._buffer = bytearray()
        self._messages: deque[Any] = deque()
        self._descriptors: list[int] = []
        self._unsent: deque[_Outgoing] = deque()
        self._sending = threading.Lock()
        self._is_finishing = False

    @classmethod
    def adopt(cls, descriptor: int) -> Channel:
        return cls(socket.socket(fileno=descriptor))

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        first, second = socket.socketpair()
        return cls(first), cls(second)

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_messages(self) -> bool:
        """Whether ``receive`` read further than it needed to, so that polling would miss some."""
        return bool(self._messages)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send a message and copies of open files, waiting for as long as that takes."""
        self._enqueue(message, descriptors)
        self._write(0)

    def post(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send what the socket takes at once. The rest goes out during ``readable``."""
        self._enqueue(message, descriptors)
        self.flush()

    def flush(self) -> None:
        """Send as much of what was posted as the socket takes at once."""
        self._write(socket.MSG_DONTWAIT)

    def receive(self) -> Any:
        """Wait for the next message. Raises ``EOFError`` if the peer has gone."""
        while not self._messages:
            if self.at_end:
                raise EOFError("The other process has gone.")
            if self._unsent:
                readable([self], None)
            self._read()
        return self._messages.popleft()

    def drain(self) -> list[Any]:
        """Return the complete messages. Call it when readable; it never waits for more."""
        if not self._messages:
            self._read()
        messages = list(self._messages)
        self._messages.clear()
        return messages

    def take_descriptors(self) -> list[int]:
        """Return the open files that came with the messages so far."""
        descriptors, self._descriptors = self._descriptors, []
        return descriptors

    def finish(self) -> None:
        """Tell the peer that nothing follows what was posted, and go on listening."""
        self._is_finishing = True
        self.flush()

    def close(self) -> None:
        self._discard_unsent()
        self._socket.close()
        for descriptor in self.take_descriptors():
            os.close(descriptor)

    def _enqueue(self, message: object, descriptors: Sequence[int]) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        outgoing = _Outgoing(memoryview(_HEADER.pack(len(body)) + body))
        try:
            for descriptor in descriptors:  # The caller may close its own before these have left.
                outgoing.files.append(LockFile(os.dup(descriptor)))
        except OSError:
            outgoing.close_files()
            raise
        self._unsent.append(outgoing)

    def _write(self, flags: int) -> None:
        with self._sending:
            while self._unsent:
                outgoing = self._unsent[0]
                rights = []
                if outgoing.files:
                    descriptors = array.array("i", [file.descriptor for file in outgoing.files])
                    rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors))
                # A signal handler that raises after sendmsg must not make it go out twice.
                self._unsent.popleft()
                try:
                    # Not socket.send_fds, which ignores its flags.
                    sent = self._socket.sendmsg([outgoing.data], rights, flags)
                except BlockingIOError:
                    self._unsent.appendleft(outgoing)
                    return
                except ConnectionError:
                    outgoing.close_files()
                    self._discard_unsent()
                    return
                outgoing.close_files()
                if sent < len(outgoing.data):
                    self._unsent.appendleft(_Outgoing(outgoing.data[sent:]))
        if self._is_finishing:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def _discard_unsent(self) -> None:
        while self._unsent:
            self._unsent.pop().close_files()

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, _CHUNK, _MAX_DESCRIPTORS)
        except ConnectionError:
            data, descriptors = b"", []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors += descriptors
        self._buffer += data
        self.at_end = not data
        while len(self._buffer) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            self._messages.append(pickle.loads(self._buffer[_HEADER.size : end]))
            del self._buffer[:end]


class HasFileno(Protocol):
    def fileno(self) -> int: ...


_Source = TypeVar("_Source", bound=HasFileno)


def readable(sources: Iterable[_Source], timeout: float | None) -> list[_Source]:
    """Wait until some of ``sources`` can be read, and return those.

    Meanwhile, the channels among them send what was posted.
    """
    by_descriptor = {source.fileno(): source for source in sources}
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        # Unlike select, poll takes descriptors above 1023; unlike epoll, it leaves none to a fork.
        poller = select.poll()
        for descriptor, source in by_descriptor.items():
            is_writing = isinstance(source, Channel) and source.has_unsent
            poller.register(descriptor, select.POLLIN | (select.POLLOUT if is_writing else 0))
        milliseconds = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
        ready = []
        for descriptor, events in poller.poll(milliseconds):
            source = by_descriptor[descriptor]
            if events & select.POLLOUT and isinstance(source, Channel):
                source.flush()
            if events & ~select.POLLOUT:
                ready.append(source)
        if ready or (deadline is not None and time.monotonic() >= deadline):
            return ready


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder for this user alone, with a path short enough for a socket's."""
    too_long = len(os.fsencode(Path(tempfile.gettempdir()))) > 60
    return tempfile.TemporaryDirectory(
        prefix="qdaq-", dir="/tmp" if too_long else None, ignore_cleanup_errors=True
    )
