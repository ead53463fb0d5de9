"""A call runs the code that it began with, whatever happens to the files meanwhile."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from lightning_qdaq import Command, FolderError, load_results
from tests.sweeping import announced, hold, launcher, statuses, sweep

FILES = {
    "project/train.py": """\
import importlib, json, os, pathlib, runpy, subprocess, sys, time

def total():
    import late, outside
    here = pathlib.Path(__file__).parent
    with open("a.json") as file:
        assert file.name == "a.json"
        found = [json.load(file)]
    found += [late.N, outside.N, importlib.import_module("gone.by_name").N]
    found += [json.loads((here / "b.json").read_text()) if os.path.exists("b.json") else 0]
    found += [runpy.run_path("settings.py")["N"], int(pathlib.Path("data.txt").read_text())]
    found += [int(subprocess.check_output([sys.executable, "child.py"]))]
    assert late.__file__ == str(here / "late.py") == os.path.abspath("late.py")
    return found + [1]

if __name__ == "__main__":
    if sys.argv[1] == "0":
        pathlib.Path("draft").write_text("1")
        os.rename("draft", "first.pid")
        while not os.path.exists("go"):
            time.sleep(0.01)
    print(total())
    if sys.argv[1] == "2":
        importlib.import_module("late").fail()
""",
    "project/late.py": "N = 1\ndef fail():\n    raise ValueError(N)  # As it was.\n",
    "project/gone/__init__.py": "",
    "project/gone/by_name.py": "N = 1\n",
    "project/settings.py": "N = 1\n",
    "project/child.py": "print(1)\n",
    "project/a.json": "1",
    "project/b.json": "1",
    "project/data.txt": "1",
    "library/outside.py": "N = 1\n",
}
FROZEN = "[1, 1, 1, 1, 1, 1, 2, 1, 1]"  # Only the data is live.


@pytest.fixture(autouse=True)
def _project(_isolated):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    os.environ["PYTHONPATH"] = os.path.abspath("library")
    os.chdir("project")


def edit_everything():
    for name, text in FILES.items():
        Path("..", name).write_text(text.replace("1", "2").replace("As it was", "Edited"))
    shutil.rmtree("gone")
    os.remove("b.json")
    Path("go").touch()


def by_function(trial):
    if trial.params["n"] == 0:
        hold("first")
    sys.path[:0] = [os.getcwd(), os.path.abspath("../library")]
    print(importlib.import_module("train").total())
    if trial.params["n"] == 2:
        importlib.import_module("late").fail()


@pytest.mark.parametrize(
    ("fn", "backend"),
    [
        (Command("python train.py {n}"), "local"),
        (Command("python -m train {n}"), "local"),
        (Command("sh -c 'exec python train.py $0' {n}"), "local"),
        (by_function, "local"),
        (by_function, "inline"),
    ],
    ids=["script", "module", "shell", "function", "inline"],
)
def test_edits_and_deletions_reach_no_trial(fn, backend):
    options = {"devices": ["cpu"], "backend": backend, "on_failure": "continue"}
    call = launcher(fn, {"n": [0, 1, 2]}, **options)
    announced("first")
    edit_everything()
    results = call.result()
    assert statuses(results) == ["completed", "completed", "failed"]
    assert all(FROZEN in trial.log.read_text() and not trial.stale for trial in results)
    assert "raise ValueError(N)  # As it was." in results[2].error
    assert "code/overlay" not in results[2].error
    assert (results[0].origin.source / "late.py").read_text() == FILES["project/late.py"]
    with pytest.raises(FolderError, match=r"\.\./library/outside\.py, a\.json, b\.json"):
        sweep(fn, {"n": [0, 1, 2]}, **options)


def test_a_python_without_the_overlay_stops_the_sweep_at_an_edit():
    Path("run.sh").write_text("PYTHONPATH=../library python train.py $1")
    call = launcher(Command("sh run.sh {n}"), {"n": [0, 1]}, devices=["cpu"])
    announced("first")
    Path("late.py").write_text("N = 2\n")
    Path("go").touch()
    with pytest.raises(FolderError, match=r"during the sweep: late\.py\."):
        call.result()
    assert statuses(load_results("out")) == ["completed", "pending"]


def test_settings_that_a_shell_generates_are_never_served_stale():
    Path("run.json").write_text("0")  # Left by a run by hand.
    Path("show.py").write_text("print('loss', open('run.json').read())")
    options = {"devices": ["cpu"], "monitor": "loss"}
    scrape = {"loss": r"loss (\d+)"}
    Path("run.sh").write_text("echo $1 > run.json; python show.py")
    results = sweep(Command("sh run.sh {n}", scrape=scrape), {"n": [1, 2]}, **options)
    assert [(trial.score, trial.stale) for trial in results] == [(1, False), (2, False)]

    Path("run.sh").write_text("name=run.json; echo $1 > $name; python show.py")
    with pytest.raises(FolderError, match=r"run\.json.*\.qdaqignore"):
        sweep(Command("sh run.sh {n}", scrape=scrape), {"n": [3, 4]}, out="unclear", **options)
    assert load_results("unclear")[0].score == 3
    Path(".qdaqignore").write_text("run.json")
    results = sweep(Command("sh run.sh {n}", scrape=scrape), {"n": [5, 6]}, out="told", **options)
    assert [trial.score for trial in results] == [5, 6]


def test_a_trial_knows_its_origin(fake_gpus):
    fake_gpus(1)
    command = Command("python child.py --api-key hunter2-hunter2 {n}")
    (trial,) = sweep(command, {"n": [7]}, devices=[0])
    origin = load_results("out")[0].origin
    assert origin == trial.origin
    assert origin.command == ["python", "child.py", "--api-key", "***", "7"]
    assert (origin.host, origin.commit) == (os.uname().nodename, None)
    assert origin.gpu
    assert {"python", "torch"} <= origin.packages.keys()
    assert b"hunter2" not in Path("out/journal.jsonl").read_bytes()
