"""Where a run's time went: the figures, what they point to, and their tables."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from lightning_qdaq.callbacks.timing.phases import PHASES

_STEP_PHASES = ("data", "forward", "backward", "optimizer")
# Shares of the time in steps that are worth a remark, unless they are so short as to be jitter.
_BOTTLENECK_SHARE = 0.4
_LAG_SHARE = 0.15
_JITTER_SECONDS = 0.05


@dataclass(frozen=True)
class Usage:
    """One rank's seconds per phase, and the work that it did in them."""

    seconds: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    batches: int = 0
    samples: int = 0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def in_steps(self) -> float:
        return sum(self.seconds[phase] for phase in _STEP_PHASES)

    def __sub__(self, earlier: Usage) -> Usage:
        seconds = {phase: self.seconds[phase] - earlier.seconds[phase] for phase in PHASES}
        return Usage(seconds, self.batches - earlier.batches, self.samples - earlier.samples)


def phase_table(title: str, ranks: Sequence[Usage], advice: str = "") -> str:
    """Describe the first rank's phases, with the throughput of all ranks and any findings.

    Args:
        advice: What to try if the loader is the bottleneck.
    """
    first = ranks[0]
    shares = _tenths_of_percent(first.seconds)
    rows = [
        (phase, f"{seconds:.3f}", f"{shares[phase] / 10:.1f}%")
        for phase, seconds in first.seconds.items()
        if seconds > 0
    ]
    findings = filter(None, (_loader_finding(first, advice), _lag_finding(ranks)))
    heading = f"{title}: {first.total:.2f} s{_throughput(ranks)}"
    return "\n".join([heading, _table(("phase", "seconds", "share"), rows), *findings])


def block_table(transcript: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (
            _printable(entry["event"]),
            str(entry["instances"]),
            *(f"{entry[key]:.6f}" for key in ("mean", "std", "total")),
        )
        for entry in transcript
    ]
    return _table(("event", "instances", "mean (s)", "std (s)", "total (s)"), rows)


def print_block(name: str, values: Mapping[str, float], tags: Mapping[str, str]) -> None:
    print(f"{name}: {_printable(tags['event'])} {values['value']:.6f} s (epoch {values['epoch']})")


def _printable(label: str) -> str:
    return label if label.isprintable() else repr(label)


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(rows, headers, colalign=alignment if rows else None, disable_numparse=True)


def _tenths_of_percent(seconds: Mapping[str, float]) -> dict[str, int]:
    """Round by largest remainder, so that the printed shares add up to exactly 100%."""
    total = sum(seconds.values()) or 1.0
    exact = {phase: 1000 * value / total for phase, value in seconds.items()}
    shares = {phase: math.floor(value) for phase, value in exact.items()}
    by_remainder = sorted(exact, key=lambda phase: shares[phase] - exact[phase])
    for phase in by_remainder[: 1000 - sum(shares.values())]:
        shares[phase] += 1
    return shares


def _throughput(ranks: Sequence[Usage]) -> str:
    first = ranks[0]
    samples = sum(rank.samples for rank in ranks)
    count, unit = (samples, "samples") if samples else (sum(r.batches for r in ranks), "batches")
    if not count or not first.total:
        return ""
    text = f", {count:,} {unit}" + (f" on {len(ranks)} ranks" if len(ranks) > 1 else "")
    text += f", {count / first.total:,.1f} {unit}/s"
    return text + (f" ({count / first.in_steps:,.1f} within steps)" if first.in_steps else "")


def _loader_finding(usage: Usage, advice: str) -> str | None:
    tolerable = max(_BOTTLENECK_SHARE * usage.in_steps, _JITTER_SECONDS)
    if not usage.batches or usage.seconds["data"] <= tolerable:
        return None
    return (
        f"The data loader is the bottleneck: steps wait {usage.seconds['data']:.2f} s of their "
        f"{usage.in_steps:.2f} s for it. {advice}"
    ).rstrip()


def _lag_finding(ranks: Sequence[Usage]) -> str | None:
    if len(ranks) < 2:
        return None
    # Totals are equal on all ranks, since the quick ones wait: in the backward pass, or in the
    # forward pass if buffers are broadcast there. So look for the cause in this order.
    for phase in ("data", "forward", "optimizer"):
        seconds = [rank.seconds[phase] for rank in ranks]
        slowest = seconds.index(max(seconds))
        usual = statistics.median(seconds[:slowest] + seconds[slowest + 1 :])
        if seconds[slowest] - usual > max(_LAG_SHARE * ranks[slowest].in_steps, _JITTER_SECONDS):
            return (
                f"Rank {slowest} lags, and the others wait for it: its {phase} phase takes "
                f"{seconds[slowest]:.2f} s against their {usual:.2f} s."
            )
    return None
