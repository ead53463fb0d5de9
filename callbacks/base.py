"""A base for callbacks that are at home under both of Lightning's import names."""

from __future__ import annotations

import sys
from typing import Any

import lightning.pytorch


class Callback(lightning.pytorch.Callback):
    """A ``lightning`` callback that is a ``pytorch_lightning`` one too, once that is imported.

    The two names have separate classes. The Trainer of ``pytorch_lightning`` 2.5.0 and the
    LightningCLI of every version refuse the other name's callbacks.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        _join_pytorch_lightning()
        return super().__new__(cls)


def _join_pytorch_lightning() -> None:
    # We must not import it ourselves: that is slow, and reroutes Lightning's log messages.
    twin = getattr(sys.modules.get("pytorch_lightning"), "Callback", None)
    if twin is not None and not issubclass(Callback, twin):
        Callback.__bases__ += (twin,)


_join_pytorch_lightning()
