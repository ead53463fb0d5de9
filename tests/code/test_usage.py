"""``on_change`` follows what each trial has imported and opened."""

import importlib
import json
import math
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_qdaq import Command, FolderError, load_results, run_sweep
from lightning_qdaq.code import overlay
from lightning_qdaq.options import Options
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.plan import make_plan
from tests.processes import Call
from tests.sweeping import TERMINAL, die, statuses, sweep

PROGRAM = """
import importlib, sys
importlib.import_module(open(f"conf/{sys.argv[1]}.yaml").read().split()[1])
"""
MODELS = {"model": ["a", "b"]}


@pytest.fixture(autouse=True)
def _project(_isolated):
    Path("conf").mkdir()
    for name in "ab":
        Path(f"conf/{name}.yaml").write_text(f"target: net_{name}\n")
        Path(f"net_{name}.py").write_text("from layers import WIDTH\n")
    Path("layers.py").write_text("WIDTH = 1\n")
    Path("app.py").write_text(PROGRAM)


def add(name, text="more = 1\n"):
    with open(name, "a") as file:
        file.write(text)


def by_name(trial):
    sys.path.insert(0, os.getcwd())
    target = Path(f"conf/{trial.params['model']}.yaml").read_text().split()[1]
    return importlib.import_module(target).WIDTH


def stale(fn, grid=MODELS, **options):
    results = sweep(fn, grid, **{"on_change": "warn", **options})
    marks = [result.stale for result in results]
    assert marks == [result.stale for result in load_results(results.out)]
    return marks


@pytest.mark.parametrize("fn", [by_name, Command("python app.py {model}")], ids=["fn", "program"])
def test_an_edit_concerns_the_trials_that_used_the_file(fn):
    assert stale(fn) == [False, False]
    add("conf/a.yaml", "# A remark.\n")
    add("layers.py", "# A remark.\n")
    assert stale(fn, on_change="error") == [False, False]
    add("net_b.py")
    with pytest.raises(FolderError, match=r"since 1 trial .* ran: net_b\.py\."):
        sweep(fn, MODELS, on_change="error")
    assert stale(fn) == [False, True]
    assert [r.dir.name.endswith("-2") for r in sweep(fn, MODELS, on_change="rerun")] == [0, 1]
    add("conf/a.yaml", "width: 2\n")
    assert stale(fn) == [True, False]


@pytest.mark.parametrize("options", [{}, {"backend": "inline"}], ids=["local", "inline"])
def test_a_module_that_the_caller_has_loaded_counts_where_a_trial_uses_it(options):
    def main():
        sys.path.insert(0, os.getcwd())
        for name in ("net_a", "net_b"):
            importlib.import_module(name)
        given = {"devices": ["cpu"], "out": "out", "on_change": "warn", **options}
        return run_sweep(by_name, {"model": ["a"]}, **given)[0].stale

    assert not Call(main, output=TERMINAL).result()
    add("net_b.py")
    assert not Call(main, output=TERMINAL).result()
    add("layers.py")
    assert Call(main, output=TERMINAL).result()


def test_what_trials_write_is_no_change():
    def train(trial):
        seen = json.loads(Path("seen.json").read_text())
        if trial.params["n"]:
            Path("draft").write_text(json.dumps([*seen, trial.id]))
            os.replace("draft", "seen.json")
        Path("resolved.yaml").write_text(f"id: {trial.id}")
        Path("resolved.yaml").read_text()

    Path("seen.json").write_text("[]")
    for count in (1, 3, 4):
        assert not any(stale(train, {"n": range(count)}, devices=["cpu"], on_change="error"))


def test_what_a_program_writes_is_no_change_even_if_the_command_names_it():
    Path("save.py").write_text("import sys; open(sys.argv[1], 'w').write(sys.argv[2])")
    Path("job.sh").write_text('echo "n: $2" > made.yaml; python -c "open(\'made.yaml\')"')
    for out, template in enumerate(["python save.py result.yaml {n}", "sh job.sh x {n}"]):
        for count in (2, 3):
            options = {"out": f"out{out}", "devices": ["cpu"], "on_change": "error"}
            assert not any(stale(Command(template), {"n": range(count)}, **options))


def test_of_any_other_program_the_named_files_count():
    command = Command("cat conf/{model}.yaml")
    sweep(command, MODELS)
    add("conf/b.yaml", "width: 2\n")
    assert stale(command) == [False, True]
    os.remove("conf/a.yaml")
    assert stale(command) == [True, True]


def test_a_project_that_has_moved_is_still_followed(tmp_path_factory):
    command = Command("python app.py {model}")
    sweep(command, MODELS)
    os.chdir(shutil.copytree(".", tmp_path_factory.mktemp("elsewhere") / "project"))
    assert stale(command) == [False, False]
    add("net_a.py")
    assert stale(command) == [True, False]


def test_a_killed_attempt_and_a_fork_tell_what_they_used():
    def train(trial):
        if trial.attempt == 1:
            Path("conf/a.yaml").read_text()
            (trial.dir / "checkpoints").mkdir(exist_ok=True)
            (trial.dir / "checkpoints/last.ckpt").write_text("weights")
            die()
        if (pid := os.fork()) == 0:
            Path("conf/b.yaml").read_text()
            os._exit(0)
        os.waitpid(pid, 0)

    sweep(train, retries=1)
    add("conf/a.yaml", "width: 2\n")
    add("conf/b.yaml", "width: 2\n")
    with pytest.raises(FolderError, match=r"conf/a\.yaml, conf/b\.yaml"):
        sweep(train, on_change="error")


