"""Accelerators that the queue does not manage: AMD's and Apple's."""

from __future__ import annotations

import os
import platform
import sys
from typing import Literal


def unmanaged_vendor() -> Literal["AMD", "Apple"] | None:
    """Who made this machine's accelerator, if NVIDIA did not. It imports no torch."""
    torch = sys.modules.get("torch")
    # ROCm's device. Processors with AMD graphics have it too, beside an NVIDIA card.
    has_only_rocm = os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")
    if has_only_rocm or (torch and torch.version.hip):
        return "AMD"
    is_apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    if is_apple_silicon or (torch and torch.backends.mps.is_available()):
        return "Apple"
    return None


def can_hide_accelerator() -> bool:
    """Whether a CPU slot can be kept off the GPU. No variable hides Apple's from PyTorch."""
    return unmanaged_vendor() != "Apple"


def unmanaged_notice() -> str:
    """A sentence for those who expect their GPU to be used, or ``""``."""
    vendor = unmanaged_vendor()
    return f"Only NVIDIA GPUs are managed, so this {vendor} GPU is not a slot." if vendor else ""
