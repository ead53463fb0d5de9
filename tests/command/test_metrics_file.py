from pathlib import Path

import pytest

from lightning_qdaq import Command
from lightning_qdaq.command.metrics_file import read_metrics
from lightning_qdaq.errors import TrialFailure
from tests.sweeping import statuses, sweep

ROWS = [{"epoch": 0, "acc": 0.5}, {"epoch": 1, "acc": 0.75}]
MONITOR = {"monitor": "acc", "mode": "max", "on_failure": "continue"}


def read(name, content, doubt=pytest.fail):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_metrics(Path(name), "acc", doubt)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"epoch": 0, "acc": 0.5, "ok": true}, {"epoch": 1, "acc": "0.75"}]'),
        ("a.json", '{"epoch": [0, 1], "acc": [0.5, 0.75]}'),
        ("a.json", '{"log": [{"epoch": 0, "acc": 0.5}, {"epoch": 1, "acc": 0.75}], "name": "a"}'),
        ("log.txt", '\ufeff{"epoch": 0, "acc": 0.5}\r\n\r\n{"epoch": 1, "acc": 0.75, "b": null}'),
        ("a.csv", '\ufeffepoch, acc, note\r\n0, 0.5,\r\n\r\nepoch,acc,note\r\n1,0.75,"a; b"\r\n'),
        ("a.csv", "epoch,acc,note\n0,0.5,a\tb\n1,0.75,&amp;\n"),
        ("a.csv", "Results;\n\nepoch;acc\n0;0,5\n1;0,75\n"),
        ("a.tsv", "# run 1\n\tepoch\tacc\tloss\n0\t0\t0.5\tNA\n1\t1\t0.75\t\n"),
    ],
)
def test_each_form_gives_the_same_reports(name, text):
    assert read(name, text) == ROWS


@pytest.mark.parametrize("text", ['acc,n\n0.5,"12,000"\n', "acc;n\n0,5;12.000\n", "acc,n\n.5,3%\n"])
def test_an_ambiguous_number_is_left_out_with_a_warning(text):
    doubts = []
    assert read("a.csv", text, doubts.append) == [{"acc": 0.5}]
    assert ["Values of 'n'" in doubt for doubt in doubts] == [True]


def test_nested_numbers_are_named_by_their_path():
    text = '{"val": {"acc": 1}, "per_class": [1, 2], "loss": 2}'
    assert read("a.json", text) == [{"val/acc": 1, "loss": 2}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"acc": 1}\n{"acc": ', "malformed: .*line 2"),
        ("a.json", '{"acc": "93%"}', "'acc' is \"93%\""),
        ("a.json", "", "holds no named number"),
        ("a.json", '{"acc": 1}'.encode("utf-16"), "not UTF-8"),
        ("a.csv", "epoch,acc\n0,0,5\n", "line 2 has 3 cells"),
        ("a.csv", 'epoch,acc\n0,"1,234"\n', "line 2 has '1,234' for 'acc'"),
        ("a.csv", "0,0.5\n1,0.7\n", "should name the columns"),
        ("a.csv", "acc,acc\n1,2\n", "two columns named 'acc'"),
    ],
)
def test_a_malformed_file_is_named_with_the_cause(name, content, message):
    with pytest.raises(TrialFailure, match=f"{name} .*{message}"):
        read(name, content)


def test_a_trials_file_is_reported_and_a_missing_one_is_named():
    Path("job.sh").write_text('[ $1 = 0 ] || echo "{\\"acc\\": $1}" > "$2/eval.json"')
    command = Command("sh job.sh {x} {dir}", metrics_file="{dir}/eval.json")
    missing, found = sweep(command, {"x": [0, 2]}, **MONITOR)
    assert f"did not write its metrics_file, {missing.dir}/eval.json" in missing.error
    assert found.score == 2


def test_no_trial_gets_the_numbers_of_another():
    shells = ["printf 'acc\\n1\\n' > m.csv"] * 2 + ["true", "echo 2 >> m.csv"]
    grid = {"code": [f"{text} # {n}" for n, text in enumerate(shells)]}
    results = sweep(Command("sh -c {code}", metrics_file="m.csv"), grid, devices=["cpu"], **MONITOR)
    assert statuses(results) == ["completed", "completed", "failed", "failed"]
    assert "older than the trial" in results[2].error
    assert "rows from before the trial" in results[3].error


def test_trials_that_run_at_once_cannot_share_a_file():
    text = "until grep -q 'Another running' out/journal.jsonl; do sleep 0.02; done"
    Path("job.sh").write_text(f"{text}; printf 'acc\\n1\\n' > m.csv")
    results = sweep(Command("sh job.sh", metrics_file="m.csv"), seeds=[0, 1], **MONITOR)
    assert sorted(statuses(results)) == ["completed", "failed"]


@pytest.mark.parametrize(
    ("code", "error"),
    [("true", "older than the trial"), ("echo 2 >> $0", "rows from before the trial")],
)
def test_a_retry_does_not_take_an_earlier_sweeps_numbers_either(code, error):
    Path("m-0.csv").write_text("acc\n9\n")
    command = Command(["sh", "-c", code, "m-{seed}.csv"], metrics_file="m-{seed}.csv")
    (result,) = sweep(command, retries=1, **MONITOR)
    assert (result.status, result.attempts, error in result.error) == ("failed", 2, True)


def test_a_retry_keeps_what_the_attempt_before_has_written():
    Path("m-0.csv").write_text("acc\n9\n")
    code = "[ {attempt} = 2 ] || { printf 'acc\\n1\\n' > m-0.csv; exit 1; }"
    command = Command(["sh", "-c", code], metrics_file="m-{seed}.csv")
    assert sweep(command, retries=1, **MONITOR)[0].score == 1
