import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, setup_logging
from tests.helpers.logging_state import restored_logging  # noqa: F401

pytestmark = pytest.mark.usefixtures("restored_logging")

SCRIPT = """
import logging, sys, threading, warnings
from lightning_qdaq import setup_logging

logging.basicConfig(filename="log.txt")
logging.captureWarnings(sys.argv[1] == "captured")
setup_logging()
setup_logging()

# What importing Lightning does at this point.
library = logging.getLogger("lightning")
library.addHandler(logging.StreamHandler())
library.getChild("pytorch").info("library-%d", 1)
library.getChild("pytorch").info("library-%d", 2)

warnings.warn("a-" + "warning")
thread = threading.Thread(target=lambda: int("in-a-" + "thread"))
thread.start()
thread.join()
raise RuntimeError("the-" + "end")
"""


@pytest.mark.parametrize("mode", ["plain", "captured"])
def test_a_script_logs_libraries_warnings_and_uncaught_exceptions_once(mode):
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py", mode], capture_output=True, text=True)
    assert done.returncode == 1
    for text in (done.stdout + done.stderr, Path("log.txt").read_text()):
        for line in ("library-1", "library-2", "a-warning", "in-a-thread", "the-end"):
            assert text.count(line) == 1, line
    assert "library-2" in done.stdout


def test_a_second_call_keeps_the_log_and_doubles_nothing(capsys):
    Path("log.txt").write_text("an older run\n")
    for _ in range(2):
        setup_logging()
    logging.getLogger("user").info("café ☃")
    text = Path("log.txt").read_text(encoding="utf-8")
    assert text.startswith("an older run\n")
    assert text.count("café ☃") == capsys.readouterr().out.count("café ☃") == 1


def test_another_file_and_level_take_the_place_of_the_first():
    setup_logging("first.txt", "debug")
    logging.debug("one")
    setup_logging(Path("new/folder/second.txt"), logging.WARNING)
    logging.getLogger("lightning.pytorch").info("two")
    logging.getLogger("lightning.pytorch").warning("three")
    assert Path("first.txt").read_text().split()[2:] == ["DEBUG", "one"]
    assert Path("new/folder/second.txt").read_text().split()[2:] == ["WARNING", "three"]


def test_the_users_other_handlers_stay(caplog):
    setup_logging()
    logging.info("kept")
    assert caplog.messages == ["kept"]


def test_the_log_stays_put_when_the_working_directory_changes(tmp_path):
    setup_logging()
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    logging.info("here")
    assert "here" in (tmp_path / "log.txt").read_text()


def test_a_deleted_folder_does_not_break_later_lines(capsys):
    setup_logging("gone/log.txt")
    shutil.rmtree("gone")
    logging.info("still printed")
    printed = capsys.readouterr()
    assert ("still printed" in printed.out, printed.err) == (True, "")


def test_a_bad_level_or_file_is_refused_and_the_log_goes_on():
    setup_logging()
    with pytest.raises(ArgumentError, match="'LOUD'"):
        setup_logging(level="LOUD")
    with pytest.raises(ArgumentError, match="cannot be written"):
        setup_logging("log.txt/below")
    logging.info("after")
    assert "after" in Path("log.txt").read_text()
