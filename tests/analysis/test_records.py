import csv
import json
import math
import sys
from pathlib import Path

import pytest

from lightning_qdaq import QdaqError
from tests.analysis.samples import results, trial


def csv_rows(sweep):
    with sweep.to_csv("trials.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_data_frame_has_a_row_per_trial_with_its_values_unchanged():
    frame = results(
        trial({"lr": 0.1, "net": dict}, 0, 0.5, metrics={"acc": 0.4, "parts": [1, 2]}, slot=[1]),
        trial({"lr": 0.2, "net": "=x"}, 1, status="failed", error="boom"),
    ).to_pandas()
    assert frame["lr"].tolist() == [0.1, 0.2]
    assert frame["net"].tolist() == [dict, "=x"]
    assert frame["status"].tolist() == ["completed", "failed"]
    assert frame.loc[0, ["score", "acc", "parts", "slot"]].tolist() == [0.5, 0.4, [1, 2], "GPU 1"]
    assert math.isnan(frame["score"][1])


def test_no_column_hides_another():
    params = {"lr": 1, "status": "mine", "error": 2, "metrics.lr": 3}
    (row,) = csv_rows(results(trial(params, metrics={"lr": 4, "score": 5})))
    names = ["lr", "params.status", "params.error", "metrics.lr", "metrics.metrics.lr"]
    assert [row[name] for name in names] == ["1", "mine", "2", "3", "4"]
    assert (row["status"], row["score"], row["metrics.score"]) == ("completed", "", "5")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", "  =1", "\n=1"])
def test_no_text_in_a_csv_file_is_a_formula(text):
    params = {text: Path(text)}
    (row,) = csv_rows(results(trial(params, metrics={"note": text}, error=text)))
    assert row[f"'{text}"] == row["note"] == row["error"] == f"'{text}"


def test_numbers_and_ordinary_text_survive_a_csv_file():
    params = {"shift": -1.5, "lr": 1 / 3, "note": 'a,"b"\né', "net": dict, "odd": "\x1b\udc80"}
    (row,) = csv_rows(results(trial(params)))
    assert [row[n] for n in params] == ["-1.5", repr(1 / 3), 'a,"b"\né', "dict", r"\x1b\udc80"]


def test_without_pandas_only_the_data_frame_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    sweep = results(trial({"lr": 0.1}))
    assert csv_rows(sweep)[0]["lr"] == "0.1"
    with pytest.raises(QdaqError, match="pip install pandas"):
        sweep.to_pandas()


def test_json_is_strict():
    history = [{"loss": math.inf, "parts": {1: [math.nan]}}]
    sweep = results(trial({"net": dict, "sizes": (1, 2)}, 0, 1.0, history=history, dir=Path("d")))
    data = json.loads(json.dumps(sweep.to_dict(), allow_nan=False))
    assert data["trials"][0]["history"] == [{"loss": None, "parts": {"1": [None]}}]
    assert data["trials"][0]["dir"] == "d"
    params = {"net": "dict", "sizes": [1, 2]}
    expected = {"params": params, "mean": 1.0, "std": None, "n": 1, "expected": 1, "mixed": False}
    assert data["summary"][0].items() >= (expected | {"interval": [None, None]}).items()
    assert (data["warnings"], data["confirmation"]) == ([], None)


def test_peak_memory_has_a_column_that_gives_way_to_a_metric_of_that_name():
    sweep = results(trial({}, peak_memory=2**30))
    assert csv_rows(sweep)[0]["peak_memory"] == "1073741824"
    assert sweep.to_dict()["trials"][0]["peak_memory"] == 2**30
    frame = results(trial({}, peak_memory=2**30, metrics={"peak_memory": 3})).to_pandas()
    assert frame.loc[0, ["peak_memory", "trial.peak_memory"]].tolist() == [3, 2**30]


def test_huge_numbers_and_file_names_that_are_not_utf8_break_no_table():
    odd = "caf\udce9"
    sweep = results(
        *(trial({odd: odd, "p": Path(odd)}, s, s, metrics={"m": 10**400}) for s in (0.0, 1.0)),
        trial({odd: 10**400}, 0, 1e308, metrics={"m": 0.5}, error=odd),
        trial({odd: 10**400}, 1, -1e308),
    )
    summary = sweep.summary(["m", "score"])
    assert sweep.to_pandas()["m"][0] == 10**400
    assert summary.to_pandas()[r"caf\udce9"].tolist() == [10**400, r"caf\udce9"]
    assert csv_rows(sweep)[0][r"caf\udce9"] == r"caf\udce9"
    texts = [summary, summary.to_latex(percent=True), summary.to_csv(), sweep.compare()]
    assert all(r"udce9" in str(text).encode().decode() for text in texts)
    json.dumps(sweep.to_dict(["m", "score"]), allow_nan=False)
    sweep.save_html("report.html")
