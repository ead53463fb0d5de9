"""A sweep leaves the files that it did not write as they were, or refuses their folder."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st

from lightning_qdaq import Command, FolderError, run_sweep
from lightning_qdaq.cli.main import main

NAMES = """
    launcher.json launcher.lock launcher.log trials.lock journal.jsonl hydra-jobs.json
    answer-llama-3-8b.json request-2024-01-15.json .launcher.json..1.draft best.ckpt report.html
    trials/last.ckpt trials/x_1/checkpoints/last.ckpt checkpoints/last.ckpt jobs/ticket.json
    jobs/a.1/ticket.json replaced/0-1 evaluations/test/notes code/train.py output.log
"""
CONTENTS = [b"", b"{}", b'{"format": 1}\n{"a"', b'{"token": "mine"}\n', b"process 1\n", b"\xff\n"]
COMMAND = Command(
    ["sh", "-c", 'touch "$0"/model.ckpt; echo loss {x}', "{dir}"], scrape={"loss": r"loss (\S+)"}
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "keep": st.integers(0, 1),
        "on_change": st.just("rerun"),
        "race": st.just(True),
        "confirm": st.just(1),
    },
)


def sweep(**options):
    options |= {"monitor": "loss", "mode": "min", "devices": ["cpu"], "progress": False}
    return run_sweep(COMMAND, {"x": [1, 2]}, seeds=[0, 1], out="out", backend="inline", **options)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@example(dict.fromkeys(NAMES.split()[6:], b"{}") | {"launcher.lock": b""}, {"keep": 0})
@given(st.dictionaries(st.sampled_from(NAMES.split()), st.sampled_from(CONTENTS)), OPTIONS)
def test_the_users_files_stay_as_they_were(files, options):
    shutil.rmtree("out", ignore_errors=True)
    for name, content in files.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(content)
    with suppress(FolderError):
        sweep(**options)
    main(["clean", "out", "--keep", "0"])
    assert {name: Path("out", name).read_bytes() for name in files} == files


@pytest.mark.parametrize("content", CONTENTS[1:])
@pytest.mark.parametrize("name", ["launcher.json", "launcher.lock", "journal.jsonl"])
def test_a_folder_with_a_foreign_file_of_our_names_is_refused_each_time(name, content):
    os.mkdir("out")
    Path("out", name).write_bytes(content)
    for _ in range(2):
        with pytest.raises(FolderError, match=name):
            sweep()
    assert Path("out", name).read_bytes() == content


def test_awkward_names_alone_are_no_reason_to_refuse():
    os.mkdir("out")
    Path("out/answer-llama-3-8b.json").write_text("{}")
    assert sweep().best_params == {"x": 1}
