import json
from pathlib import Path

import pytest

from lightning_qdaq import Command
from lightning_qdaq.command.metrics.labels import named
from lightning_qdaq.command.metrics.metrics_file import parse_metrics
from lightning_qdaq.objective import Objective
from tests.sweeping import statuses, sweep

ROWS = [{"epoch": 0, "acc": 0.5}, {"epoch": 1, "acc": 0.75}]
MONITOR = {"monitor": "acc", "mode": "max", "on_failure": "continue"}


def read(name, content, doubt=pytest.fail, monitor="acc", score=None):
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    data = content if isinstance(content, bytes) else content.encode()
    return named(parse_metrics(Path(name), data, monitor, doubt), Objective(monitor, "max", score))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"epoch": 0, "acc": 0.5, "ok": true}, {"epoch": 1, "acc": "0.75"}]'),
        ("a.json", '{"epoch": [0, 1], "acc": [0.5, 0.75]}'),
        ("a.json", '{"epoch": {"0": 0, "1": 1}, "acc": {"0": 0.5, "1": 0.75}}'),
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
    ("content", "rows"),
    [
        ({"acc": [0.5, None, 1], "best": 1, "lr": []}, [{"acc": 0.5}, {"acc": 1}, {"best": 1}]),
        ({"model": "a", "history": {"acc": [1, 2]}}, [{"history/acc": 1}, {"history/acc": 2}]),
        ({"train": {"acc": [2]}, "val": {"acc": [1]}}, [{"train/acc": 2, "val/acc": 1}]),
        ({"epoch": 2, "acc": [5]}, [{"acc": 5}, {"epoch": 2}]),
        ([{"epoch": 0, "acc": 5, "ious": [1, 2]}], [{"epoch": 0, "acc": 5}]),
    ],
)
def test_a_history_is_found_beside_numbers_and_one_level_down(content, rows):
    assert read("a.json", content) == rows


def test_an_epoch_is_not_matched_to_the_iteration_of_its_number():
    lists = {"epoch": [0], "acc": [9], "loss": [3, 2]}
    assert read("a.json", lists) == [{"loss": 3}, {"loss": 2}, {"epoch": 0, "acc": 9}]
    mmengine = [{"epoch": 1, "step": step, "loss": 3} for step in (1, 2)] + [{"step": 1, "acc": 9}]
    assert read("scalars.json", mmengine)[-1] == {"epoch": 1, "acc": 9}


TRAIN, VAL = {"epoch": 1, "acc": 9}, {"epoch": 1, "acc": 5}


@pytest.mark.parametrize(
    ("name", "content", "first", "second"),
    [
        ("a.json", {"train": [TRAIN], "val": [VAL]}, "train", "val"),
        ("a.json", [{"mode": "train", **TRAIN}, {"mode": "val", **VAL}], "train", "val"),
        ("a.json", {"set": ["train", "val"], "epoch": [1, 1], "acc": [9, 5]}, "train", "val"),
        ("a.csv", "phase,epoch,acc\nTrain,1,9\nVal,1,5\n", "train", "val"),
        ("a.json", [{"is_train": True, **TRAIN}, {"is_train": False, **VAL}], "train", "val"),
        ("a.csv", "class,epoch,acc\ncat,1,9\ndog,1,5\n", "cat", "dog"),
        ("a.csv", "fold,split,epoch,acc\n0,val,1,9\n1,val,1,5\n", "fold_0", "fold_1"),
        ("a.json", {"folds": [{"log": [TRAIN]}, {"log": [VAL]}]}, "fold_0", "fold_1"),
        ("a.json", {"per_class": [TRAIN, VAL]}, "class_0", "class_1"),
    ],
)
def test_a_name_means_one_quantity(name, content, first, second):
    rows = [{k: v for k, v in row.items() if k != "fold"} for row in read(name, content)]
    assert rows == [{"epoch": 1, f"{first}/acc": 9}, {"epoch": 1, f"{second}/acc": 5}]


def test_a_label_changes_no_name_that_is_clear_without_it():
    text = "mode,time,loss,val_loss,acc\ntrain,noon,1,,\nval,night,,2,3\n"
    assert read("a.csv", text) == [{"train/loss": 1}, {"val_loss": 2, "acc": 3}]
    assert read("a.json", {"split": "val", "acc": 1}) == [{"acc": 1}]
    assert read("a.json", {"split": "val", "acc": 1}, monitor="val/acc") == [{"val/acc": 1}]


def test_folds_are_averaged_on_request_and_never_pass_for_epochs():
    rows = read("a.csv", "fold,acc\n0,9\n1,5\n", score="mean")
    assert rows == [{"fold": 0, "acc": 9}, {"fold": 1, "acc": 5}]
    with pytest.raises(ValueError, match="for each fold or class"):
        read("a.json", {"fold_acc": [9, 5]}, monitor="fold_acc")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"acc": 1}\n{"acc": ', "line 2"),
        ("a.json", '{"acc": "93%"}', "'acc' is \"93%\""),
        ("a.json", '{"acc": [0.5, "high"]}', "'acc' is \"high\""),
        ("a.json", '{"acc": 1}'.encode("utf-16"), "not UTF-8"),
        ("a.csv", "epoch,acc\n0,0,5\n", "line 2 has 3 cells"),
        ("a.csv", 'epoch,acc\n0,"1,234"\n', "line 2 has '1,234' for 'acc'"),
        ("a.csv", "0,0.5\n1,0.7\n", "should name the columns"),
        ("a.csv", "acc,acc\n1,2\n", "two columns named 'acc'"),
    ],
)
def test_a_malformed_file_is_refused_with_the_cause(name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content)


def test_a_trials_file_is_reported_and_a_missing_one_is_named():
    Path("job.sh").write_text('[ $1 = 0 ] || echo "{\\"acc\\": $1}" > "$2/eval.json"')
    command = Command("sh job.sh {x} {dir}", metrics_file="{dir}/eval.json")
    missing, found, bad, empty = sweep(command, {"x": [0, 2, "}", "null"]}, **MONITOR)
    assert f"{bad.dir}/eval.json is malformed" in bad.error
    assert f"{empty.dir}/eval.json holds no named number" in empty.error
    assert f"did not write its metrics_file, {missing.dir}/eval.json" in missing.error
    assert found.score == 2


def test_a_pattern_that_matches_nothing_fails_the_trial_by_its_name():
    (trial,) = sweep(Command("true", metrics_file="{dir}/results*.csv"), **MONITOR)
    assert f"did not write its metrics_file, {trial.dir}/results*.csv" in trial.error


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
