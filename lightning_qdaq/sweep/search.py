"""What a sweep asks of a ``search``."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from lightning_qdaq.outcomes import Mode, TrialResult


@runtime_checkable
class Search(Protocol):
    """Proposes parameters as results arrive. A ``key`` names one proposal of one sweep for good."""

    n_trials: int

    @property
    def names(self) -> Collection[str]:
        """The parameters that it proposes."""

    def check(self, mode: Mode) -> None:
        """Refuse to rank by ``mode`` if the search ranks the other way."""

    def begin(self, mode: Mode, monitor: str | None) -> None:
        """Called once per sweep, before anything below."""

    def restore(self, key: str, params: Mapping[str, Any]) -> dict[str, Any]:
        """Take up an earlier call's proposal, as the journal shows it. Return its parameters."""

    def ask(self, key: str) -> dict[str, Any]:
        """Make a new proposal."""

    def should_prune(self, key: str, values: Sequence[float]) -> bool:
        """Whether to end the proposal's only trial, whose monitor has had ``values`` so far."""

    def tell(self, key: str, trials: Sequence[TrialResult]) -> None:
        """Learn how the proposal's trials, one per seed, have ended."""
