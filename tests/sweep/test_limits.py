"""Absurd options get a quick refusal, and secrets stay out of what is shared."""

import sys
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, Command, run_sweep
from tests.sweeping import sweep

DEEP = []
for _ in range(300):
    DEEP = [DEEP]


@pytest.mark.parametrize(
    "options",
    [
        {"trials_per_device": 10**9},
        {"threads": 10**9},
        {"confirm": 10**9},
        {"timeout": 10**400},
        {"devices": range(10**12)},
        {"devices": [range(10**30)]},
        {"grid": {"x": range(10**30)}},
        {"grid": {"x": [DEEP]}},
        {"monitor": "m" * 10**6},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_absurd_option_is_refused_before_anything_is_written(options):
    with pytest.raises(ArgumentError, match=r"limit|positive number|too deeply"):
        run_sweep(print, **{"out": "out", "mode": "min", "devices": ["cpu"], **options})
    assert not Path("out").exists()


def test_no_secret_of_a_command_reaches_the_report_the_table_or_the_journal():
    secrets = [f"{place}-{n}0123456789" for n, place in enumerate(["argument", "variable", "grid"])]
    script = "import os, sys; print(sys.argv, os.environ['HF_TOKEN']); sys.exit(3)"
    arguments = ["--api-key", secrets[0], "--hub_token={hub_token}", "--max_tokens=512"]
    command = Command([sys.executable, "-c", script, *arguments], env={"HF_TOKEN": secrets[1]})
    results = sweep(command, {"hub_token": secrets[2]}, on_failure="continue")
    shared = [results.save_html("report.html"), results.to_csv("trials.csv"), "out/journal.jsonl"]
    text = "".join(Path(path).read_text() for path in shared)
    assert [secret for secret in secrets if secret in text] == []
    assert "--max_tokens=512" in results[0].error
