"""A working folder that looks like the project as it was, to run a trial again in.

The frozen files lie in it as real files, so shells and listings see them too. All else, such as
the data, is a link into the project as it is now.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.code import overlay
from lightning_qdaq.code.frozen import FrozenCopy


@dataclass(frozen=True)
class Workspace:
    """The project's former ``root`` is now ``folder``.

    Attributes:
        copy: For an overlay, which serves the frozen files under their former paths too.
    """

    folder: str
    copy: FrozenCopy

    def moved(self, path: str) -> str:
        """Return where a file or folder of the project lies here, if it does."""
        here = os.path.normpath(os.path.join(self.folder, os.path.relpath(path, self.copy.root)))
        return here if os.path.isabs(path) and os.path.lexists(here) else path


def build_workspace(stored: FrozenCopy, project: str, scratch: Path) -> Workspace:
    """Build one in ``scratch``, with links into the folder ``project``."""
    # A copy of the copy, since the overlay deletes from it what a trial writes.
    copy = FrozenCopy(stored.root, scratch / "frozen" / overlay.COPIES / stored.folder.name)
    shutil.copytree(stored.folder, copy.folder)
    top = scratch / "root"
    root = os.path.join(top, stored.root.lstrip(os.sep))
    os.makedirs(root, exist_ok=True)
    for name in copy.names():
        path = os.path.normpath(os.path.join(root, name))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copyfile(copy.path(name), path)
        os.chmod(path, os.stat(copy.path(name)).st_mode | 0o200)
    for folder, subfolders, files in list(os.walk(top)):
        live = os.path.normpath(os.path.join(project, os.path.relpath(folder, root)))
        with suppress(OSError):  # It is gone, or may not be listed.
            for entry in set(os.listdir(live)) - {*subfolders, *files, "__pycache__"}:
                os.symlink(os.path.join(live, entry), os.path.join(folder, entry))
    return Workspace(root, copy)
