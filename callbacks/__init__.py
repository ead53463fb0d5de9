"""Callbacks for any Lightning Trainer.

Each is imported on first use. LightningCLI finds a callback by its bare name among all that exist,
so importing our ``Timer`` unasked would make Lightning's own ambiguous.
"""

from typing import TYPE_CHECKING

import lightning_qdaq

if TYPE_CHECKING:
    from lightning_qdaq.callbacks.evaluation.callback import ExactEvaluation
    from lightning_qdaq.callbacks.setup import ExperimentSetup
    from lightning_qdaq.callbacks.timer import Timer

__all__ = ["ExactEvaluation", "ExperimentSetup", "Timer"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(lightning_qdaq, name)
