"""Which environment variables count as code, and their digests. No value is ever stored."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from lightning_qdaq.code.digests import digest, parse
from lightning_qdaq.code.units import Fingerprint, Unit
from lightning_qdaq.redaction import is_secret

# What a shell, a session, a cluster's scheduler or the sweep itself sets anew for every call.
_INCIDENTAL = re.compile(
    r"""
    _|PWD|OLDPWD|SHLVL|SHELL|HOME|USER|USERNAME|LOGNAME|HOST|HOSTNAME|UID|MAIL|EDITOR|PAGER
    |PATH|LD_LIBRARY_PATH|PYTHONPATH|PYTHONUNBUFFERED|PYTHONFAULTHANDLER|VIRTUAL_ENV.*|CONDA_.*
    |TMP|TEMP|TMPDIR|LANG|LC_.*|COLUMNS|LINES|TERM|TERM_.*|COLORTERM|NO_COLOR|DISPLAY|STY|WINDOW
    |WINDOWID|TMUX.*|SSH_.*|XDG_.*|DBUS_.*|VSCODE_.*|JPY_.*|PYTEST_.*|MPLBACKEND|RANDOM|BASH.*
    |SLURM.*|SBATCH_.*|SRUN_.*|PBS_.*|LSB_.*|LSF_.*|SGE_.*|JOB_ID|OMPI_.*|PMIX?_.*|RAY_.*
    |KUBERNETES_.*|(CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|GPU_DEVICE_ORDINAL
    |(LOCAL_|GROUP_|NODE_|ROLE_|GLOBAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|PET_.*
    |(OMP|MKL)_NUM_THREADS|GLOO_.*|NCCL_.*|PL_.*|QDAQ_.*|(?i:(https?|no|all)_proxy)
    """,
    re.VERBOSE,
)
# A value may be built from these, as `$SLURM_TMPDIR/data` is.
_OF_THE_ALLOCATION = ("SLURM_TMPDIR", "TMPDIR", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_LEAST_PART = 5  # A shorter text may be in a value by chance.
_NAME = re.compile(r"[A-Z][A-Z0-9_]*")
_IN_SHELL = re.compile(r"\$\{?([A-Z][A-Z0-9_]*)")
_IN_SETTINGS = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")


def units_of(
    names: Iterable[str], prefix: str, root: str, environment: Mapping[str, str]
) -> Fingerprint:
    """Return a unit, with ``prefix`` in its key, for each of these variables that counts."""
    code = {}
    for name in names:
        value = environment.get(name)
        is_credential = is_secret(name, "a-long-text")
        if not is_credential and not is_incidental(name):
            content = [name, value and portable(value, root)]
            code[prefix + name] = Unit(f"the variable {name}", digest(content))
    return code


def is_incidental(name: str) -> bool:
    return _INCIDENTAL.fullmatch(name) is not None


def portable(text: str, root: str) -> str:
    """Return ``text`` as it would be in a project that has moved, or in another allocation."""
    if root != os.sep and root in text:
        text = re.sub(rf"{re.escape(root)}(?![\w.-])", "<root>", text)
    if os.sep in text:
        for name in _OF_THE_ALLOCATION:
            part = os.environ.get(name, "")
            if len(part) >= _LEAST_PART:
                text = text.replace(part, f"<{name}>")
    return text


def named_in_source(statements: Iterable[ast.AST]) -> set[str]:
    """Return the variables that these statements read.

    Where a helper reads them by a name that it is given, any constant in capitals may be one.
    """
    names: set[str] = set()
    constants: set[str] = set()
    is_indirect = False
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                constants.add(node.value)
            name = _variable_read_by(node)
            if isinstance(name, ast.Constant):
                names.add(str(name.value))
            elif name is not None:
                is_indirect = True
    return names | set(filter(_NAME.fullmatch, constants)) if is_indirect else names


@lru_cache(4096)
def named_in_module(text: bytes) -> set[str]:
    if b"environ" in text or b"getenv" in text:
        with suppress(SyntaxError, ValueError, RecursionError):
            return named_in_source(parse(text).body)
    return set()


def named_in_shell_script(text: str) -> set[str]:
    return set(_IN_SHELL.findall(text))


def named_in_settings(text: bytes) -> set[str]:
    return set(_IN_SETTINGS.findall(text.decode(errors="replace")))


def _variable_read_by(node: ast.AST) -> ast.expr | None:
    """Return the expression that names the variable, if ``node`` reads one."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return node.slice if _is_called(node.value, "environ") else None
    if isinstance(node, ast.Compare) and _is_called(node.comparators[0], "environ"):
        return node.left
    if isinstance(node, ast.Call) and node.args:
        is_method = isinstance(node.func, ast.Attribute) and _is_called(node.func.value, "environ")
        if is_method or _is_called(node.func, "getenv"):
            return node.args[0]
    return None


def _is_called(node: ast.expr, name: str) -> bool:
    return name in (getattr(node, "attr", None), getattr(node, "id", None))
