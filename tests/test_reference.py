"""The manual's lists are complete, and hold nothing that has gone."""

import importlib
import re
from pathlib import Path

import pytest

import lightning_qdaq
from lightning_qdaq.cli import search_section, sweep_file
from lightning_qdaq.cli.arguments import build_parser

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lightning_qdaq"


def read(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def first_cells(text):
    """What stands as code in the first column of the tables."""
    return set(re.findall(r"`(.*?)`", " ".join(re.findall(r"^\|([^|]*)", text, re.M))))


def section(page, heading):
    return read(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def test_every_command_is_listed():
    (commands,) = (action.choices for action in build_parser()._actions if action.choices)
    cells = first_cells(section("command-line.md", "Commands"))
    assert {cell.split()[1] for cell in cells} == {*commands}


def test_every_key_of_a_sweep_file_is_listed():
    text = section("command-line.md", "Sweep files")
    assert first_cells(text) == {*sweep_file._KEYS} - {*sweep_file._OPTIONS}
    assert all(f"`{key}`" in text for key in ("trials", "space", *search_section._RANGES))


def test_every_environment_variable_is_listed():
    folders = ("lightning_qdaq", "callbacks", "datamodules", "hydra_plugins")
    sources = [path.read_text("utf-8") for name in folders for path in (ROOT / name).rglob("*.py")]
    variable = re.compile(r"\bQDAQ_\w+")
    listed = variable.findall(section("reference.md", "Environment variables"))
    assert set(listed) == set(variable.findall("\n".join(sources)))


def listed_names():
    return re.findall(r"^- `lightning_qdaq\.([\w.]+)`$", read("reference.md"), re.M)


def test_every_public_name_is_listed_once():
    assert sorted(name for name in listed_names() if "." not in name) == lightning_qdaq.__all__


def test_every_listed_name_has_a_docstring():
    pytest.importorskip("optuna")

    def docstring(path):
        module, _, name = f"lightning_qdaq.{path}".rpartition(".")
        text = getattr(importlib.import_module(module), name).__doc__ or ""
        return not text.startswith(f"{name}(") and text  # A dataclass makes one up.

    assert [name for name in listed_names() if not docstring(name)] == []


def test_every_page_is_in_the_navigation():
    navigation = (ROOT / "mkdocs.yml").read_text("utf-8").partition("\nnav:")[2]
    pages = {page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert set(re.findall(r"\S+\.md", navigation)) == {*pages, "CHANGELOG.md", "CONTRIBUTING.md"}


def test_the_map_has_every_package():
    packages = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert {cell for cell in first_cells(read("architecture.md")) if cell[-1] == "/"} == {
        *packages,
        "lightning_qdaq/",  # The column's title.
    }


@pytest.mark.parametrize("page", ["architecture.md", "../CONTRIBUTING.md"])
def test_the_files_that_a_contributor_is_sent_to_exist(page):
    paths = re.findall(r"\b(?:\w+/)+\w+\.pyi?\b", read(page))
    assert paths
    assert [p for p in paths if not ((PACKAGE / p).exists() or (ROOT / p).exists())] == []
