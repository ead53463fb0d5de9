"""Pickle arrays and tensors so that views of one memory stay views of one memory."""

from __future__ import annotations

import mmap
import sys
from typing import Any

from lightning_qdaq.private import tensors


class SharedMemory:
    """Sends each block of memory once, however many arrays or tensors look at it."""

    def __init__(self) -> None:
        self._blocks: dict[int, Any] = {}

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """Return how to pickle an array or a tensor's storage, and ``None`` for anything else."""
        numpy, torch, kind = sys.modules.get("numpy"), sys.modules.get("torch"), type(value)
        if numpy and kind in (numpy.ndarray, numpy.memmap):
            return _reduce_array(value)
        if torch and issubclass(kind, torch.Tensor):
            return _reduce_tensor(value)
        if torch and kind is torch.TypedStorage:
            return self._reduce_storage(value)
        return None

    def _reduce_storage(self, typed: Any) -> tuple[Any, ...] | None:
        import torch

        storage = tensors.untyped(typed)
        if storage.device.type != "cpu" or not storage.nbytes():
            return None
        address = storage.data_ptr()
        if address not in self._blocks or self._blocks[address].size != storage.nbytes():
            view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            self._blocks[address] = _Block(view.numpy())
        return tensors.typed, (self._blocks[address], typed.dtype)


class _Block:
    """Unpickles as a storage with these bytes."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self.size = data.size

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_storage, (self._data,)


def _make_storage(data: Any) -> Any:
    import torch

    return torch.from_numpy(data).clone().untyped_storage()  # A clone is aligned and can grow.


def _reduce_tensor(tensor: Any) -> tuple[Any, ...] | None:
    if tensor.device.type not in ("cpu", "meta"):
        # Pickling would copy it through the launcher's context, and unpickling open another.
        raise TypeError("it holds a tensor on a GPU")
    hooks = tensors.gradient_hooks(tensor)
    gradient = tensor.grad if tensor.is_leaf else None
    if not hooks and gradient is None:
        return None
    function, arguments = tensors.reduce_without_hooks(tensor)
    return function, arguments, (gradient, hooks), None, None, _fill_tensor


def _fill_tensor(tensor: Any, state: tuple[Any, list[Any]]) -> None:
    tensor.grad, hooks = state
    for hook in hooks:
        tensor.register_hook(hook)


def _reduce_array(array: Any) -> tuple[Any, ...] | None:
    import numpy

    base = array.base
    if isinstance(base, mmap.mmap) and getattr(array, "filename", None):
        mode = "r+" if array.mode == "w+" else array.mode
        order = "C" if array.flags.c_contiguous else "F"
        return numpy.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
    if not isinstance(base, numpy.ndarray) or array.dtype.hasobject or not array.size:
        return None
    if not (base.flags.c_contiguous or base.flags.f_contiguous):
        return None
    offset = array.ctypes.data - base.ctypes.data
    return _make_view, (base, offset, array.shape, array.dtype, array.strides)


def _make_view(
    base: Any, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]
) -> Any:
    import numpy

    view = numpy.ndarray.__new__(type(base), shape, dtype, base, offset, strides)
    view.__array_finalize__(base)  # A view of a mapped file can then be flushed.
    return view
