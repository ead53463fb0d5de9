"""Start the overlay in a Python process that a trial has started.

That may be any Python from 3.8 on, without this package, so the overlay is loaded by its path.
"""

import os
import sys
from importlib.machinery import SourceFileLoader


def _start_overlay() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    name = "_qdaq_overlay"
    overlay = sys.modules[name] = type(sys)(name)
    package = os.path.join(os.path.dirname(folder), "overlay")
    overlay.__path__, overlay.__file__ = [package], os.path.join(package, "__init__.py")
    exec(SourceFileLoader(name, overlay.__file__).get_code(name) or "", vars(overlay))
    overlay.start_in_program()


def _run_hidden_sitecustomize() -> None:
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _start_overlay()
    _run_hidden_sitecustomize()
