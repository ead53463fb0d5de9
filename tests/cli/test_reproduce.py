"""``qdaq reproduce`` and ``qdaq diff``, from a folder whose project has changed or gone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_qdaq import Command, load_results
from lightning_qdaq.cli.main import main
from tests.scripts import run_script
from tests.sweeping import sweep

MODEL = """
import json, random
def loss(x):
    scale = json.load(open("config.json"))["scale"]
    return scale * x + int(open("data.txt").read()) + 1 / (x - 5)
def train(trial):
    return loss(trial.params["x"]) + random.random()
"""
SCRIPT = """
import os, random
import model
from lightning_qdaq import run_sweep

UNIT = os.environ["UNIT"]

class Act:
    shift = 3

def train(trial):
    return model.loss(trial.params["x"]) + trial.params["act"].shift + len(UNIT) + random.random()

if __name__ == "__main__":
    run_sweep(FUNCTION, {"x": [1], "act": [Act]}, seeds=[4], devices=["cpu"], out="out")
"""
PROGRAM = """
import model, sys
assert sys.argv[3] == "hunter2"
print("loss", model.loss(int(sys.argv[1])))
"""


@pytest.fixture(autouse=True)
def _project(_isolated, write):
    write("project/model.py", MODEL)
    write("project/config.json", '{"scale": 2}')
    write("project/data.txt", "10")
    os.chdir("project")


def move_and_rewrite():
    """The folder goes elsewhere, and only the data stays of the project."""
    shutil.copytree("out", "../elsewhere/out")
    shutil.copy("data.txt", "../elsewhere")
    os.chdir("../elsewhere")
    shutil.rmtree("../project")


def with_input(text):
    def entry(arguments):
        Path("input.txt").write_text(text)
        os.dup2(os.open("input.txt", os.O_RDONLY), 0)
        sys.stdin = open(0)  # noqa: SIM115
        return main(arguments)

    return entry


@pytest.mark.parametrize("function", ["train", "model.train"])
def test_a_function_runs_again_when_its_project_is_gone(qdaq_process, function):
    os.environ["UNIT"] = "millimetres"
    run_script({"main.py": SCRIPT.replace("FUNCTION", function)}, None)
    (trial,) = load_results("out")
    assert not any(b"millimetres" in file.read_bytes() for file in Path("out/.code").glob("*.*"))
    move_and_rewrite()
    journal = Path("out/journal.jsonl").read_bytes()
    status, output = qdaq_process("reproduce", "out", "x=1")
    assert status == 0, output
    assert output.count(repr(trial.score)) == 2
    assert Path("out/journal.jsonl").read_bytes() == journal

    del os.environ["UNIT"]
    status, output = qdaq_process("reproduce", "out", "x=1", entry=with_input(""))
    assert (status, "UNIT was masked" in output) == (2, True)


def test_a_command_runs_its_own_scripts_again_and_asks_for_its_secret(qdaq_process, qdaq, write):
    write("train.py", PROGRAM)
    write("run.sh", 'python train.py "$@"')
    command = Command("sh run.sh {x} --password hunter2", scrape={"loss": r"loss (\S+)"})
    sweep(command, {"x": [1, 5]}, monitor="loss", on_failure="continue")
    assert (qdaq("diff", "out").status, qdaq("diff", "out").out) == (0, "")
    write("config.json", '{"scale": 3}')
    write("run.sh", 'python train.py "$@" # Edited.')
    diff = qdaq("diff", "out")
    assert (diff.status, '-{"scale": 2}\n+{"scale": 3}\n' in diff.out) == (1, True)

    secret = with_input("hunter2\n")
    assert qdaq_process("reproduce", "out", "x=1", "--out", "again", entry=secret)[0] == 0
    assert load_results("again")[0].score == 11.75
    status, output = qdaq_process("reproduce", "out", "x=1", "--current", entry=secret)
    assert (status, "12.75" in output) == (1, True)
    debugging = with_input("hunter2\np scale * 111\nq\n")
    status, output = qdaq_process("reproduce", "out", "x=5", "--pdb", entry=debugging)
    assert (status, "(Pdb) 222" in output) == (1, True)

    subprocess.run(["git", "apply", "-R"], input=diff.out, text=True, check=True)
    assert qdaq("diff", "out").status == 0


def test_it_says_why_it_cannot(qdaq_process):
    source = SCRIPT.replace('UNIT = os.environ["UNIT"]', "UNIT = bytes(20_000_000)")
    run_script({"main.py": source.replace("FUNCTION", "train")}, None)
    status, output = qdaq_process("reproduce", "out", "x=1")
    assert (status, "take over 16 MB" in output) == (2, True)
    shutil.copytree(Path(__file__).parents[1] / "sweep/format-2", "older")
    status, output = qdaq_process("reproduce", "older", "lr=0.01 seed=0")
    assert (status, "an earlier release" in output) == (2, True)


def test_a_dry_run_says_what_the_folder_leaves_to_do(qdaq_process, write):
    def run(values, *options, on_change="error"):
        lines = ["target: model.py:train", "devices: [cpu]", "out: out", f"on_change: {on_change}"]
        write("sweep.yaml", *lines, f"grid: {{x: {values}}}")
        return qdaq_process("run", "sweep.yaml", *options)

    assert run([1, 2])[0] == 0
    journal = Path("out/journal.jsonl").read_bytes()
    assert "Would keep 2 trials" in (output := run([1, 2, 3], "--dry-run")[1])
    assert "Would run 1 trial " in output
    write("config.json", '{"scale": 3}')
    status, output = run([1, 2, 3], "--dry-run")
    assert (status, "ran: config.json." in output) == (2, True)
    assert "Would run 3 trials" in run([1, 2, 3], "--dry-run", on_change="rerun")[1]
    assert Path("out/journal.jsonl").read_bytes() == journal


def test_a_run_that_would_overwrite_the_trials_weights_is_refused(qdaq):
    Path("job.sh").write_text('mkdir -p "kept/$1"; echo $$ > "kept/$1/best.pt"; echo loss 1')
    command = Command(
        "sh job.sh {id}", scrape={"loss": r"loss (\S+)"}, best_checkpoint="kept/{id}/best.pt"
    )
    (trial,) = sweep(command, monitor="loss")
    weights = trial.checkpoint.read_text()
    result = qdaq("reproduce", "out", trial.id)
    assert (result.status, "would overwrite its checkpoint" in result.err) == (2, True)
    assert trial.checkpoint.read_text() == weights
