"""``${qdaq:checkpoint}`` and its kin, by which a config reads facts of its trial."""

from __future__ import annotations

from pathlib import Path

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.integrations.hydra import exchange
from lightning_qdaq.trial import current_trial

_FACTS = ("checkpoint", "seed", "id", "name", "attempt")


def resolve(name: str) -> object:
    """Return that fact, or ``None`` outside a trial, so that a config also serves a single run."""
    if name not in _FACTS:
        raise ArgumentError(f"${{qdaq:{name}}} does not exist. There are: {', '.join(_FACTS)}.")
    trial = current_trial()
    if trial is None:
        return None
    drawn = exchange.drawn_seed(trial.dir) if name == "seed" else None
    value = getattr(trial, name) if drawn is None else drawn
    return str(value) if isinstance(value, Path) else value
