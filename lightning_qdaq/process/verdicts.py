"""How long a trial waits for the launcher to say whether it is pruned."""

from __future__ import annotations

from contextlib import suppress

import psutil

from lightning_qdaq.runtime.messages import PruneVerdict

_USUAL_SECONDS = 0.1
_LOCAL_PATIENCE_SECONDS = 5.0
_CLUSTER_PATIENCE_SECONDS = 20.0  # A verdict may travel through a network filesystem.


class VerdictTimer:
    """Lets a trial go on while its launcher lags. A late verdict to prune answers its next report.

    Args:
        launcher: The launcher's pid, or ``None`` if it is on another machine.

    Attributes:
        awaited_since: When the trial began to wait, if it does.
    """

    def __init__(self, launcher: int | None) -> None:
        self.awaited_since: float | None = None
        self._launcher = launcher
        self._patience = _LOCAL_PATIENCE_SECONDS if launcher else _CLUSTER_PATIENCE_SECONDS
        self._unanswered = 0
        self._prune = False

    def ask(self, now: float) -> None:
        """Note that the trial has begun to wait. The launcher owes one verdict for each call."""
        self._unanswered += 1
        self.awaited_since = now

    def hear(self, verdict: PruneVerdict) -> None:
        self._unanswered -= 1
        if verdict.prune:
            self._prune = True

    def answer(self, now: float) -> PruneVerdict | None:
        """Return what to tell the waiting trial, or ``None`` if it is not yet time to."""
        if self.awaited_since is None or self._is_worth_waiting(now - self.awaited_since):
            return None
        self.awaited_since = None
        return PruneVerdict(self._prune)

    def _is_worth_waiting(self, waited: float) -> bool:
        if self._prune or self._unanswered <= 0:
            return False
        is_lagging = self._unanswered > 1  # It has not answered the report before either.
        if is_lagging or waited >= self._patience:
            return False
        return waited < _USUAL_SECONDS or not self._is_launcher_suspended()

    def _is_launcher_suspended(self) -> bool:
        with suppress(psutil.Error):
            if self._launcher:
                return psutil.Process(self._launcher).status() == psutil.STATUS_STOPPED
        return False
