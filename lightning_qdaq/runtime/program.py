"""The two ends of the socket between a ``Command`` and the program that it runs."""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_qdaq.code.watching import watch_from_now
from lightning_qdaq.runtime.mask import guard_program
from lightning_qdaq.runtime.messages import PruneVerdict, Ready
from lightning_qdaq.runtime.session import ChannelLink, Context, Session
from lightning_qdaq.store.events import Progress, Report
from lightning_qdaq.system.channel import Channel, readable
from lightning_qdaq.system.signals import STACK_SIGNAL
from lightning_qdaq.trial import Trial


@dataclass(frozen=True)
class _Welcome:
    """What a process of the program learns as it joins the trial."""

    context: Context
    params: dict[str, Any]
    count: int
    phases: dict[str, float]
    starts_ranks: bool
    shares_history: bool


@dataclass(frozen=True)
class _HowMany:
    """Asks for the length of the history."""


@dataclass(frozen=True)
class _Signalled:
    """Says that the program has got a signal which asks it to stop."""

    number: int


class _ProgramSession(Session):
    """The session in a process of the program."""

    def __init__(self, welcome: _Welcome, channel: Channel) -> None:
        super().__init__(welcome.context, ChannelLink(channel), is_program=True)
        self._channel = channel
        self.count = welcome.count
        self.phases = welcome.phases

    def note_signal(self, number: int) -> None:
        self._channel.send(_Signalled(number))


class _SharingSession(_ProgramSession):
    """A session whose history also grows by scraped or saved results, so it asks for the length."""

    @property
    def count(self) -> int:
        with self.lock:
            self._channel.send(_HowMany())
            length: int = self._channel.receive()
        return length

    @count.setter
    def count(self, _: int) -> None:
        """The relay follows from the messages."""

    def send(self, message: Progress, *, from_any_rank: bool = False) -> bool:
        is_pruned = super().send(message, from_any_rank=from_any_rank)
        _ = self.count  # Wait for the relay, or what is printed next could overtake the message.
        return is_pruned


def join_trial(address: str) -> Trial | None:
    """Return the trial that this program runs in, or ``None`` if that has ended."""
    connection = socket.socket(socket.AF_UNIX)
    channel = Channel(connection)
    try:
        connection.connect(address)
        welcome: _Welcome = channel.receive()
    except (OSError, EOFError):
        channel.close()
        return None
    faulthandler.register(STACK_SIGNAL, 2)
    channel.send(Ready(os.getpid()))
    if welcome.starts_ranks:
        rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
        welcome = replace(welcome, context=replace(welcome.context, rank=rank))
    shares_history = welcome.shares_history and welcome.context.rank == 0
    session = (_SharingSession if shares_history else _ProgramSession)(welcome, channel)
    guard_program(session.send)
    watch_from_now()
    return session.trial(welcome.params)


class Relay:
    """Passes on, in the trial's own process, what the program's processes report.

    Args:
        starts_ranks: Whether the program starts ranks itself, which then say which they are.
        forward: Passes on one message, and returns whether the trial is pruned.
        catch_up: Reports what the program has printed so far. ``None`` if the history gets no
            reports but the program's own.

    Attributes:
        has_told_to_prune: Whether the program knows that it is pruned, and ends by itself.
        signal: The signal that one of them said it got. Lightning may exit with 0 after one.
    """

    def __init__(
        self,
        session: Session,
        params: dict[str, Any],
        address: Path,
        *,
        starts_ranks: bool,
        forward: Callable[[Progress], bool],
        catch_up: Callable[[], None] | None,
    ) -> None:
        self.has_told_to_prune = False
        self.signal: int | None = None
        self._starts_ranks = starts_ranks
        self._forward = forward
        self._catch_up = catch_up
        self._session = session
        self._params = params
        self._pids: dict[Channel, int | None] = {}
        self._told_counts: dict[Channel, int] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(os.fspath(address))
        self._listener.listen()

    def show_stacks(self, process: subprocess.Popen[bytes]) -> None:
        """Have the program write where it is. One that has not joined does so only as it aborts."""
        for pid in filter(None, self._pids.values()):
            with suppress(ProcessLookupError):
                os.kill(pid, STACK_SIGNAL)
        if not any(self._pids.values()):
            process.send_signal(signal.SIGABRT)

    def close(self) -> None:
        self._listener.close()
        for channel in self._pids:
            channel.close()

    def step(self, timeout: float) -> bool:
        """Pass on what comes within ``timeout``, and return whether anything did."""
        sources: list[socket.socket | Channel] = [self._listener, *self._pids]
        ready = readable(sources, timeout)
        for source in ready:
            if isinstance(source, Channel):
                self._hear(source)
            else:
                self._welcome(Channel(source.accept()[0]))
        return bool(ready)

    def _welcome(self, channel: Channel) -> None:
        welcome = _Welcome(
            context=self._session.context,
            params=self._params,
            count=self._session.count,
            phases=self._session.phases,
            starts_ranks=self._starts_ranks,
            shares_history=self._catch_up is not None,
        )
        channel.send(welcome)
        self._pids[channel] = None

    def _hear(self, channel: Channel) -> None:
        for message in channel.drain():
            if isinstance(message, Ready):
                self._pids[channel] = message.pid
            elif isinstance(message, _Signalled):
                self.signal = message.number
            elif isinstance(message, _HowMany):
                if self._catch_up:
                    self._catch_up()
                self._told_counts[channel] = self._session.count
                channel.send(self._session.count)
            else:
                self._pass_on(channel, message)
        if channel.at_end:
            del self._pids[channel]
            channel.close()

    def _pass_on(self, channel: Channel, message: Progress) -> None:
        if isinstance(message, Report) and message.index == self._told_counts.get(channel):
            # Another of the program's processes may have printed since.
            message = replace(message, index=self._session.count)
        is_pruned = self._forward(message)
        if isinstance(message, Report) and message.awaits_verdict:
            channel.send(PruneVerdict(is_pruned))
            self.has_told_to_prune = is_pruned
