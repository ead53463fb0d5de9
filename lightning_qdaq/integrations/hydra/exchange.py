"""The files in a job's folder by which it gets its config, and hands back a value or an error."""

from __future__ import annotations

import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from lightning_qdaq.system.files import replacing

_FOLDER = ".qdaq"


def config_file(folder: Path) -> Path:
    return folder / _FOLDER / "config.pickle"


def seed_file(folder: Path) -> Path:
    """Return where a job that has no seed among its overrides keeps the one drawn for it."""
    return folder / _FOLDER / "seed"


def value_file(folder: Path) -> Path:
    return folder / _FOLDER / "return.pickle"


def error_file(folder: Path, attempt: int, rank: int) -> Path:
    return folder / _FOLDER / f"error-{attempt}-{rank}.pickle"


class _CpuPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # Loading a tensor of a GPU would start CUDA in the launcher, on one that it does not hold.
        is_tensor = any(
            (base.__module__, base.__name__) == ("torch", "Tensor") for base in type(obj).__mro__
        )
        if is_tensor and (obj.device.type not in ("cpu", "meta") or obj.grad_fn):
            return obj.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return super().reducer_override(obj)


class _ResultPickler(_CpuPickler):
    def reducer_override(self, obj: Any) -> Any:
        # Loading a copy of the script's class would replace the methods of the launcher's own.
        is_scripts = isinstance(obj, type) and obj.__module__ == "__main__"
        if is_scripts and vars(sys.modules["__main__"]).get(obj.__qualname__) is obj:
            return NotImplemented  # It goes by its name.
        return super().reducer_override(obj)


def save_config(folder: Path, config: object) -> None:
    _save(config_file(folder), config, _CpuPickler)


def save_result(path: Path, value: object) -> None:
    """Hand back what a job has returned or raised."""
    _save(path, value, _ResultPickler)


def _save(path: Path, value: object, pickler: type[_CpuPickler]) -> None:
    with replacing(path, private=True) as draft, draft.open("wb") as file:
        pickler(file).dump(value)


def drawn_seed(folder: Path) -> int | None:
    path = seed_file(folder)
    return int(path.read_text()) if path.exists() else None


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
