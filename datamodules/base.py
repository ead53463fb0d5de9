"""A base class for data modules that work under both of Lightning's import names."""

from __future__ import annotations

import sys
from typing import Any

import lightning.pytorch

from lightning_qdaq.helpers.import_names import also_derive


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


class DataModule(lightning.pytorch.LightningDataModule):
    """It is a ``pytorch_lightning`` data module too, once that is imported."""

    on_before_batch_transfer = _InheritedHook()
    transfer_batch_to_device = _InheritedHook()
    on_after_batch_transfer = _InheritedHook()


also_derive(DataModule, "pytorch_lightning.core.datamodule.LightningDataModule")
