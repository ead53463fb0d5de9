"""``on_change``: results of other code never pass silently."""

import os
import runpy
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from lightning_qdaq import Command, FolderError, load_results
from lightning_qdaq.cli.main import main
from lightning_qdaq.code.fingerprint import examine
from lightning_qdaq.code.history import CodeHistory
from lightning_qdaq.store import events
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.state import SweepState
from tests.processes import Call
from tests.sweeping import TERMINAL, statuses, sweep

SCRIPT = """
import model
from lightning_qdaq import run_sweep

SCALE = 1

def train(trial):
    return SCALE * model.score() + trial.params["x"]

results = run_sweep(train, {"x": [0]}, devices=["cpu"], out="out", on_change=ON_CHANGE)
"""


@pytest.fixture(autouse=True)
def _project(_isolated):
    Path("train.py").write_text(SCRIPT)
    Path("model.py").write_text("def score():\n    import layers\n    return layers.WIDTH\n")
    Path("layers.py").write_text("WIDTH = 10\n")
    Path("unrelated.py").write_text("A = 1\n")


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def run(on_change):
    def main():
        sys.path.insert(0, str(Path.cwd()))
        return runpy.run_path("train.py", {"ON_CHANGE": on_change}, "__main__")["results"]

    return Call(main, output=TERMINAL).result()


@pytest.mark.parametrize(
    "change",
    [("layers.py", "10", "20"), ("train.py", "+ trial", "- trial"), ("train.py", "= 1", "= 2")],
    ids=["a module imported late", "the function", "a global"],
)
def test_error_refuses_and_names_the_file(change):
    run("error")
    edit(*change)
    with pytest.raises(FolderError, match=f"ran: {change[0]}\\."):
        run("error")


def test_comments_other_files_and_a_longer_axis_are_no_change():
    run("error")
    edit("train.py", "def train", "# A remark.\n\ndef train")
    edit("train.py", "[0]", "[0, 1]")
    edit("layers.py", "10", "10  # pixels")
    edit("unrelated.py", "1", "2")
    assert [(r.score, r.stale) for r in run("error")] == [(10, False), (11, False)]


def test_warn_keeps_the_old_results_and_marks_them_every_time():
    run("warn")
    edit("layers.py", "10", "200")
    edit("train.py", "[0]", "[0, 1]")
    for times in (1, 2):
        assert [(r.score, r.stale) for r in run("warn")] == [(10, True), (201, False)]
        assert TERMINAL.read_text().count("ran: layers.py") == times


def test_rerun_starts_afresh_and_keeps_the_old_folder():
    (old,) = run("rerun")
    edit("layers.py", "10", "200")
    (new,) = run("rerun")
    assert (new.score, new.attempts, new.stale) == (200, 1, False)
    assert new.dir != old.dir
    assert old.log.exists()
    assert run("rerun")[0].dir == new.dir


@pytest.mark.parametrize(
    ("settings", "use", "noticed"),
    [
        ("argparse.Namespace(width=1)", "settings.width", True),
        ("argparse.Namespace(width=1)", "sum(vars(settings).values())", True),
        ("argparse.Namespace(width=1, depth=5)", "settings.depth", False),
        ("types.SimpleNamespace(width=1)", "settings.width", True),
        ("{'model': Config(width=1)}", "settings['model'].width", True),
    ],
)
def test_settings_count_as_far_as_the_function_uses_them(settings, use, noticed):
    preamble = "import argparse, types\nclass Config(types.SimpleNamespace): pass\n"
    edit("train.py", "SCALE = 1", f"{preamble}settings = {settings}")
    edit("train.py", "SCALE", use)
    run("warn")
    edit("train.py", "width=1", "width=2")
    assert run("warn")[0].stale == noticed


