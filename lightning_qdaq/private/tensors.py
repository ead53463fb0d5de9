"""What pickling a tensor needs, and PyTorch does not tell in public."""

from __future__ import annotations

import warnings
from typing import Any


def untyped(storage: Any) -> Any:
    """Return the bytes behind the ``TypedStorage`` that a tensor pickles, with no warning."""
    return storage._untyped_storage


def typed(storage: Any, dtype: Any) -> Any:
    import torch

    wrapper: Any = torch.TypedStorage
    return wrapper(wrap_storage=storage, dtype=dtype, _internal=True)


def gradient_hooks(tensor: Any) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def reduce_without_hooks(tensor: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That it leaves out the hooks.
        return tensor.__reduce_ex__(5)
