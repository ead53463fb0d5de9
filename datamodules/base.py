"""A base class for data modules that work under both of Lightning's import names.

``lightning.pytorch`` and ``pytorch_lightning`` have separate classes, and the Trainer and the CLI
of each take only subclasses of their own ``LightningDataModule``.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import lightning.pytorch
from lightning.pytorch.utilities.rank_zero import rank_zero_module


def _second_base() -> type:
    # Importing it points the log that the two packages share at its own logger.
    log = rank_zero_module.log
    try:
        import pytorch_lightning
    except ImportError:
        return object
    finally:
        rank_zero_module.log = log
    return pytorch_lightning.LightningDataModule


class _InheritedHook:
    """A hook as the attached Trainer's own package defines it.

    A Trainer would take the other package's default for an override, and call that instead of the
    model's hook of the same name.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        trainer = getattr(instance, "trainer", None)
        ours = trainer is None or isinstance(trainer, lightning.pytorch.Trainer)
        package = sys.modules["lightning.pytorch" if ours else "pytorch_lightning"]
        return getattr(package.LightningDataModule, self._name).__get__(instance, owner)


if TYPE_CHECKING:
    DataModule = lightning.pytorch.LightningDataModule
else:

    class DataModule(lightning.pytorch.LightningDataModule, _second_base()):
        on_before_batch_transfer = _InheritedHook()
        transfer_batch_to_device = _InheritedHook()
        on_after_batch_transfer = _InheritedHook()
