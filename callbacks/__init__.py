"""Callbacks for any Lightning Trainer."""

from lightning_qdaq.callbacks.setup import ExperimentSetup
from lightning_qdaq.callbacks.timer import Timer

__all__ = ["ExperimentSetup", "Timer"]