def test_the_error_shows_the_diff_and_the_choices_and_accept_lasts():
    run("error")
    edit("layers.py", "10", "5 + 5")
    with pytest.raises(FolderError) as caught:
        run("error")
    assert "-WIDTH = 10\n+WIDTH = 5 + 5\n" in str(caught.value)
    assert all(f"'{choice}'" in str(caught.value) for choice in ("accept", "rerun", "warn"))
    assert main(["diff", "out"]) == 1
    edit("train.py", "[0]", "[0, 1]")
    for on_change in ("accept", "error"):
        assert [(r.attempts, r.stale) for r in run(on_change)] == [(1, False)] * 2
    assert read_state(Path("out")).calls[1].accepted == ["layers.py"]
    assert main(["diff", "out"]) == 0
    edit("layers.py", "5 + 5", "11")
    with pytest.raises(FolderError, match="since 2 trials"):
        run("error")


def test_undoing_an_edit_brings_the_earlier_results_back():
    (first,) = run("rerun")
    edit("layers.py", "10", "200")
    (second,) = run("rerun")
    for old, new, expected in (("200", "10", first), ("10", "200", second)):
        edit("layers.py", old, new)
        (found,) = run("error")
        assert (found.dir, found.score, found.attempts) == (expected.dir, expected.score, 1)
    assert len(list(Path("out/trials").iterdir())) == 2


@pytest.mark.parametrize(
    "layers",
    [
        "import os\nWIDTH = int(os.environ['WIDTH'])",
        "import os\nWIDTH = int(vars(os)['get' + 'env']('wid'.upper() + 'TH'))",
    ],
    ids=["named", "computed"],
)
def test_a_variable_that_the_code_reads_counts_and_is_not_stored(layers):
    reads = "\nos.getenv('SLURM_JOB_ID'), os.getenv('HF_TOKEN'), dict(os.environ)"
    Path("layers.py").write_text(layers + reads)
    os.environ.update(WIDTH="918273645", SLURM_JOB_ID="1", HF_TOKEN="first-token", UNREAD="1")
    run("error")
    os.environ.update(SLURM_JOB_ID="2", HF_TOKEN="other-token", UNREAD="2")
    run("error")
    stored = b"".join(path.read_bytes() for path in Path("out/.code").rglob("*") if path.is_file())
    assert b"918273645" not in stored
    assert b"first-token" not in stored + Path("out/journal.jsonl").read_bytes()
    os.environ["WIDTH"] = "1"
    with pytest.raises(FolderError, match="the variable WIDTH"):
        run("error")


