import subprocess
import sys
from pathlib import Path

import pytest

from lightning_qdaq.cli.wording import in_command_terms

QDAQ = f"{sys.executable} -m lightning_qdaq"


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("Pass on_change='rerun' or 'warn'.", "Pass `on_change: rerun` or `on_change: warn`."),
        ("Pass threads=2, or another out.", "Pass `threads: 2`, or another --out."),
        ("Traceback (most recent call last):\n  f(mode='a')",) * 2,
        ("exited: train.py --threads=2 model.mode='a'",) * 2,
    ],
)
def test_hints_are_in_the_sweep_files_terms_and_users_text_is_left_alone(python, shell):
    assert in_command_terms(python) == shell


def test_a_warning_is_one_plain_line():
    for version in ("true", "true again"):
        Path("s.yaml").write_text(
            f"command: '{version}'\ndevices: [cpu]\nout: out\nprogress: false\non_change: warn"
        )
        said = subprocess.run(f"{QDAQ} run s.yaml", shell=True, capture_output=True, text=True)
    warning = said.stderr.splitlines()[0]
    assert warning.startswith("qdaq: warning: The code has changed")
    assert "`on_change: rerun`" in warning
    assert ".py:" not in said.stderr


@pytest.mark.parametrize("shell", ["{} >&-", "{} 2>&- <&-", "ulimit -n 12; {}"])
def test_closed_streams_and_few_descriptors_give_no_traceback(shell):
    Path("s.yaml").write_text(
        "command: 'true'\nseeds: [0, 1, 2]\ndevices: [cpu, cpu, cpu]\nout: out"
    )
    said = subprocess.run(shell.format(f"{QDAQ} run s.yaml"), shell=True, capture_output=True)
    assert b"Traceback" not in said.stderr
    assert said.returncode == 0 or ("ulimit" in shell and b"Too many open files" in said.stderr)
