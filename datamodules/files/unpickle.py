"""Reads CIFAR's pickles without running anything that they name.

Even NumPy's own constructors are kept from the file, since a crafted data type makes them treat
bytes as pointers. The pickle fills in inert stand-ins, and only arrays of integers come of them.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_qdaq.private.cpython import PythonUnpickler


def load_record(content: bytes) -> dict[str, object]:
    """Return the pickled dict, with text keys. What a damaged pickle raises is unpredictable."""
    record = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    if not isinstance(record, dict):
        raise pickle.UnpicklingError("it holds no dictionary")
    return {
        text(key): value.array if isinstance(value, _Array) else value
        for key, value in record.items()
        if isinstance(key, str | bytes)
    }


def text(value: str | bytes) -> str:
    """Python 2, which wrote the official files, had bytes for strings."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code, self.byte_order = text(code), "|"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = text(state[1])

    def read(self, content: bytes) -> NDArray[Any]:
        name = self.byte_order + self.code
        if not re.fullmatch(r"[<>|=][iu][1248]", name):
            raise pickle.UnpicklingError(f"it holds an array of {name!r}, not of integers")
        return np.frombuffer(content, name)


class _Array:
    array: NDArray[Any] | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran_order, content = state[-4:]
        self.array = dtype.read(content).reshape(shape, order="F" if fortran_order else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", content))
    return array


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda *_: None,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, content: dtype.read(content).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    # How Python 3 spells bytes in the old protocols.
    "_codecs.encode": lambda string, _: string.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(PythonUnpickler):
    """The one written in Python: given one damaged index, that in C fills gigabytes of memory."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise pickle.UnpicklingError(
                f"it asks for {f'{module}.{name}'!r}, but only arrays and plain values are loaded"
            )
        # A pickle can set attributes on what it is handed, so it gets a throwaway.
        return lambda *args: stand_in(*args)
