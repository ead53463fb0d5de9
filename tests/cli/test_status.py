import itertools
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_qdaq import load_results, run_sweep
from tests.analysis.samples import Folder
from tests.processes import Call, in_process, wait_until


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    def train(trial):
        if trial.params["x"] == "bad\x1b[2J":
            raise ValueError(f"no good: {trial.params['x']}")
        trial.report(epoch=0, acc=0.25)
        trial.report(epoch=1, acc=0.5 + trial.seed / 10, loss=math.inf)

    out = tmp_path_factory.mktemp("finished")
    options = {"monitor": "acc", "mode": "max", "on_failure": "continue", "progress": False}
    grid = {"x": ["good", "bad\x1b[2J"]}
    in_process(run_sweep, train, grid, seeds=[0, 1], devices=["cpu"], out=out, **options)
    return out


@pytest.fixture
def folder(finished):
    return shutil.copytree(finished, Path("runs"))


def test_status_shows_trials_failures_and_the_ranking(qdaq, folder):
    result = qdaq("status", folder)
    assert result.status == 0
    assert result.out.startswith("runs: 2 completed, 2 failed\n")
    assert "2 trials failed: ValueError: no good: bad\n" in result.out
    assert "0.5500 ± 0.0707" in result.out
    assert "\x1b" not in result.out


def test_status_as_json_has_null_for_what_is_not_finite(qdaq, folder):
    data = json.loads(qdaq("status", folder, "--json").out, parse_constant=pytest.fail)
    assert [t["status"] for t in data["trials"]] == ["completed"] * 2 + ["failed"] * 2
    assert data["trials"][0]["metrics"]["loss"] is None
    assert [(row["mean"], row["n"]) for row in data["summary"]] == [(0.55, 2), (None, 0)]


def test_status_shows_another_metric(qdaq, folder):
    assert " inf " in qdaq("status", folder, "--metric", "loss").out
    assert qdaq("status", folder, "--metric", "lost").status == 2


def test_a_long_list_of_trials_keeps_the_failed_ones(qdaq, folder, monkeypatch):
    monkeypatch.setattr("lightning_qdaq.cli.commands.status.SHOWN_ROWS", 2)
    trials = qdaq("status", folder).out.split("\n\n")[1]
    assert "good" not in trials
    assert "2 of 4 trials" in trials
    assert "good" in qdaq("status", folder, "--all").out.split("\n\n")[1]


def test_status_and_report_work_while_the_sweep_runs(qdaq):
    def train(trial):
        Path("started").touch()
        wait_until(Path("go").exists)

    call = Call(run_sweep, train, {"x": [1, 2]}, devices=["cpu"], out="runs", progress=False)
    try:
        wait_until(Path("started").exists)
        wait_until(lambda: "1 pending, 1 running" in qdaq("status", "runs").out)
        assert qdaq("report", "runs").status == 0
    finally:
        Path("go").touch()
        call.result()


def test_report_writes_a_page_into_the_folder_or_elsewhere(qdaq, folder):
    assert qdaq("report", folder).out == f"Wrote {folder / 'report.html'}\n"
    assert "0.5500 ± 0.0707" in (folder / "report.html").read_text(encoding="utf-8")
    assert qdaq("report", folder, "--output", "other.html").status == 0
    assert Path("other.html").read_bytes() == (folder / "report.html").read_bytes()


def test_report_replaces_an_earlier_report_but_no_page_of_the_users(qdaq, folder):
    assert [qdaq("report", folder).status for _ in range(2)] == [0, 0]
    (folder / "report.html").write_text("<p>Mine</p>")
    result = qdaq("report", folder)
    assert (result.status, "--output" in result.err) == (2, True)
    assert (folder / "report.html").read_text() == "<p>Mine</p>"


@pytest.mark.parametrize("command", ["status", "report"])
def test_a_folder_with_no_sweep_is_bad_input(qdaq, command):
    result = qdaq(command, "nowhere")
    assert (result.status, result.out) == (2, "")
    assert "nowhere" in result.err
    assert not Path("nowhere").exists()


def test_only_a_real_run_imports_a_heavy_library(folder, write):
    write("train.py", "import torch", "def train(trial): ...")
    write("sweep.yaml", "target: train.py:train")
    code = """if True:
        import sys
        from lightning_qdaq.cli.main import main
        for line in ("status runs", "report runs", "devices", "run sweep.yaml --dry-run"):
            assert main(line.split()) == 0
        assert not {"torch", "matplotlib", "pandas"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_an_ascii_terminal_and_a_closed_pipe_cause_no_traceback(folder, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "lightning_qdaq", "status", folder]
    assert b"0.5500 \\xb1 0.0707" in subprocess.run(command, capture_output=True).stdout
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_status_gives_each_groups_verdict_and_prints_the_papers_table(qdaq):
    study = Folder("study", by=["method", "data"])
    for method, data, seed in itertools.product("ab", "xy", range(3)):
        for lr in (1, 2):
            acc = 0.5 + 0.2 * (method == "b") + 0.1 * lr + seed / 1000
            study.run({"method": method, "data": data, "lr": lr}, seed, {"acc": acc, "err": -acc})

    assert qdaq("status", "study").out.splitlines()[1].startswith("[method=a data=x] Decided: lr=2")
    groups = json.loads(qdaq("status", "study", "--json").out)["groups"]
    assert groups[3]["params"] == {"method": "b", "data": "y"}
    assert [group["verdict"]["state"] for group in groups] == ["decided"] * 4
    assert len(json.loads(qdaq("status", "study", "--json", "--by", "data").out)["groups"]) == 2

    table = load_results("study").table("method", "data", metric="err", mode="min")
    options = ["--table", "--metric", "err", "--format", "latex"]
    assert qdaq("status", "study", *options, "--metric-mode", "min").out == f"{table.to_latex()}\n"
    assert "--metric-mode" in qdaq("status", "study", *options).err
    cells = json.loads(qdaq("status", "study", "--table", "data", "--json").out)["cells"]
    assert [(cell["method"], cell["lr"]) for cell in cells] == [("b", 2)] * 2
