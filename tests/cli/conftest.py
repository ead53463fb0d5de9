import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_qdaq.cli.main import main
from tests.processes import Call


@pytest.fixture
def qdaq(capsys, monkeypatch):
    """Run a command that starts no sweep and imports no target, in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def qdaq_process(tmp_path_factory):
    """Run a command in a process of its own; return its exit status and its output."""

    def run(*arguments, entry=main):
        output = tmp_path_factory.mktemp("output") / "output"
        status = Call(entry, [str(argument) for argument in arguments], output=output).result()
        return status, output.read_text()

    return run


@pytest.fixture
def write():
    def write(path, *lines):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text("\n".join([*lines, ""]), encoding="utf-8")

    return write
