"""Settings that PyTorch and pandas let a program make, but not read back in public."""

from __future__ import annotations

import pickle
import sys
from importlib import import_module
from typing import Any

_COMPILER_CONFIGS = (
    *("torch._dynamo.config", "torch._inductor.config"),
    *("torch._functorch.config", "torch.compiler.config"),
)


def changed_pandas_options() -> dict[str, object]:
    config = import_module("pandas._config.config")
    changed = {}
    for name, option in config._registered_options.items():
        holder, key = config._get_root(name)  # Unlike get_option, it warns of no deprecation.
        if holder[key] != option.defval:
            changed[name] = holder[key]
    return changed


def torch_printing() -> dict[str, Any]:
    printing = import_module("torch._tensor_str").PRINT_OPTS
    names = ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
    return {name: getattr(printing, name) for name in names}


def module_hooks() -> dict[str, Any]:
    """Return the hooks that are registered for all of PyTorch's modules."""
    namespace = vars(import_module("torch.nn.modules.module"))
    return {
        name: hooks for name, hooks in namespace.items() if name.startswith("_global_") and hooks
    }


def set_module_hooks(hooks: dict[str, Any]) -> None:
    vars(import_module("torch.nn.modules.module")).update(hooks)


def compiler_configs() -> dict[str, dict[str, Any]]:
    """Return the settings of ``torch.compile`` that can be saved, by their modules' names."""
    return {name: _saved_config(name) for name in _COMPILER_CONFIGS if name in sys.modules}


def set_compiler_config(module: str, values: dict[str, Any]) -> None:
    own = _saved_config(module)
    for name, value in values.items():
        if own.get(name) != value:
            setattr(sys.modules[module], name, value)


def _saved_config(module: str) -> dict[str, Any]:
    config = import_module(module)
    try:
        saved: dict[str, Any] = pickle.loads(config.save_config())
    except KeyError:  # PyTorch 2.4 wants to leave out a setting that it does not have.
        saved = {k: v for k, v in config._config.items() if k not in config._save_config_ignore}
    return saved
