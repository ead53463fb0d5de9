"""PyTorch's global settings, for a fresh interpreter."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from lightning_qdaq.private import library_settings

# The names below torch of each setting's getter and setter.
_FUNCTIONS = {
    "get_default_dtype": "set_default_dtype",
    "get_default_device": "set_default_device",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "is_grad_enabled": "set_grad_enabled",
    "is_warn_always_enabled": "set_warn_always",
    "backends.cuda.flash_sdp_enabled": "backends.cuda.enable_flash_sdp",
    "backends.cuda.mem_efficient_sdp_enabled": "backends.cuda.enable_mem_efficient_sdp",
    "backends.cuda.math_sdp_enabled": "backends.cuda.enable_math_sdp",
    "backends.cuda.cudnn_sdp_enabled": "backends.cuda.enable_cudnn_sdp",
    "backends.cuda.fp16_bf16_reduction_math_sdp_allowed": (
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp"
    ),
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    "hub.get_dir": "hub.set_dir",
    "multiprocessing.get_sharing_strategy": "multiprocessing.set_sharing_strategy",
    "serialization.get_default_load_endianness": "serialization.set_default_load_endianness",
    "serialization.get_default_mmap_options": "serialization.set_default_mmap_options",
    "serialization.get_crc32_options": "serialization.set_crc32_options",
    "__future__.get_swap_module_params_on_conversion": (
        "__future__.set_swap_module_params_on_conversion"
    ),
    "__future__.get_overwrite_module_params_on_conversion": (
        "__future__.set_overwrite_module_params_on_conversion"
    ),
}
_ATTRIBUTES = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.benchmark_limit",
    "backends.cudnn.deterministic",
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "backends.opt_einsum.enabled",
    "backends.quantized.engine",
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.mkldnn.conv.fp32_precision",
    "backends.mkldnn.rnn.fp32_precision",
    "utils.deterministic.fill_uninitialized_memory",
)
_LIBRARY_CHOICES = ("preferred_linalg_library", "preferred_blas_library")
_UNKNOWN = object()


def capture() -> dict[str, Callable[[], object]]:
    """Return calls that restore the settings, in the order in which to make them."""
    import torch

    values = {name: _read(name) for name in (*_FUNCTIONS, *_ATTRIBUTES)}
    known = {name: value for name, value in values.items() if value is not _UNKNOWN}
    found: dict[str, Callable[[], object]] = {
        "PyTorch's settings": partial(_restore, known),
        "PyTorch's anomaly detection": partial(
            torch.autograd.set_detect_anomaly,
            torch.is_anomaly_enabled(),
            torch.is_anomaly_check_nan_enabled(),
        ),
        "PyTorch's print options": partial(
            torch.set_printoptions, **library_settings.torch_printing()
        ),
        "PyTorch's safe globals": partial(
            _add_safe_globals, torch.serialization.get_safe_globals()
        ),
        "PyTorch's global module hooks": partial(
            library_settings.set_module_hooks, library_settings.module_hooks()
        ),
    }
    for name in _LIBRARY_CHOICES:
        choice = getattr(torch.backends.cuda, name)()
        found[f"torch.backends.cuda.{name}"] = partial(_choose_library, name, choice.name.lower())
    for module, values in library_settings.compiler_configs().items():
        found[module] = partial(library_settings.set_compiler_config, module, values)
    if _flushes_denormals():
        found["PyTorch's flushing of denormals"] = partial(torch.set_flush_denormal, True)
    if torch.is_inference_mode_enabled():
        found["PyTorch's inference mode"] = partial(_enter, "inference_mode")
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            found[f"autocast on {device}"] = partial(_enter, "autocast", device, dtype)
    return found


def _read(name: str) -> Any:
    import torch

    # Versions differ in which settings exist, and an older spelling raises once a newer is used.
    with suppress(AttributeError, RuntimeError):
        found = attrgetter(name)(torch)
        return found() if name in _FUNCTIONS else found
    return _UNKNOWN


def _restore(settings: dict[str, Any]) -> None:
    import torch

    for name, value in settings.items():
        if _read(name) == value:  # Setting it would count as a use of that spelling.
            continue
        if name in _FUNCTIONS:
            attrgetter(_FUNCTIONS[name])(torch)(value)
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(attrgetter(owner)(torch), attribute, value)


def _add_safe_globals(allowed: list[Any]) -> None:
    import torch

    torch.serialization.add_safe_globals(allowed)


def _choose_library(name: str, choice: str) -> None:
    import torch

    choose = getattr(torch.backends.cuda, name)
    if choose().name.lower() != choice:
        choose(choice)


def _flushes_denormals() -> bool:
    """PyTorch has no getter: the setting is one of the processor's."""
    smallest = float.fromhex("0x1p-1022")
    return smallest / 2 == 0


_entered: list[object] = []


def _enter(context: str, *arguments: object) -> None:
    """Enter a context that surrounds the call of the sweep, for the rest of the process."""
    import torch

    manager = getattr(torch, context)(*arguments)
    manager.__enter__()
    _entered.append(manager)
