"""What PyTorch knows of CUDA, its modes and its process group, and does not tell in public."""

from __future__ import annotations

import sys
from typing import Any


def _torch() -> Any:
    """The launcher imports no torch, and asks these questions only if its caller has."""
    return sys.modules["torch"]


def is_in_bad_fork() -> bool:
    """Whether the parent had started the driver, even by ``torch.cuda.is_available()``."""
    return bool(_torch().cuda._is_in_bad_fork())


def is_in_function_mode() -> bool:
    """Whether something like ``with torch.device(...)`` is open."""
    return bool(_torch()._C._len_torch_function_stack())


def has_context(gpu: int) -> bool:
    return bool(_torch()._C._cuda_hasPrimaryContext(gpu))


def default_store() -> Any:
    return _torch().distributed.distributed_c10d._get_default_store()


def times_changed(tensor: Any) -> int:
    """Return how often the tensor has been changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)
