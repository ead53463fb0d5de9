"""Serve this process's imports and ``open()`` from the frozen copy, and tell what it uses.

Every path stays as it is: only the bytes come from the copy. A ``Command``'s program loads this
file too. That may be any Python from 3.8 on, without this package, so the file imports only a
little of the standard library. For the same reason, it holds its own uses of private interfaces.
"""

from __future__ import annotations

import builtins
import io
import marshal
import os
import sys
import time
from contextlib import suppress
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType, ModuleType
    from typing import Any, NoReturn

SETTINGS = (".yaml", ".yml", ".json", ".toml", ".cfg", ".conf", ".ini", ".gin", ".jsonnet")
SHELL_SCRIPTS = (".sh", ".bash")
MAX_SETTINGS_BYTES = 1_000_000
MAX_SHELL_CHARACTERS = 30_000
TERMS_VARIABLE = "QDAQ_CODE"
PDB_VARIABLE = "QDAQ_PDB"  # Makes a program stop in the debugger at an exception.
STARTUP = ".qdaq-startup"  # Beside the notes: code that a program runs before its first line.
# The sweep's folder of copies, and the two parts of each copy.
COPIES, PROJECT, OUTSIDE = ".code", "project", "outside"
# How something was used, as ``tell`` is told.
SERVED = "served"  # A file was read from the copy.
LIVE = "live"  # A file was read where it lies.
WRITTEN = "written"  # A file is the trial's own work.
VARIABLE = "variable"  # The project's code read an environment variable.

# Never the user's, even when they are installed from a checkout.
FOREIGN_PACKAGES = ("lightning_qdaq", "lightning", "pytorch_lightning", "torch", "ray")
_FOREIGN = (*FOREIGN_PACKAGES, "lightning_qdaq.callbacks", "lightning_qdaq.datamodules")
_SYSTEM = ("/etc", "/usr", "/var", "/proc", "/sys", "/dev", "/run", "/tmp", "/private")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_CHECKOUT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_WATCHED = (*SETTINGS, ".py")
# Labels and annotations are JSON too. Many of them, in a folder or in all, are taken for data.
MAX_JSON_IN_FOLDER, _MAX_JSON = 200, 50
_SEPARATOR = "\x1f"


class _OwnRead(str):
    """A path that this package reads, and the trial does not."""


def raw_digest(text: bytes) -> str:
    import hashlib

    return hashlib.sha256(text).hexdigest()[:16]


def read_small(path: str) -> bytes | None:
    """Return what really lies at ``path``; nothing if it is missing, a pipe, or large settings."""
    with suppress(OSError, ValueError):
        status = _real_stat(path)
        is_file = status.st_mode & 0o170000 == 0o100000
        if is_file and (path.endswith(".py") or status.st_size <= MAX_SETTINGS_BYTES):
            with io.FileIO(_OwnRead(path)) as file:
                return file.readall()
    return None


