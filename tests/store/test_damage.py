"""An absurd value in a journal costs its line, and a secret never gets there."""

import json
import math
import warnings
from pathlib import Path

import pytest

from lightning_qdaq import load_results
from lightning_qdaq.store import codec
from lightning_qdaq.store.events import Doubt, Outcome, PeakMemory, Phases, Report, Resumed, Weights
from lightning_qdaq.store.exchange import handover
from lightning_qdaq.store.journal import read_events
from tests.sweep.fakes import FakeRunner, simulate

JOURNAL = Path("out/journal.jsonl")
DEEP = json.loads("[" * 400 + "]" * 400)
ABSURD = [10**9, 10**400, -1, math.nan, "\0", None, {"x": DEEP}, {"x": {}}]


def script(attempt):
    yield Resumed(0)
    yield Report(0, {"loss": attempt.params["x"], "epoch": 0, "step": 1}, source="fit 1")
    yield from [Phases({"forward": 1.0}), PeakMemory(100), Weights("best.ckpt", 0), Doubt("Hm.")]
    return Outcome("completed")


def test_no_value_in_any_field_costs_more_than_its_line():
    simulate(FakeRunner(script), {"x": [1, 2]}, monitor="loss", mode="min")
    header, *lines = JOURNAL.read_text().splitlines()
    first_of_kind = {json.loads(line)["event"]: n for n, line in reversed(list(enumerate(lines)))}
    warnings.simplefilter("ignore")
    for number in first_of_kind.values():
        event = json.loads(lines[number])
        for key in event:
            for value in ABSURD:
                damaged = [*lines[:number], json.dumps(event | {key: value}), *lines[number + 1 :]]
                JOURNAL.write_text("\n".join([header, *damaged, ""]))
                results = load_results("out")
                assert results[-1].history[0]["loss"] == 2, (event["event"], key, value)
                assert "x" in str(results.summary()) + str(results.time_report())


def test_the_gaps_in_all_histories_together_have_a_limit():
    simulate(FakeRunner(script), {"x": [1, 2]}, monitor="loss", mode="min")
    JOURNAL.write_text(
        JOURNAL.read_text().replace('"index":0,"metrics"', '"index":900000,"metrics"')
    )
    assert sum(isinstance(event, int) for event in read_events(JOURNAL)) == 1


def test_a_damaged_key_does_not_pass_for_a_field_that_is_left_out():
    with pytest.raises(ValueError, match="other fields"):
        codec.build(Outcome, {"status": "completed", "scoXe": 1.0})


def test_numbers_that_json_lacks_come_back_and_nothing_else_becomes_one():
    value = {"a": [math.inf, -math.inf], "b": {"$float": 1.5}, "c": {"$float": "1"}}
    assert codec.decode(codec.encode(value)) == value


def test_a_handover_opens_as_it_is_written_now_and_as_older_formats_wrote_it():
    progress = [Resumed(2), Report(2, {"loss": math.inf}), PeakMemory(5), Doubt("Hm.")]
    handover.save(Path(), 1, progress, Outcome("completed", 1.5))
    assert handover.load(Path(), 1)[:2] == (progress, Outcome("completed", 1.5))
    Path("unrecorded-2.json").write_text(
        '{"progress": [["Resumed", {"count": 2}], ["Report", {"index": 2, "metrics": {"loss": '
        'Infinity}, "awaits_verdict": false}], ["PeakMemory", {"bytes": 5}], ["Doubt", {"text": '
        '"Hm."}]], "status": "completed", "score": 1.5, "error": null}'
    )
    assert handover.load(Path(), 2)[:2] == (progress, Outcome("completed", 1.5))


def test_secrets_in_parameters_and_errors_reach_neither_the_folder_nor_its_names():
    def fails(attempt):
        yield Doubt("It ran with --password hunter22.")
        return Outcome("failed", error=f"train --hub_token={attempt.params['hub_token']} failed")

    grid = {"hub_token": ["first-secret", "other-secret"], "db": {"password": "hunter22"}}
    results = simulate(FakeRunner(fails), grid, on_failure="continue")
    assert [trial.error for trial in results] == ["train --hub_token=*** failed"] * 2
    stored = JOURNAL.read_text() + str(list(Path("out").rglob("*")))
    assert "-secret" not in stored
    assert len(results.summary()) == 2
    assert "hunter22" not in stored
