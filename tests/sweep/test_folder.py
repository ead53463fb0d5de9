"""Folders that are old, new, torn or not ours."""

import resource
import shutil
from pathlib import Path

import pytest
import torch

from lightning_qdaq import FolderError, load_results
from lightning_qdaq.store.events import Outcome, Report
from lightning_qdaq.store.folder import SweepFolder
from tests.processes import Call
from tests.sweep.fakes import COMPLETED, FakeRunner, ending, simulate
from tests.sweeping import statuses, sweep

GRID = {"x": [1, 2, 3]}
JOURNAL = Path("out/journal.jsonl")


def double(trial):
    trial.report(step=0, loss=2 * trial.params["x"])
    return 2 * trial.params["x"]


def test_a_folder_of_format_1_opens_whole_and_goes_on():
    shutil.copytree(Path(__file__).with_name("format-1"), "out")
    done, failed, left = results = load_results("out")
    assert (results.monitor, results.mode) == ("loss", "min")
    assert statuses(results) == ["completed", "failed", "interrupted"]
    assert done.params == {"x": 1, "layer": "ReLU", "data": Path("data"), "size": (3, 3)}
    assert repr(done.history) == "[{'step': 0, 'loss': nan}, {'step': 1, 'loss': 0.5}]"
    assert (done.score, done.attempts, done.slot, done.seconds) == (0.5, 2, [3], 7.0)
    assert done.phases == {"data": 1.0, "forward": 2.0}
    assert done.checkpoint == done.dir / "checkpoints/mine.ckpt"
    assert failed.error == "The trial was killed by SIGKILL."
    assert left.history == [{"step": 0, "loss": 2.0}]

    constants = {"layer": torch.nn.ReLU, "data": Path("data"), "size": [(3, 3)]}
    again = sweep(double, GRID | constants, monitor="loss", on_change="accept")
    assert [(r.score, r.attempts) for r in again] == [(0.5, 2), (4, 2), (6, 2)]


def test_a_journal_torn_anywhere_opens_with_all_that_came_before():
    sweep(double, GRID, devices=["cpu"])
    whole = JOURNAL.read_bytes()
    edges = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    sizes = {
        *range(edges[0]),
        *range(0, len(whole), 23),
        *(e + d for e in edges for d in (-1, 0, 1)),
    }
    for size in sorted(sizes):
        JOURNAL.write_bytes(whole[:size])
        ends = whole[: whole.rfind(b"\n", 0, size) + 1].count(b'"event":"end"')
        assert statuses(load_results("out")).count("completed") == ends
    JOURNAL.write_bytes(whole[: whole.rindex(b'"event":"end"')])
    assert [(r.score, r.attempts) for r in sweep(double, GRID)] == [(2, 1), (4, 1), (6, 2)]
    assert statuses(load_results("out")) == ["completed"] * 3


def test_a_damaged_line_is_named_and_the_rest_opens():
    sweep(double, GRID, devices=["cpu"])
    JOURNAL.write_bytes(JOURNAL.read_bytes().replace(b'{"event":"report"', b"\0\xff", 1))
    with pytest.warns(UserWarning, match=r"Line \d+ of"):
        assert [r.score for r in load_results("out")] == [2, 4, 6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"journal":"lightning-qdaq","format":4}\n{"torn', "format version 4"),
        ("my diary\nwith no end", "not the journal of a sweep"),
    ],
)
def test_a_newer_or_foreign_journal_is_refused_and_left_alone(content, message):
    JOURNAL.parent.mkdir()
    JOURNAL.write_text(content)
    for attempt in (lambda: load_results("out"), lambda: sweep(double, GRID)):
        with pytest.raises(FolderError, match=message):
            attempt()
    assert JOURNAL.read_text() == content


def test_a_folder_with_no_sweep_is_named():
    with pytest.raises(FolderError, match="nowhere holds no sweep"):
        load_results("nowhere")


@pytest.mark.filterwarnings("ignore:Line")
def test_any_one_damaged_line_loses_only_its_own_fact():
    def script(attempt):
        yield Report(0, {"loss": 1.0})
        return Outcome("completed", 2.0 * attempt.params["x"])

    simulate(FakeRunner(script), GRID)
    lines = JOURNAL.read_bytes().splitlines(keepends=True)
    for index, line in enumerate(lines):
        JOURNAL.write_bytes(b"".join([*lines[:index], b"\0" + line[1:], *lines[index + 1 :]]))
        loaded, is_end = load_results("out"), b'"event":"end"' in line
        lacks_one = is_end or b'"event":"trial"' in line
        assert statuses(loaded).count("completed") == 3 - lacks_one
        assert any(f"Line {index + 1} of" in warning for warning in loaded.warnings)
        results = simulate(runner := FakeRunner(script), GRID)
        assert sorted(trial.score for trial in results) == [2, 4, 6]
        assert len(runner.attempts) == is_end


def test_reading_leaves_format_1_as_it_is_and_going_on_makes_it_format_3():
    shutil.copytree(Path(__file__).with_name("format-1"), "out")
    header, rest = JOURNAL.read_bytes().split(b"\n", 1)
    load_results("out")
    assert JOURNAL.read_bytes() == header + b"\n" + rest
    SweepFolder(Path("out")).close()
    assert JOURNAL.read_bytes().startswith(header.replace(b"1", b"3") + b"\n" + rest)


@pytest.mark.parametrize("word", ['"mode":"min"', '"status":"completed"'])
def test_a_garbled_word_is_damage_although_the_line_is_still_json(word):
    simulate(FakeRunner(lambda attempt: ending(COMPLETED)))
    journal = Path("out/journal.jsonl")
    journal.write_text(journal.read_text().replace(word, f'{word[:-2]}_"'))
    with pytest.warns(UserWarning, match="is damaged"):
        assert len(load_results("out")) == 1


def test_a_journal_that_cannot_grow_keeps_its_whole_lines_and_the_same_call_goes_on():
    def limited():
        def script(attempt):
            if attempt.params["x"] == 2:
                limit = JOURNAL.stat().st_size + 9, resource.RLIM_INFINITY
                resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            return ending(COMPLETED)

        simulate(FakeRunner(script), GRID)

    with pytest.raises(FolderError, match=r"Cannot write .*journal.jsonl: File too large"):
        Call(limited).result()
    assert JOURNAL.read_text().endswith("\n")
    results = simulate(runner := FakeRunner(lambda attempt: ending(COMPLETED)), GRID)
    assert (statuses(results), results.warnings) == (["completed"] * 3, [])
    assert [attempt.params["x"] for attempt in runner.attempts] == [2, 3]


def test_a_folder_that_cannot_be_created_is_named():
    Path("file").touch()
    with pytest.raises(FolderError, match=r"Cannot create file/out: .* Pass another out"):
        SweepFolder(Path("file/out"))
