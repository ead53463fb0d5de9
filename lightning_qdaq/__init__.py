"""Sweeps of Lightning Trainers over a shared GPU queue, with callbacks, data and helpers.

The public names are those of ``__init__.pyi``. Each is imported on first use, so that importing the
package does not import torch.
"""

import ast
import os
from importlib import import_module
from pathlib import Path

from lightning_qdaq import trial

__version__ = "0.2.0"

# With it, torch.cuda.is_available() asks NVML and starts no CUDA, so that trials can still be
# forked from a script that checks for a GPU. Importing Lightning sets it too.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

_HOMES = {
    alias.name: node.module
    for node in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom) and node.module
    for alias in node.names
}
__all__ = sorted(_HOMES)

if trial.SOCKET_VARIABLE in os.environ:  # This is a program that a Command started.
    from lightning_qdaq.runtime.program import join_trial

    trial.find_trial_with(join_trial)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]