MODULE = """
import numpy as np
from lightning_qdaq import run_sweep
RATES = [1, 2]
GRID = {"lr": RATES, "wd": np.linspace(0, 1, 2)}
WIDTHS = [1, 2]
def train(trial):
    return sum(WIDTHS)
def main():
    run_sweep(train, GRID, seeds=[0])
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(
    ("old", "new", "noticed"),
    [
        ("RATES = [1, 2]", "RATES = [1, 2, 3]", False),
        ("1, 2)}", "1, 3)}", False),
        ("seeds=[0]", "seeds=[0, 1]", False),
        ("    main()", "    print(main())", False),
        ("WIDTHS = [1, 2]", "WIDTHS = [2, 1]", True),
    ],
)
def test_a_grid_may_grow_in_an_imported_module(monkeypatch, old, new, noticed):
    def code_of(text):
        Path("study.py").write_text(text)
        module = ModuleType("study")
        module.__file__ = os.path.abspath("study.py")
        monkeypatch.setitem(sys.modules, "study", module)
        exec(compile(text, module.__file__, "exec"), vars(module))
        values = [value for axis in module.GRID.values() for value in axis]
        return examine(module.train, parameters=values).units

    differences = CodeHistory().differences(code_of(MODULE), code_of(MODULE.replace(old, new)))
    assert differences == ["study.py"] * noticed


@pytest.mark.parametrize(
    ("line", "noticed"),
    [
        ("model.EPOCHS = ARGUMENT", True),
        ("model.CFG['epochs'] = ARGUMENT", True),
        ("CFG.update(epochs=ARGUMENT)", True),
        ("def main():\n    CFG['epochs'] = ARGUMENT\nmain()", True),
        ("own = {}\nown['epochs'] = ARGUMENT", False),
    ],
)
def test_what_the_script_sets_in_a_module_counts(monkeypatch, line, noticed):
    def code_of(argument):
        texts = {
            "model": "CFG = {}\ndef train(trial): pass",
            "__main__": f"import model\nfrom model import CFG\n{line}",
        }
        for name, text in texts.items():
            module = ModuleType(name)
            vars(module).update(__file__=os.path.abspath(f"{name}.py"), ARGUMENT=argument)
            Path(module.__file__).write_text(text)
            monkeypatch.setitem(sys.modules, name, module)
            exec(compile(text, module.__file__, "exec"), vars(module))
        return examine(sys.modules["model"].train).units

    assert CodeHistory().differences(code_of(1), code_of(2)) == ["__main__.py"] * noticed


def test_settings_that_a_module_reads_as_it_is_imported_count():
    Path("net.json").write_text('{"width": 1}')
    edit("model.py", "def score", "import json\nNET = json.load(open('net.json'))\ndef score")
    run("error")
    edit("net.json", "1", "2")
    with pytest.raises(FolderError, match=r"ran: net\.json\."):
        run("error")


def test_a_rerun_leaves_no_old_seed_or_confirmation_beside_the_new():
    command = Command("sh job.sh {x} {seed}", scrape={"loss": r"loss (\S+)"})
    options = {"monitor": "loss", "confirm": 1, "on_change": "rerun"}
    for best, seeds in ((2, [0, 1, 2]), (6, [0, 1])):
        Path("job.sh").write_text(f"echo loss $((($1 - {best}) * ($1 - {best}))).$(($2 % 7))")
        sweep(command, {"x": [2, 6]}, seeds=seeds, **options)
    state = read_state(Path("out"))
    assert not any(trial.stale for trial in load_results("out"))
    assert [r.trial.params for r in state.records.values() if r.trial.confirms] == [{"x": 6}]


def test_an_edit_that_reaches_a_shell_stops_new_trials():
    Path("job.sh").write_text('[ "$1" = 1 ] && sh -c "$EDIT"; . ./layers.sh')
    Path("layers.sh").touch()
    os.environ["EDIT"] = "echo : >> layers.sh"  # As an editor would, at a known moment.
    options = {"grid": {"n": [0, 1, 2]}, "devices": ["cpu"]}
    command = Command("sh job.sh {n}")
    with pytest.raises(FolderError, match=r"changed during the sweep: layers\.sh\."):
        sweep(command, out="strict", **options)
    assert statuses(load_results("strict")) == ["completed", "completed", "pending"]

    results = sweep(command, on_change="warn", **options)
    assert [r.stale for r in results] == [True, True, False]
    assert "changed during the sweep: layers.sh." in TERMINAL.read_text()
    assert {span.call for result in results for span in result.spans} == {0}


def test_a_folder_of_format_2_goes_on_until_its_code_changes():
    fixtures = Path(__file__).parents[1] / "sweep"
    shutil.copytree(fixtures / "format-2", "out")
    shutil.copytree(fixtures / "format-2-program", ".", dirs_exist_ok=True)
    edit("sweep.py", "    run_sweep(", "    results = run_sweep(")
    edit("sweep.py", "seeds=[0, 1]", "seeds=[0]")
    Path("train.py").write_text(Path("sweep.py").read_text())
    assert [(r.attempts, r.stale) for r in run("error")] == [(1, False)] * 2
    edit("train.py", "def train(trial):", "def train(trial):\n    'Now with a docstring.'")
    assert not any(r.stale for r in run("error"))
    edit("model.py", "0.2", "0.3")
    with pytest.raises(FolderError, match=r"ran: model\.py\."):
        run("error")


def test_an_edit_that_an_earlier_release_recorded_as_a_call_is_none():
    state = SweepState(Path("out"))
    for digest in ("a", "b"):
        state.apply(events.Call("uid", 0, None, "min", 1, {"fn": ["a.sh", digest]}, format=2))
    assert (len(state.calls), state.code.current["fn"].digest) == (1, "b")
