"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from lightning_qdaq import load_results
from lightning_qdaq.cli.main import main as qdaq
from tests.pages import PAGES, ROOT, blocks
from tests.processes import Call

pytestmark = pytest.mark.slow


def run_command(line):
    """Run ``python FILE`` or ``qdaq ...`` in a process of its own, and return its output."""
    program, *arguments = shlex.split(line)

    def python(arguments):
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")

    output = Path("output.txt")
    output.unlink(missing_ok=True)
    status = Call({"python": python, "qdaq": qdaq}[program], arguments, output=output).result(240)
    assert not status, output.read_text("utf-8")
    return output.read_text("utf-8")


def run_script(text):
    Path("example.py").write_text(text, "utf-8")
    return run_command("python example.py")


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_as_one_script(page):
    assert "the end" in run_script("\n".join([*blocks(page), "print('the end')"]))


def test_the_readmes_study_runs_with_the_notebooks_network():
    cells = json.loads((ROOT / "notebooks/study.ipynb").read_bytes())["cells"]
    network = "".join(cells[2]["source"]).partition("def data_of(")[0]
    study = blocks(ROOT / "README.md", "py")[0]
    for full, small in {
        '("data", trial.params["dataset"])': '(name="synthetic", train_size=100, val_size=100)',
        "max_epochs=5": "max_epochs=1, limit_test_batches=1",
        '["cifar-10", "cifar-100"], "lr": [0.003, 0.03, 0.3]': '["cifar-10"], "lr": [0.03]',
        '"confirm": 5': '"confirm": 2, "max_trials": 2',
    }.items():
        assert full in study
        study = study.replace(full, small)
    assert re.search(r"adamw & .*\\pm", run_script(network + study))


def test_the_tutorial_runs_step_by_step_on_a_smaller_problem():
    text = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for full, small in {
        "train_size=3000, val_size=1000": "train_size=500, val_size=200, eval_batch_size=500",
        "max_epochs=6": "max_epochs=1, limit_test_batches=1",
        "lr: [0.001, 0.01, 0.1]": "lr: [0.01]",
        "{ optimizer: sgd, lr: 0.1 }": "{ optimizer: sgd, lr: 0.01 }",
        "seeds: auto": "seeds: auto\nmax_trials: 4",
        "confirm: 5": "confirm: 2",
    }.items():
        assert full in text
        text = text.replace(full, small)
    # A baseline that wins is confirmed alone, and so little training could let it.
    text = text.replace("torch.optim.SGD", "lambda weights, lr: torch.optim.SGD(weights, 0)")

    output = ""
    for language, block in re.findall(r"^```(py|yaml|sh)\n(.*?)^```", text, re.M | re.S):
        if language == "sh":
            output += "".join(map(run_command, block.splitlines()))
        else:
            Path(block.partition("\n")[0].removeprefix("# ")).write_text(block, "utf-8")

    for shown in (
        "val_acc: 0.",
        "with one seed nothing can be said",
        "On new seeds: Mean val_acc was",
        "Mean test_acc was",
        "Optimizer & Learning rate & Test accuracy",
    ):
        assert shown in text
        assert shown in output
    results = load_results("runs/tutorial")
    assert [trial.attempts for trial in [*results, *results.confirmation]] == [1] * 8
    assert Path("curves.png").exists()
    assert Path("runs/tutorial/report.html").exists()


def modules_with_examples():
    for folder in ("lightning_qdaq", "callbacks", "datamodules"):
        for path in (ROOT / folder).rglob("*.py"):
            if ">>> " in path.read_text("utf-8"):
                parts = path.relative_to(ROOT).with_suffix("").parts
                name = ".".join(parts).removeprefix("lightning_qdaq.").removesuffix(".__init__")
                yield f"lightning_qdaq.{name}".removesuffix(".__init__")


@pytest.mark.parametrize("name", sorted(set(modules_with_examples())))
def test_a_modules_docstring_examples_hold(name):
    def main():
        return tuple(doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS))

    failed, tried = Call(main, output="output.txt").result()
    assert (failed, tried > 0) == (0, True), Path("output.txt").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
