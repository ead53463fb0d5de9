"""Makes a ``lightning`` class a ``pytorch_lightning`` one too, whichever is imported first.

The two import names have separate classes, and the Trainer and the CLI of each take only their own.
Importing the second name ourselves would be slow, and would reroute Lightning's log messages.
"""

from __future__ import annotations

import sys

_PREFIX = "pytorch_lightning."
_waiting: dict[type, str] = {}


def also_derive(cls: type, twin: str) -> None:
    """Add the class with the dotted name ``twin`` to the bases of ``cls``, once it exists."""
    _waiting[cls] = twin
    _derive()
    if _waiting and _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def _derive() -> None:
    for cls, twin in list(_waiting.items()):
        module, _, name = twin.rpartition(".")
        base = getattr(sys.modules.get(module), name, None)
        if base is not None and _waiting.pop(cls, None) is not None:
            cls.__bases__ += (base,)


class _Watcher:
    """Finds no module. The package imports its Trainer after the classes that we wait for."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        if fullname.startswith(_PREFIX):
            _derive()
