"""What a trial gets in the place of an object that cannot be pickled."""

from __future__ import annotations

import ast
import io
import linecache
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from types import CodeType, FunctionType
from typing import IO, Any, NoReturn

from lightning_qdaq.errors import QdaqError
from lightning_qdaq.private import cpython
from lightning_qdaq.snapshot.addresses import Address, layers, own_attributes
from lightning_qdaq.snapshot.pickling import DeferredCall, used_globals
from lightning_qdaq.snapshot.project import Namespace, Project

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_OPERATIONS = """
    setattr delattr call bool str format eq ne lt le gt ge len iter next reversed contains
    getitem setitem delitem enter exit int float index fspath neg abs invert add sub mul matmul
    truediv floordiv mod pow and or xor radd rsub rmul rmatmul rtruediv rfloordiv rmod rpow
""".split()  # noqa: SIM905


class Absent:
    """Stands for a value that did not reach this process, and raises at any use."""

    __slots__ = ("_message",)

    def __init__(self, message: str) -> None:
        object.__setattr__(self, "_message", message)

    def __repr__(self) -> str:
        return f"<absent: {self._message}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Absent, (self._message,)

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise QdaqError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries look for such marks on every global of a script.
            raise AttributeError(self._message)
        raise QdaqError(self._message)


for _operation in _OPERATIONS:
    setattr(Absent, f"__{_operation}__", vars(Absent)["_refuse"])


def imported_or_absent(address: Address, kind: str, message: str) -> object:
    """Return what importing the module has put at ``address``, if that is of the right type."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        found = address.get()
        if type(found).__qualname__ == kind:
            return found
    return Absent(message)


def equivalent(value: Any) -> DeferredCall | None:
    """Return how to make a new lock, pool or file that does what ``value`` does."""
    if type(value) in _LOCKS:
        return DeferredCall(_make_lock, _LOCKS[type(value)] is threading.RLock)
    if type(value) is ThreadPoolExecutor:
        return DeferredCall(ThreadPoolExecutor, *cpython.thread_pool_arguments(value))
    if type(value) in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.FileIO):
        return _reopened(value)
    return None


def standard_stream(value: object) -> DeferredCall | None:
    """Return how to get the receiver's own stream, if ``value`` is one of this process's three."""
    for name in ("stdin", "stdout", "stderr"):
        is_current = value is getattr(sys, name) and isinstance(value, io.IOBase)
        if is_current or value is getattr(sys, f"__{name}__"):
            return DeferredCall(Address("sys").attribute(f"__{name}__").get)
    return None


def _make_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _reopened(file: IO[Any]) -> DeferredCall | None:
    """A file that is read goes on from its position, and one that is written at its end."""
    path = file.name
    if file.closed or isinstance(path, int) or not os.path.exists(path):
        return None
    if not os.path.samestat(os.stat(path), os.fstat(file.fileno())):
        return None
    if file.readable() and file.writable():
        return None
    options: dict[str, Any] = {"buffering": 0} if isinstance(file, io.FileIO) else {}
    if isinstance(file, io.TextIOWrapper):
        options = {"encoding": file.encoding, "errors": file.errors}
    binary = "" if isinstance(file, io.TextIOWrapper) else "b"
    options["mode"] = ("r" if file.readable() else "a") + binary
    try:
        file.flush()
        position = file.tell() if file.readable() else None
    except OSError:  # A pipe, or a text file in the middle of a for loop.
        return None
    return DeferredCall(_open, os.path.abspath(path), options, position)


def _open(path: str, options: dict[str, Any], position: int | None) -> IO[Any]:
    file: IO[Any] = open(path, **options)  # noqa: SIM115
    if position:
        file.seek(position)
    return file


def reduce_handler(handler: logging.Handler) -> tuple[Any, ...]:
    """Return how to pickle a handler of the logging module, which holds a lock and a stream."""
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, logging.FileHandler):
        handler.flush()
        state |= {"stream": None, "mode": "a"}  # It then opens its file when it first writes.
    return _make_handler, (type(handler),), state


def _make_handler(kind: type[logging.Handler]) -> logging.Handler:
    handler = kind.__new__(kind)
    logging.Handler.__init__(handler)
    return handler


@dataclass(frozen=True)
class FunctionSource:
    """The ``def`` statement of a script's function, with its decorators.

    What ``torch.compile`` or ``torch.jit.script`` has made of a function cannot be pickled. The
    receiver makes it again by running this one statement.
    """

    script: str
    name: str
    code: CodeType

    @classmethod
    def find(cls, value: object, name: str, project: Project) -> FunctionSource | None:
        """Return the statement that has made ``value``, which is known as ``name``."""
        function = layers(value)[-1]
        for script, namespace in project.scripts.items():
            if type(function) is FunctionType:
                if function.__globals__ is not namespace or function.__closure__:
                    continue
                file, line = function.__code__.co_filename, function.__code__.co_firstlineno
                found = [s for s in _decorated(file) if s.decorator_list[0].lineno == line]
                flags = cpython.future_flags(function.__code__)
            elif namespace.get(name) is value:
                file, flags = namespace.get("__file__", ""), 0
                found = [s for s in _decorated(file) if s.name == name and s.col_offset == 0]
            else:
                continue
            if len(found) == 1:
                statement = ast.Module([found[0]], [])
                code = compile(statement, file, "exec", flags, dont_inherit=True)
                return cls(script, found[0].name, code)
        return None

    def call(self, project: Project) -> DeferredCall:
        used = used_globals(self.code, project.scripts[self.script])
        used.pop(self.name, None)
        return DeferredCall(_define, self.script, self.name, self.code, used)


def is_tied_to_its_process(value: object) -> bool:
    """Whether a decorator has made a function whose copy would pickle, but would not work."""
    if type(value) is not FunctionType:
        return False
    is_compiled = "_torchdynamo_orig_callable" in own_attributes(value)
    return is_compiled or value.__globals__.get("__name__") == "gin.config"


def _decorated(file: str) -> list[ast.FunctionDef]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return [function for function in functions if function.decorator_list]


def _define(script: str, name: str, code: CodeType, used: Namespace) -> object:
    namespace, made = vars(import_module(script)), dict[str, object]()
    namespace.update(used)
    exec(code, namespace, made)
    return made[name]
