"""Make a strategy's ``timeout`` hold in a process group that is open already."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_STRATEGIES = ("ddp", "fsdp", "model_parallel")
_LIGHTNINGS_DEFAULT = timedelta(minutes=30)


def honour_strategy_timeouts() -> None:
    """Wrap the function by which the imported strategies open their group, or find it open."""
    for package in _PACKAGES:
        for strategy in _STRATEGIES:
            module: Any = sys.modules.get(f"{package}.strategies.{strategy}")
            if module and not hasattr(module._init_dist_connection, "__wrapped__"):
                module._init_dist_connection = _setting_timeout(module._init_dist_connection)


def _setting_timeout(connect: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(connect)
    def connect_and_set_timeout(*arguments: Any, **options: Any) -> None:
        from torch.distributed import distributed_c10d

        connect(*arguments, **options)
        timeout = options.get("timeout")
        if timeout not in (None, _LIGHTNINGS_DEFAULT):
            # The private name is deprecated since the public one has come.
            name = "set_timeout" if hasattr(distributed_c10d, "set_timeout") else "_set_pg_timeout"
            getattr(distributed_c10d, name)(timeout)

    return connect_and_set_timeout
