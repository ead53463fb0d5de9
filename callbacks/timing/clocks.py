"""Clocks for the host and for CUDA streams. The latter record events and read them later."""

from __future__ import annotations

from collections import defaultdict, deque
from time import perf_counter
from typing import Any

import torch

from lightning_qdaq.private.pytorch import has_context

# Events are read in bulk, by which time nearly all have happened and few are asked twice.
_BACKLOG = 256


class HostClock:
    """Divides the time since it was made among names."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = perf_counter()

    def lap(self, name: str) -> None:
        """Charge the time since the last lap to ``name``."""
        now = perf_counter()
        self.seconds[name] += now - self._last
        self._last = now

    def settle(self, wait: bool) -> None:
        """Do nothing: ``seconds`` is always up to date."""


class StreamClock:
    """Divides a GPU's time among names: a lap ends when the GPU, not the host, gets there."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._pending: deque[tuple[str, Any]] = deque()
        self._spare: list[Any] = []
        self._last = _record(self._stream)

    def lap(self, name: str) -> None:
        """Charge the time since the last lap to ``name``, without waiting for the GPU."""
        self._pending.append((name, _record(self._stream, self._spare)))
        if len(self._pending) >= _BACKLOG:
            self.settle(wait=False)

    def settle(self, wait: bool) -> None:
        """Add to ``seconds`` the laps that the GPU has finished, or wait for all of them."""
        if wait and self._pending:
            self._pending[-1][1].synchronize()
        while self._pending and self._pending[0][1].query():
            name, event = self._pending.popleft()
            self.seconds[name] += self._last.elapsed_time(event) / 1000
            self._spare.append(self._last)
            self._last = event

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker may be sent the whole Trainer, and events cannot be pickled.
        return HostClock, ()


class Stretch:
    """One stretch of time that lasts until the GPU work launched within it is done."""

    def __init__(self) -> None:
        self._streams = {index: torch.cuda.current_stream(index) for index in _gpus_in_use()}
        self._starts = [_record(stream) for stream in self._streams.values()]
        self._ends: list[Any] = []
        self._host_seconds = 0.0
        self._started = perf_counter()

    def stop(self) -> None:
        self._ends = [_record(stream) for stream in self._streams.values()]
        for index in _gpus_in_use():
            if index not in self._streams:  # First used within the span, so it has no start.
                torch.cuda.synchronize(index)
        self._host_seconds = perf_counter() - self._started

    def is_ready(self) -> bool:
        return all(end.query() for end in self._ends)

    def seconds(self) -> float:
        """Return the longest of the host's and the GPUs' times, waiting for them if need be."""
        longest = self._host_seconds
        for start, end in zip(self._starts, self._ends, strict=True):
            end.synchronize()
            longest = max(longest, start.elapsed_time(end) / 1000)
        return longest


def clock_for(device: torch.device) -> HostClock | StreamClock:
    return StreamClock(device) if device.type == "cuda" else HostClock()


def _record(stream: torch.cuda.Stream, spare: list[Any] | None = None) -> Any:
    event = spare.pop() if spare else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


def _gpus_in_use() -> list[int]:
    """List the GPUs with a context. An event on any other would open one on a stranger's GPU."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]