def is_in(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def is_library(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or is_in(path, _STANDARD_LIBRARY)


def file_name(path: str, root: str) -> str:
    """Return the name by which a sweep knows a file: its path from the project's ``root``."""
    path = os.path.abspath(path)
    if not is_in(path, root):  # It may still lead there, through a link.
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return os.path.relpath(path, root)


def place_in_copy(name: str) -> str:
    """Return where a copy keeps a file. Those above the root lie by how far above they are."""
    parts = name.split(os.sep)
    levels = parts.count(os.pardir)
    return os.sep.join([OUTSIDE, str(levels), *parts[levels:]] if levels else [PROJECT, name])


def write_targets(script: str) -> set[str]:
    """Return the names of the files that a shell script writes, with ``*`` for each variable."""
    import re

    word = r"""([^\s;|&<>]+)"""
    after_option = rf"(?:>|\btee(?: -a)? | -o | --out(?:put)?[ =])\s*{word}"
    last_of_command = rf"\b(?:cp|mv|ln|sed -i|yq -i)\b[^\n;|&]*\s{word}[ \t]*(?=$|[;|&])"
    words = re.findall(after_option, script) + re.findall(last_of_command, script, re.MULTILINE)
    variable = r"\$\{[^}]*\}|\$\w+|\{\w+\}"
    return {os.path.basename(re.sub(variable, "*", re.sub("[\"']", "", w))) for w in words}


def is_written_by(script: str, path: str) -> bool:
    """Return whether a shell script plainly writes a file of this name."""
    from fnmatch import fnmatchcase

    targets = (t for t in write_targets(script) if os.path.splitext(t)[0].strip("*"))
    return any(fnmatchcase(os.path.basename(path), target) for target in targets)


def _may_be_written_by(script: str, path: str) -> bool:
    """Return whether a shell script writes to a variable that may stand for this file."""
    name, targets = os.path.basename(path), write_targets(script)
    return "*" + os.path.splitext(name)[1] in targets or ("*" in targets and name in script)


class Terms:
    """What the overlay of one attempt goes by. A trial's processes inherit it in a variable.

    Args:
        root: The project's folder, from which files are named.
        copy: The frozen copy.
        trials: The folder that holds the trial's own.
        notes: A file to which the processes that the trial starts append what they use.
        since: When the attempt began.
        shell: What a shell runs before Python, and so may write files unheard.
    """

    def __init__(
        self, root: str, copy: str, trials: str, notes: str, since: float, shell: str
    ) -> None:
        self.root, self.copy, self.trials, self.notes = root, copy, trials, notes
        self.since, self.shell = since, shell

    def __str__(self) -> str:
        fields = [self.root, self.copy, self.trials, self.notes, self.since, self.shell]
        return _SEPARATOR.join(map(str, fields))

    @classmethod
    def parse(cls, text: str) -> Terms:
        root, copy, trials, notes, since, shell = text.split(_SEPARATOR, 5)
        return cls(root, copy, trials, notes, float(since), shell)

    def write_note(self, how: str, name: str, digest: str) -> None:
        # Opened each time, since a program may close descriptors that it does not know.
        with suppress(OSError):  # The trial has ended.
            descriptor = os.open(self.notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, os.fsencode(f"{how} {digest} {name}\0"))
            finally:
                os.close(descriptor)


class Overlay:
    """Decides where each file is read from, and calls ``tell(how, name, digest)`` once for it.

    Attributes:
        counts_code: Whether a Python file that runs is told of.
    """

    def __init__(self, terms: Terms, tell: Callable[[str, str, str], None]) -> None:
        self.terms, self.counts_code = terms, True
        self._tell = tell
        self._seen: set[str] = set()
        self._written: set[str] = set()
        self._names: dict[str, str | None] = {}
        self._listings: dict[str, set[str]] = {}
        self._crowded: dict[str, bool] = {}
        self._json_left = {True: _MAX_JSON, False: _MAX_JSON}
        self._last_script: tuple[str, str | None] | None = None
        self._shell = terms.shell  # It grows by the processes that this one starts.
        self._variables: set[str] = set()
        self._copying_variables: tuple[object, int] | None = None
        self._temporary = os.environ.get("TMPDIR") or "/tmp"
        self._outer: Overlay | None = None

    def start(self) -> None:
        global _active
        self._outer, _active = _active, self
        if self._outer is None:
            _patch()

    def stop(self) -> None:
        global _active
        _active = self._outer
        if _active is None:
            _unpatch()

    # Serving.

    def copy_of(self, path: str) -> str | None:
        """Return the frozen file to read in the place of the absolute ``path``, if there is one."""
        name = self._name(path)
        if name is None or path in self._written:
            return None
        copy = os.path.join(self.terms.copy, place_in_copy(name))
        if not _exists(copy):
            return None
        if not (self._shell and self._is_new(path)) or read_small(path) == read_small(copy):
            return copy
        # It has changed during this attempt: by an editor, or by the trial's own shell.
        if is_written_by(self._shell, path):
            self.wrote(path)
            return None
        # If that is unclear, the trial gets it as it lies, and the launcher stops as for an edit.
        return None if _may_be_written_by(self._shell, path) else copy

    def serve(self, path: str, *, runs: bool = False) -> str | None:
        """Like ``copy_of``, for a file that is about to be read, or to run."""
        path = os.path.abspath(path)
        copy = self.copy_of(path)
        if runs or not path.endswith(".py"):
            self.used(path, copy)
        else:  # Tracebacks and loggers read code that does not run.
            self._last_script = path, copy
        return copy

    def frozen_spec(self, folder: str, fullname: str) -> ModuleSpec | None:
        """Return the spec of a module that the copy has in ``folder``."""
        tail = fullname.rpartition(".")[2]
        path = os.path.join(folder, tail)
        entries = self._listing(folder)
        is_folder = tail in entries
        if is_folder and "__init__.py" in self._listing(path):
            file, locations = os.path.join(path, "__init__.py"), [path]
        elif f"{tail}.py" in entries:
            file, locations = f"{path}.py", None
        elif is_folder:
            spec = ModuleSpec(fullname, None)
            spec.submodule_search_locations = [path]
            return spec
        else:
            return None
        spec = ModuleSpec(fullname, SourceFileLoader(fullname, file), origin=file)
        spec.has_location, spec.submodule_search_locations = True, locations
        return spec

    def has_folder(self, folder: str) -> bool:
        return bool(self._listing(folder))

    def compile(self, path: str, text: bytes) -> CodeType:
        """Compile through a cache of the sweep's own: ``__pycache__`` follows the live file."""
        key = raw_digest(repr((path, sys.version, sys.flags.optimize)).encode() + text)
        cached = os.path.join(os.path.dirname(self.terms.copy), "bytecode", key)
        with suppress(OSError, EOFError, ValueError), io.FileIO(cached) as file:
            code: CodeType = marshal.loads(file.readall())
            return code
        code = compile(text, path, "exec", dont_inherit=True)
        with suppress(OSError):
            draft = f"{cached}.{os.urandom(4).hex()}"
            with _real_open(draft, "wb") as output:
                marshal.dump(code, output)
            os.replace(draft, cached)
        return code

    def _listing(self, folder: str) -> set[str]:
        if folder not in self._listings:
            self._listings[folder] = set()
            name = self._name(os.path.join(os.path.abspath(folder), "_"))
            if name is not None:
                inside = os.path.dirname(os.path.join(self.terms.copy, place_in_copy(name)))
                with suppress(OSError):
                    self._listings[folder] = set(os.listdir(inside))
        return self._listings[folder]

    def _is_new(self, path: str) -> bool:
        try:
            return self.terms.since <= _real_stat(path).st_ctime <= time.time() + 1
        except OSError:
            return False

    # Telling.

    def used(self, path: str, copy: str | None = None) -> None:
        """The file at the absolute ``path`` runs or is read, from ``copy`` if that is given."""
        if path in self._seen:
            return
        self._seen.add(path)
        name = self._name(path)
        if name is None or (path.endswith(".py") and not self.counts_code):
            return
        if copy is None and not _exists(os.path.join(self.terms.copy, place_in_copy(name))):
            if path.endswith(SETTINGS) and self._is_new(path):  # Some trial has just made it.
                if is_written_by(self._shell, path) or _may_be_written_by(self._shell, path):
                    self.wrote(path)
                return
            if not _exists(path) or self._is_data(path, is_written=False):
                return
        text = read_small(copy or path)
        if text is not None:
            self._tell(SERVED if copy else LIVE, name, raw_digest(text))

    def used_as_named(self, word: str) -> None:
        """A program that is not watched was given this file, which counts wherever it lies."""
        path = os.path.abspath(word)
        if not os.path.isfile(path) or is_library(path) or is_in(path, self.terms.trials):
            return
        name = file_name(path, self.terms.root)
        text = read_small(path)
        if path.endswith(".json") and self._is_new(path):
            self.wrote(path)
        elif text is not None:
            self._tell(LIVE, name, raw_digest(text))

    def count_code(self) -> None:
        """From now on, tell of each Python file that runs."""
        self.counts_code = True
        self._seen = {path for path in self._seen if not path.endswith(".py")}

    def wrote(self, path: str) -> None:
        """The trial writes the file at ``path``, which no trial may then read from the copy."""
        if path in self._written:
            return
        self._written.add(path)
        self._seen.add(path)
        name = self._name(path)
        if name is None:
            return
        try:
            os.unlink(os.path.join(self.terms.copy, place_in_copy(name)))
        except OSError:
            if self._is_data(path, is_written=True):
                return
        self._tell(WRITTEN, name, "")

    def read_variable(self, name: str, frame: FrameType | None) -> None:
        if name in self._variables:
            return
        frame = _reader_of_variables(frame)
        if frame is None or (frame.f_code, frame.f_lineno) == self._copying_variables:
            return
        file = frame.f_code.co_filename
        is_script = frame.f_globals.get("__name__") == "__main__" and not is_library(file)
        if is_script or (os.path.isabs(file) and self._name(file)):
            self._variables.add(name)
            self._tell(VARIABLE, name, "")

    def list_variables(self, frame: FrameType | None) -> None:
        """A line such as ``dict(os.environ)`` reads every variable, and depends on none."""
        frame = _reader_of_variables(frame)
        self._copying_variables = (frame.f_code, frame.f_lineno) if frame else None

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        """Take one of Python's audit events."""
        if event == "exec":
            if not args[0].co_filename.startswith("<"):
                self.used(os.path.abspath(args[0].co_filename))
        elif event == "compile":
            self._hear_compile(*args)
        elif event == "os.system":
            self._hear_process(["sh", args[0]])
        elif event == "subprocess.Popen":
            self._hear_process(args[1])
        else:
            path = os.fsdecode(args[1] if event == "os.rename" else args[0])
            if not path.endswith(_WATCHED) or type(args[0]) is _OwnRead:
                return
            if event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR):
                self.wrote(os.path.abspath(path))
            elif not path.endswith(".py"):
                self.used(os.path.abspath(path))

    def _hear_compile(self, source: object, file: object) -> None:
        """Notice ``exec(open(path).read())``, and configs that are Python files."""
        if self._last_script and str(file).startswith("<") and isinstance(source, bytes):
            (path, copy), self._last_script = self._last_script, None
            text = read_small(copy or path) if self._name(path) else None
            if text is not None and text.split() == source.split():
                self.used(path, copy)

    def _hear_process(self, arguments: list[Any]) -> None:
        command = " ".join(map(os.fsdecode, arguments))
        scripts = [os.path.abspath(w) for w in command.split() if w.endswith(SHELL_SCRIPTS)]
        texts = [os.fsdecode(read_small(script) or b"") for script in scripts]
        self._shell = "\n".join([self._shell, command, *texts])[-MAX_SHELL_CHARACTERS:]
        for script in scripts:
            self.used(script)

    def _name(self, path: str) -> str | None:
        """Return nothing for a file of a library, of the system, of a cache or of the sweep."""
        if path not in self._names:
            if len(self._names) > 10_000:
                self._names.clear()
            is_ours = is_library(path) or is_in(path, os.path.dirname(self.terms.copy))
            self._names[path] = None if is_ours else self._find_name(path)
        return self._names[path]

    def _find_name(self, path: str) -> str | None:
        root, out = self.terms.root, os.path.dirname(os.path.dirname(self.terms.copy))
        name = file_name(path, root)
        if _exists(os.path.join(self.terms.copy, place_in_copy(name))):
            return name
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        # A project may well lie in /usr/src, in /tmp or in the sweep's folder.
        shared = [*_SYSTEM, sys.prefix, self._temporary, out, self.terms.trials]
        others = [folder for folder in shared if not is_in(root, folder)]
        others += [os.path.join(sys.prefix, "bin"), os.path.dirname(__file__)]
        others.append(os.path.join(_CHECKOUT, "hydra_plugins", "qdaq_launcher.py"))
        for package in _FOREIGN:
            others += map(os.path.realpath, getattr(sys.modules.get(package), "__path__", ()))
        folders = [part for part in name.split(os.sep)[:-1] if part != os.pardir]
        is_cache = any(part.startswith((".", "torchinductor_")) for part in folders)
        return None if is_cache or any(is_in(real, folder) for folder in others) else name

    def _is_data(self, path: str, *, is_written: bool) -> bool:
        if not path.endswith(".json"):
            return False
        if self._json_left[is_written] <= 0:
            return True
        folder = os.path.dirname(path)
        if folder not in self._crowded:
            with os.scandir(folder) as entries:
                first = [entry for entry, _ in zip(entries, range(10 * MAX_JSON_IN_FOLDER))]  # noqa: B905
            count = sum(entry.name.endswith(".json") for entry in first)
            self._crowded[folder] = count > MAX_JSON_IN_FOLDER
        if not self._crowded[folder]:
            self._json_left[is_written] -= 1
        return self._crowded[folder]


def _exists(path: str) -> bool:
    return _real_access(path, os.F_OK)


def _reader_of_variables(frame: FrameType | None) -> FrameType | None:
    """Return the first frame that is not one of the layers of ``os.getenv``."""
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "posixpath"):
        frame = frame.f_back
    return frame


