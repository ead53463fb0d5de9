"""Pickle arrays and tensors so that views of one memory stay views of one memory."""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
import sys
from typing import Any

from lightning_qdaq.private import tensors


class SharedMemory:
    """Sends each block of memory once, however many arrays or tensors look at it."""

    def __init__(self) -> None:
        # What stands for the memory at an address and of a size: an array, or a storage's bytes.
        self._blocks: dict[tuple[int, int], Any] = {}

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """Return how to pickle an array, a tensor or its storage, or ``None`` for the usual way."""
        numpy, torch, kind = sys.modules.get("numpy"), sys.modules.get("torch"), type(value)
        if numpy and kind in (numpy.ndarray, numpy.memmap):
            return self._reduce_array(value)
        if torch and issubclass(kind, torch.Tensor):
            return _reduce_tensor(value)
        if torch and kind is torch.TypedStorage:
            return self._reduce_storage(value)
        return None

    def _reduce_storage(self, typed: Any) -> tuple[Any, ...] | None:
        storage = tensors.untyped(typed)
        if storage.device.type != "cpu" or not storage.nbytes():
            return None
        key = storage.data_ptr(), storage.nbytes()
        block = self._blocks.setdefault(key, _StorageBytes(storage))
        return _make_typed_storage, (block, typed.dtype)

    def _reduce_array(self, array: Any) -> tuple[Any, ...] | None:
        import numpy

        base = array.base
        if isinstance(base, mmap.mmap) and getattr(array, "filename", None):
            return _reduce_mapped_file(array)
        if array.dtype.hasobject or not array.size:
            return None
        layout = array.shape, array.dtype, array.strides
        if isinstance(base, numpy.ndarray) and base.flags.forc:
            return _make_view, (base, array.ctypes.data - base.ctypes.data, *layout)
        if not array.flags.forc:
            return None
        # A tensor may look at the same memory, after from_numpy or Tensor.numpy.
        block = self._blocks.setdefault((array.ctypes.data, array.nbytes), array)
        return None if block is array else (_make_view, (block, 0, *layout))


class _StorageBytes:
    """Unpickles as a storage with the same bytes."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        # Not Tensor.numpy, after which the caller's storage could no longer grow.
        memory = (ctypes.c_ubyte * self._storage.nbytes()).from_address(self._storage.data_ptr())
        return _make_storage, (pickle.PickleBuffer(memory),)


def _make_storage(data: bytearray) -> Any:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()  # It is aligned.


def _make_typed_storage(block: Any, dtype: Any) -> Any:
    import torch

    if not isinstance(block, torch.UntypedStorage):
        block = torch.from_numpy(block.ravel("K").view("uint8")).untyped_storage()
    return tensors.typed(block, dtype)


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


def _reduce_mapped_file(array: Any) -> tuple[Any, ...] | None:
    if array.mode == "c" or not os.path.exists(array.filename):  # The file lacks its values.
        return None
    mode = "r+" if array.mode == "w+" else array.mode
    order = "C" if array.flags.c_contiguous else "F"
    return type(array), (array.filename, array.dtype, mode, array.offset, array.shape, order)


def _make_view(
    base: Any, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]
) -> Any:
    import numpy

    if not isinstance(base, numpy.ndarray):
        import torch

        base = torch.empty(0, dtype=torch.uint8, device="cpu").set_(base).numpy()
    view = numpy.ndarray.__new__(type(base), shape, dtype, base, offset, strides)
    view.__array_finalize__(base)  # A view of a mapped file can then be flushed.
    return view
