"""Guess from a shell script's text which files it writes, since no Python sees it do so."""

from __future__ import annotations

import os

MAX_SHELL_CHARACTERS = 30_000


def is_written_by(script: str, path: str) -> bool:
    """Return whether a shell script plainly writes a file of this name."""
    from fnmatch import fnmatchcase

    name = os.path.basename(path)
    for target in _write_targets(script):
        is_only_variables = not os.path.splitext(target)[0].strip("*")
        if not is_only_variables and fnmatchcase(name, target):
            return True
    return False


def may_be_written_by(script: str, path: str) -> bool:
    """Return whether a shell script writes to a variable that may stand for this file."""
    name, targets = os.path.basename(path), _write_targets(script)
    return "*" + os.path.splitext(name)[1] in targets or ("*" in targets and name in script)


def _write_targets(script: str) -> set[str]:
    """Return the names of the files that a shell script writes, with ``*`` for each variable."""
    import re

    word = r"""([^\s;|&<>]+)"""
    after_option = rf"(?:>|\btee(?: -a)? | -o | --out(?:put)?[ =])\s*{word}"
    last_of_command = rf"\b(?:cp|mv|ln|sed -i|yq -i)\b[^\n;|&]*\s{word}[ \t]*(?=$|[;|&])"
    words = re.findall(after_option, script) + re.findall(last_of_command, script, re.MULTILINE)
    variable = r"\$\{[^}]*\}|\$\w+|\{\w+\}"
    return {os.path.basename(re.sub(variable, "*", re.sub("[\"']", "", w))) for w in words}