# What takes the place of Python's own functions while an overlay is active.

_active: Overlay | None = None
# The text that each module was loaded from, by the id of its loader.
loaded_texts: dict[int, tuple[SourceFileLoader, bytes]] = {}
_Environ: Any = type(os.environ)
_real_open, _real_open_code, _real_stat, _real_access = io.open, io.open_code, os.stat, os.access
_real_get_code, _real_get_data = SourceFileLoader.get_code, SourceFileLoader.get_data
_real_find_spec = FileFinder.find_spec
_real_get_variable, _real_list_variables = _Environ.__getitem__, _Environ.__iter__


def _watched_path(file: object) -> str | None:
    if isinstance(file, (str, bytes, os.PathLike)):
        path = os.fsdecode(file)
        if path.endswith(_WATCHED):
            return path
    return None


def _open(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    path = _watched_path(file)
    is_plain_read = mode in ("r", "rb", "rt") and len(args) < 6 and not kwargs.get("opener")
    copy = _active.serve(path) if _active and path and is_plain_read else None
    if copy:  # Through an opener, so that the file keeps its name.
        kwargs["opener"] = lambda _, flags: os.open(copy, flags)
    return _real_open(file, mode, *args, **kwargs)


def _open_code(path: str) -> Any:
    is_source = isinstance(path, str) and path.endswith(".py")
    copy = _active.serve(path, runs=True) if _active and is_source else None
    return _real_open_code(copy or path)


def _copy_of_deleted(file: object) -> str | None:
    path = _watched_path(file)
    return _active.copy_of(os.path.abspath(path)) if _active and path else None


def _stat(path: Any, **kwargs: Any) -> os.stat_result:
    try:
        return _real_stat(path, **kwargs)
    except FileNotFoundError:
        copy = _copy_of_deleted(path) if kwargs.get("dir_fd") is None else None
        if copy is None:
            raise
        return _real_stat(copy)


def _access(path: Any, mode: int, **kwargs: Any) -> bool:
    if _real_access(path, mode, **kwargs):
        return True
    copy = _copy_of_deleted(path) if kwargs.get("dir_fd") is None else None
    return copy is not None and not _exists(path) and _real_access(copy, mode)


def _get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    copy = _active.serve(loader.path, runs=True) if _active else None
    text = read_small(copy) if copy else None
    if _active is None or text is None:
        return _real_get_code(loader, fullname)
    loaded_texts[id(loader)] = loader, text
    return _active.compile(loader.path, text)


def _get_data(loader: SourceFileLoader, path: str) -> bytes:
    copy = _active.serve(str(path)) if _active and _watched_path(path) else None
    return _real_get_data(loader, copy or path)


def _find_spec(finder: FileFinder, name: str, target: ModuleType | None = None) -> Any:
    """Find also a module that has been deleted or moved since the call began."""
    live = _real_find_spec(finder, name, target)
    if _active is None or (live and live.loader and not isinstance(live.loader, SourceFileLoader)):
        return live
    frozen = _active.frozen_spec(finder.path, name)
    return frozen if frozen and (frozen.loader or live is None) else live


def _finder_for_deleted_folder(folder: str) -> FileFinder:
    if _active is None or not _active.has_folder(folder):
        raise ImportError
    return FileFinder(folder)


def _get_variable(environ: Any, name: Any) -> Any:
    if _active and isinstance(name, str):
        _active.read_variable(name, sys._getframe().f_back)
    return _real_get_variable(environ, name)


def _list_variables(environ: Any) -> Any:
    if _active:
        _active.list_variables(sys._getframe().f_back)
    return _real_list_variables(environ)


class _Builtin:
    """Stands for a built-in function. As that, it does not become a method in a class.

    Code may keep it and call it at any time, even after Python has emptied this module at its exit.
    """

    is_on = False

    def __init__(self, name: str, real: Callable[..., Any], own: Callable[..., Any]) -> None:
        self._name, self.__wrapped__, self._own = name, real, own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return (self._own if self.is_on else self.__wrapped__)(*args, **kwargs)
        except OSError as error:
            error.__traceback__ = None  # A built-in function has no frames to show.
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    # For ``os.stat in os.supports_fd``.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self._name,)


_OPEN = _Builtin("io:open", _real_open, _open)
_PATCHES: list[tuple[object, str, object]] = [
    (builtins, "open", _OPEN),
    (io, "open", _OPEN),
    (io, "open_code", _Builtin("io:open_code", _real_open_code, _open_code)),
    (os, "stat", _Builtin("os:stat", _real_stat, _stat)),
    (os, "access", _Builtin("os:access", _real_access, _access)),
    (SourceFileLoader, "get_code", _get_code),
    (SourceFileLoader, "get_data", _get_data),
    (FileFinder, "find_spec", _find_spec),
    (_Environ, "__getitem__", _get_variable),
    (_Environ, "__iter__", _list_variables),
]
_EVENTS = frozenset(
    ["open", "exec", "compile", "os.rename", "os.remove", "os.system", "subprocess.Popen"]
)
_replaced: list[tuple[object, str, object]] = []
_is_listening = False


def _patch() -> None:
    global _is_listening
    if not _is_listening:  # A hook cannot be removed, so all overlays share it.
        sys.addaudithook(_hear)
        _is_listening = True
    patches = list(_PATCHES)
    # These have taken `open` as they were imported: for tracebacks, and up to Python 3.10.
    if "tokenize" in sys.modules:
        patches.append((sys.modules["tokenize"], "_builtin_open", _OPEN))
    if sys.version_info[:2] == (3, 10) and "pathlib" in sys.modules:
        patches.append((sys.modules["pathlib"]._NormalAccessor, "open", _OPEN))
    for owner, name, replacement in patches:
        _replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)
    _Builtin.is_on = True
    sys.path_hooks.append(_finder_for_deleted_folder)


