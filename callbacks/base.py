"""A base for callbacks that are at home under both of Lightning's import names."""

from __future__ import annotations

import lightning.pytorch

from lightning_qdaq.helpers.import_names import also_derive


class Callback(lightning.pytorch.Callback):
    """A ``lightning`` callback that is a ``pytorch_lightning`` one too, once that is imported."""


also_derive(Callback, "pytorch_lightning.callbacks.callback.Callback")
