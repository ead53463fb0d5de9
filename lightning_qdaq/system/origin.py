"""Where a run comes from: its command line, its commit and the installed packages."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_GIT_SECONDS = 20
MAX_DIFF_BYTES = 1_000_000
_CREDENTIALS = re.compile(
    r"(^|[._-])(secrets?|credentials?|passwords?|passwd|api[_-]?keys?|service[_-]?account)([._-]|$)"
    r"|^(\.env(\..*)?|.*\.env|\.netrc|\.pypirc|id_(rsa|dsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx))$"
    r"|^(kaggle|auth|keys?|token|.*[_-](token|key))\.(json|ya?ml|toml|ini|cfg|conf|txt)$"
    r"|^rclone\.conf$"
)


@dataclass(frozen=True, slots=True)
class GitState:
    """A checkout. It ``is_dirty`` if tracked files differ from the ``commit``."""

    commit: str
    branch: str | None
    is_dirty: bool


def command_line() -> list[str]:
    """Return the command that started this process."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec is not None and sys.argv[:1] == [spec.origin]:
        return [sys.executable, "-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]]
    return [sys.executable, *sys.argv]


def code_folder() -> Path:
    """Return the script's folder; for a notebook or an installed command, the working one."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or ".").resolve()
    commands = Path(sysconfig.get_path("scripts")).resolve()
    is_installed = "site-packages" in script.parts or script.parent == commands
    return script.parent if script.is_file() and not is_installed else Path.cwd()


def looks_like_credentials(path: str) -> bool:
    """Return whether a file's name, or its folder's, says that it holds keys or passwords."""
    folder, name = os.path.split(path.lower())
    is_in_vault = os.path.basename(folder).lstrip(".") in ("secrets", "credentials", "ssh", "aws")
    return is_in_vault or _CREDENTIALS.search(name) is not None


def git_state(folder: Path) -> GitState | None:
    """Return the state of the checkout around ``folder``, or ``None`` if it has no commit."""
    output = _git(folder, "status", "--porcelain=v2", "--branch", "-uno")
    lines = output.splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    if headers.get("branch.oid", "(initial)") == "(initial)":
        return None
    return GitState(headers["branch.oid"], headers.get("branch.head"), len(lines) > len(headers))


def uncommitted_diff(folder: Path) -> str:
    """Return a patch from the commit to the tracked text files, without those of credentials.

    A file whose part would take the patch past ``MAX_DIFF_BYTES`` is only named. Source can hold a
    token too, so store the patch for its owner alone.
    """
    options = ["--no-color", "--no-ext-diff", "--no-textconv", "--no-renames"]
    patch = _git(folder, "diff", *options, "--src-prefix=a/", "--dst-prefix=b/", "HEAD")
    kept, size = [], 0
    for part in re.split(r"^(?=diff --git )", patch, flags=re.MULTILINE)[1:]:
        name = part.partition("\n")[0].rpartition("b/" if part[11] == '"' else " b/")[2].rstrip('"')
        if looks_like_credentials(name):
            kept.append(f"# Left out, as it may hold credentials: {name}\n")
        elif size + len(part) > MAX_DIFF_BYTES:
            kept.append(f"# Left out for its size: {name}\n")
        else:
            kept.append(part)
            size += len(part)
    return "".join(kept)


def installed_packages() -> dict[str, str]:
    """Return the version of each installed distribution, by its normalized name.

    The names of the metadata folders say both. ``importlib.metadata`` would parse a file for each,
    which takes a hundred times as long.
    """
    versions: dict[str, str] = {}
    for entry in sys.path:
        with suppress(OSError):
            for file in os.listdir(entry or "."):
                stem, suffix = os.path.splitext(file)
                if suffix in (".dist-info", ".egg-info") and "-" in stem:
                    name, version = stem.split("-")[:2]
                    versions.setdefault(re.sub(r"[_.]+", "-", name).lower(), version)
    return dict(sorted(versions.items()))


def _git(folder: Path, *arguments: str) -> str:
    """Return git's output, or nothing if there is no git or no checkout."""
    folder = folder.absolute()
    if not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return ""
    # Without optional locks, so that trials which start together never block the user's own git.
    command = ["git", "--no-optional-locks", *arguments]
    try:
        ended = subprocess.run(
            command, cwd=folder, capture_output=True, check=True, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return ended.stdout.decode(errors="replace")