def _unpatch() -> None:
    _Builtin.is_on = False
    while _replaced:
        setattr(*_replaced.pop())
    with suppress(ValueError):
        sys.path_hooks.remove(_finder_for_deleted_folder)


def _hear(
    event: str,
    args: tuple[Any, ...],
    # Bound here, because the hook is still called after Python has emptied this module.
    events: frozenset[str] = _EVENTS,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    if event in events and not is_finalizing() and _active:
        # An error here would be that of the user's own call, such as open() of a descriptor.
        with suppress(OSError, TypeError, ValueError, AttributeError):
            _active.hear(event, args)


# In a process that a trial has started.


def start_in_program() -> Overlay | None:
    """Start the overlay that the environment asks for, unless this process has it already."""
    text = os.environ.get(TERMS_VARIABLE)
    if not text or vars(sys).get("qdaq_overlay") == text:
        return None
    vars(sys)["qdaq_overlay"] = text
    terms = Terms.parse(text)
    overlay = Overlay(terms, terms.write_note)
    overlay.start()
    import atexit

    atexit.register(overlay.stop)  # What runs later could find this module emptied.
    sys.addaudithook(_MainScript(overlay))
    if os.environ.get(PDB_VARIABLE):
        sys.excepthook = _debug
    startup = read_small(os.path.join(os.path.dirname(terms.notes), STARTUP))
    if startup:
        exec(startup, {"__name__": "_qdaq_startup"})
    return overlay


class _MainScript:
    """An audit hook for the main script, which Python reads in C.

    While the script is as it was frozen, Python runs it. After an edit this runs the copy in its
    place, and exits before Python comes to the live file.
    """

    __cantrace__ = True  # For debuggers.

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "cpython.run_file":
            copy = self._overlay.serve(args[0], runs=True)
            text = read_small(copy) if copy else None
            if text is not None and text != read_small(args[0]):
                self._run(args[0], text)

    def _run(self, path: str, text: bytes) -> NoReturn:
        namespace = vars(sys.modules["__main__"])
        loader = SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        try:
            exec(compile(text, path, "exec", dont_inherit=True), namespace)
        except Exception as error:
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            raise SystemExit(1) from None
        raise SystemExit(0)


def _debug(kind: type[BaseException], error: BaseException, frames: Any) -> None:
    import pdb

    sys.__excepthook__(kind, error, frames)
    pdb.post_mortem(frames)