@pytest.mark.parametrize("on_change", ["warn", "error", "rerun"])
def test_mending_what_failed_every_trial_is_no_change(on_change):
    save = 'mkdir "$2/checkpoints"; echo 1 > "$2/checkpoints/last.ckpt"'
    Path("job.sh").write_text(f"[ $1 = 1 ] && {{ {save}; }}; exit 1")
    command, grid = Command("sh job.sh {saves} {dir} {checkpoint}"), {"saves": [0, 1]}
    assert statuses(sweep(command, grid, on_failure="continue")) == ["failed", "failed"]
    Path("job.sh").write_text('echo "$3"')
    plain, saver = sweep(command, grid, on_change=on_change)
    assert not plain.stale
    assert saver.stale == ("last.ckpt" in saver.log.read_text()) == (on_change == "warn")
    assert "has changed" not in TERMINAL.read_text()


def test_libraries_that_pip_has_put_beside_the_users_code_do_not_count():
    Path("deps/library-1.dist-info").mkdir(parents=True)
    Path("deps/library-1.dist-info/RECORD").write_text("library.py,,\n")
    Path("app.py").write_text(
        "import importlib\n[*map(importlib.import_module, ['library', 'mine'])]"
    )
    for name in ("library", "mine"):
        Path(f"deps/{name}.py").touch()
    with open("app.py", "a") as file:
        file.write("\nimport library")
    sweep(Command([sys.executable, "app.py"], env={"PYTHONPATH": os.path.abspath("deps")}))
    assert "library" not in Path("out/journal.jsonl").read_text().replace(os.getcwd(), "")
    used = set(re.findall(r'"used:(.*?)"', Path("out/journal.jsonl").read_text()))
    assert used == {"app.py", "deps/mine.py"}


def test_the_journal_names_the_same_files_only_twice_and_survives_the_loss_of_one():
    command, grid = Command("cat conf/{model}.yaml"), {"model": ["a"]}
    sweep(command, grid, seeds=range(5), devices=["cpu"])
    lines = Path("out/journal.jsonl").read_text().splitlines(keepends=True)
    first, _ = (line for line in lines if "used:conf/a.yaml" in line)
    Path("out/journal.jsonl").write_text("".join(line for line in lines if line != first))
    add("conf/a.yaml", "width: 2\n")
    assert stale(command, grid, seeds=range(5)) == [False, True, True, True, True]


def test_settings_that_the_launcher_gives_a_trial_are_its_own_code():
    def run(*texts):
        given = {"devices": ["cpu"], "out": "out", "on_change": "warn"}
        plan = make_plan(Options(Command("true {n}"), {"n": [0, 1]}, **given))
        pairs = zip(plan.trials, texts, strict=False)
        trials = [replace(trial, settings={"the job's config": text}) for trial, text in pairs]
        execute(replace(plan, trials=trials))
        return [result.stale for result in load_results("out")]

    assert Call(run, "a", "b", output=TERMINAL).result() == [False, False]
    assert Call(run, "a", "c", output=TERMINAL).result() == [False, True]
    assert Call(run, "a", output=TERMINAL).result() == [False, True]
    assert "ran: the job's config." in TERMINAL.read_text()


def test_a_programs_own_sitecustomize_and_import_path_are_kept():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = 1\n")
    code = "import sitecustomize, sys; print(sitecustomize.MINE, sys.path[1])"
    (result,) = sweep(Command(["python", "-c", code], env={"PYTHONPATH": "site"}))
    assert result.log.read_text().split() == ["1", os.path.abspath("site")]


LAST_WORDS = """
import sys

class Log:
    def __del__(self, open=open):
        with open("last.txt", "wb") as file:
            file.write(b"flushed")

# Python empties the modules that are still referred to, and sys after all others.
sys.kept = list(sys.modules.values()), Log()
"""


def test_a_program_can_still_open_files_while_python_shuts_down():
    Path("late.py").write_text(LAST_WORDS)
    (result,) = sweep(Command("python late.py"))
    assert Path("last.txt").read_text() == "flushed"
    assert "Exception ignored" not in result.log.read_text()


@pytest.fixture
def heard():
    names = []
    root = os.getcwd()
    terms = overlay.Terms(root, f"{root}/out/.code/1", f"{root}/out/trials", "", math.inf, "")
    return overlay.Overlay(terms, lambda how, name, digest: names.append(name)), names


def test_code_counts_when_it_runs_and_not_when_it_is_only_read(heard):
    def main():
        overlay.start(heard[0])
        Path("net_a.py").read_text()
        exec(Path("layers.py").read_text(), {})
        return heard[1]

    assert Call(main).result() == ["layers.py"]


def test_deleting_a_namesake_in_another_folder_is_no_write(heard):
    def main():
        shutil.copytree("conf", "scratch")
        overlay.start(heard[0])
        shutil.rmtree("scratch")
        os.remove("net_a.py")
        return heard[1]

    assert Call(main).result() == ["net_a.py"]


def test_data_caches_and_the_sweeps_own_files_do_not_count(heard):
    files = [f"labels/{n}.json" for n in range(300)] + [f"scans/{n}/a.json" for n in range(80)]
    others = [".cache/a.yaml", "out/trials/x/hparams.yaml", "big.yaml", "a.csv"]
    for file in others + files:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Path(file).write_text(" " * (overlay.MAX_SETTINGS_BYTES + 1) if file == "big.yaml" else "")
    for file in others + files:
        heard[0].usage.hear("open", (file, "r", os.O_RDONLY))
    assert heard[1] == files[300:350]
