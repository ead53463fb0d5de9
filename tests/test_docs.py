"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.processes import Call

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_script(text):
    def main():
        sys.argv = ["example.py"]
        runpy.run_path("example.py", run_name="__main__")

    Path("example.py").write_text(text, "utf-8")
    Call(main, output="output.txt").result(240)
    return Path("output.txt").read_text("utf-8")


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_as_one_script(page):
    assert "the end" in run_script("\n".join([*blocks(page), "print('the end')"]))


def test_the_readmes_sweep_runs_with_the_manuals_network():
    network = blocks(ROOT / "docs/sweeps.md")[0].partition("def train(")[0]
    sweep = blocks(ROOT / "README.md", "py")[0]
    offline = sweep.replace('("data")', '(name="synthetic", train_size=200, val_size=100)')
    assert offline != sweep
    assert re.search(r"±.* 3/3\n(.|\n)*best\.ckpt", run_script(network + offline))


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
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
