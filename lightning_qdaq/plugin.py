"""The entry point that Lightning calls in every Trainer of the environment, so it stays tiny."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from lightning_qdaq.errors import QdaqError
from lightning_qdaq.trial import current_trial


def callbacks() -> list[Any]:
    """The callbacks that tie the Trainer under construction to its trial; none outside a trial."""
    if current_trial() is None:
        return []
    from lightning_qdaq.worker.session import current_session
    from lightning_qdaq.worker.trainer import adopt

    if (session := current_session()) is None:
        return []
    arguments = _trainer_arguments()
    return adopt(session, arguments["self"], default_folder=not arguments["default_root_dir"])


def _trainer_arguments() -> dict[str, Any]:
    """Lightning passes a factory nothing, and by the first hook the log folder has been made."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        in_lightning = frame.f_globals.get("__name__", "").endswith(".trainer.trainer")
        if in_lightning and frame.f_code.co_name == "__init__":
            return dict(frame.f_locals)
        frame = frame.f_back
    raise QdaqError("This version of Lightning builds its Trainer in a way that is not supported.")
