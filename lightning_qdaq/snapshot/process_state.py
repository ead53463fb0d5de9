"""The caller's working folder, import path and arguments, and the libraries to import for it."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec

# Slow to import, and known to start no thread and to leave CUDA alone when they are.
_SAFE_TO_PRELOAD = (
    "lightning_qdaq.callbacks.setup",
    "lightning_qdaq.callbacks.timer",
    "lightning_qdaq.datamodules.cifar",
    "lightning_qdaq.metrics",
    "pandas",
    "pytorch_lightning",
    "torchvision",
)


@dataclass(frozen=True)
class ProcessState:
    cwd: str
    path: list[str]
    argv: list[str]
    imported: list[str]

    @classmethod
    def capture(cls) -> ProcessState:
        return cls(
            cwd=os.getcwd(),
            path=[str(entry) for entry in sys.path],
            argv=list(sys.argv),
            imported=[name for name in _SAFE_TO_PRELOAD if name in sys.modules],
        )

    def adopt(self) -> None:
        """Take on the caller's folder, import path and arguments."""
        os.chdir(self.cwd)
        sys.path[:] = [*self.path, *(entry for entry in sys.path if entry not in self.path)]
        sys.argv = self.argv

    def load_torch(self) -> None:
        """Import what trials will need."""
        names = ["lightning_qdaq.runtime.lightning.trainer", "torch._dynamo", *self.imported]
        # TensorBoard would import TensorFlow if it found it, which a fork does not survive.
        if find_spec("tensorboard") and not find_spec("tensorflow"):
            names.append("torch.utils.tensorboard")
        for name in names:
            importlib.import_module(name)
