"""One seed for every random generator."""

from __future__ import annotations

from numbers import Integral

from lightning import seed_everything

from lightning_qdaq.errors import ArgumentError


def set_seed(seed: int) -> None:
    """Seed Python, NumPy and PyTorch, and Lightning's samplers and loader workers.

    Example:
        >>> import torch
        >>> set_seed(1)
        >>> torch.initial_seed()
        1
    """
    seed_everything(checked_seed(seed), workers=True, verbose=False)


def checked_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise ArgumentError(f"seed must be an integer from 0 to {2**32 - 1}, not {seed!r}.")
    return int(seed)
