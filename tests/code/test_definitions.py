"""What counts as the code of a script's function, on any version of Python."""

import ast
import linecache
import os
import sys
from pathlib import Path
from types import ModuleType

import pytest

from lightning_qdaq.code import digests
from lightning_qdaq.code.fingerprint import examine
from lightning_qdaq.code.history import CodeHistory
from lightning_qdaq.code.units import Unit, stored_id
from lightning_qdaq.sweep.versions.older_digests import older_digests

SCRIPT = """
import dataclasses, enum

class Kind(enum.Enum):
    WIDE = 1

@dataclasses.dataclass
class Config:
    width: int = 2

SCALE = 3

def train(trial, *, offset=1):
    a, b = [n for n in range(2) if n in {0, 1}]
    with open(f"{trial.dir!s}/{a:>{b}}'x'") as file:
        return SCALE * Config().width + Kind.WIDE.value + (lambda: offset)()
"""


@pytest.fixture
def code_of(monkeypatch):
    def fingerprint(text, *, on_disk=None, older=None, **options):
        path, module = Path("study.py").absolute(), ModuleType("__main__")
        module.__file__ = str(path)
        path.write_text(on_disk or text)
        linecache.clearcache()
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "__main__", module)
            exec(compile(text, str(path), "exec"), vars(module))
            code = examine(module.train, **options)
            return older_digests(older, module.train, code, None) if older else code.units

    return fingerprint


def differ(before, now):
    return CodeHistory().differences(before, now)


@pytest.mark.parametrize(
    ("settings", "use", "noticed"),
    [
        ("params = {'lr': [1]}", "trial.params", False),
        ("s = argparse.Namespace(lr=[1], width=2)", "s.width * trial.lr", False),
        ("s = types.SimpleNamespace(lr=[1], width=2)", "s.width", False),
        ("s = {'lr': [1], 'width': 2}", "s['width'] * trial.params['lr']", False),
        ("s = {'lr': [1], 'width': 2}", "s['lr'][trial.seed]", True),
        ("s = {'lr': [1], 'width': 2}", "s['width'] + len(s.get('lr'))", True),
        ("s = {'lr': [1], 'width': 2}", "s['width'], [dict(s) for _ in 'a']", True),
        ("class S:\n def n(self): return self.lr\ns = S(); s.lr = [1]", "s.n()", True),
    ],
)
def test_a_longer_grid_counts_only_if_the_function_reads_it(code_of, settings, use, noticed):
    text = f"import argparse, types\n{settings}\ndef train(trial):\n    return {use}\n"
    assert bool(differ(code_of(text), code_of(text.replace("[1]", "[1, 2]")))) == noticed


def test_the_digests_are_the_same_on_every_python(code_of):
    assert (
        stored_id({key: [unit.digest] for key, unit in code_of(SCRIPT).items()})
        == "8609d5cedc05989c"
    )
    assert digests.of_tree(ast.parse(SCRIPT)) == "1205d18424dbbde5"


@pytest.mark.parametrize(
    "edit",
    [("= 3", "= 4"), ("int = 2", "int = 3"), ("=1", "=2"), ("* C", "/ C"), ("E = 1", "E = 2")],
)
def test_an_edit_counts_also_if_the_file_is_not_what_was_run(code_of, edit):
    before, edited = code_of(SCRIPT), SCRIPT.replace(*edit)
    assert differ(before, code_of(edited)) == ["study.py"]
    assert differ(before, code_of(edited, on_disk=SCRIPT)) == ["study.py"]


@pytest.mark.parametrize(
    ("key", "stored"),
    [
        ("fn", "a575d8906667d316"),
        ("__main__:Kind", "4fa586bf45c21a80"),
        ("__main__:Config.__init__", "0d327744950376ea"),
    ],
)
def test_the_digests_of_format_2_can_still_be_taken(code_of, key, stored):
    assert stored in code_of(SCRIPT, older=key)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its bytecode is that of Python 3.11")
def test_the_digest_of_format_1_can_still_be_taken(code_of):
    assert "3c4ebfa41879b025" in code_of(SCRIPT, older="fn")


def test_a_call_that_knows_both_digests_carries_format_1_over_an_upgrade():
    history = CodeHistory()
    history.begin_call(0, {"fn": ["a.py", "x"]}, is_older=True)
    assert history.unmatched_older_digests() == {"fn": {"x"}}
    history.begin_call(1, {"fn": ["a.py", "same", "x"]}, is_older=False)
    assert history.unmatched_older_digests() == {}
    old = {"fn": Unit("a.py", "x")}
    assert history.differences(old, {"fn": Unit("a.py", "same")}) == []
    assert history.differences(old, {"fn": Unit("a.py", "other")}) == ["a.py"]


@pytest.mark.parametrize(
    ("preamble", "old", "new", "noticed"),
    [
        ("S = pathlib.Path('data/a')", "data/a", "data/b", True),
        ("S = argparse.Namespace(data=pathlib.Path('a'))", "'a'", "'b'", True),
        ("S = pathlib.Path('a')", "'a'", "'./b/../a'", False),
        ("S = pathlib.Path('out/1')", "out/1", "out/1/", False),
        ("def S():\n 'A net.'\n return 1", "A net", "A small net", False),
        ("class S:\n 'A net.'\n def __call__(self): return 1", "return 1", "return 2", True),
        ("class S:\n @property\n def n(self): return 1", "return 1", "return 2", True),
        ("S = functools.lru_cache(lambda: 1)", ": 1", ": 2", True),
        ("S = collections.deque([lambda: 1])", ": 1", ": 2", True),
        ("S = random.Random(1)", "(1)", "(2)", True),
        ("S = threading.Lock(), open(__file__), 1", ", 1", ", 2", True),
        ("S = omegaconf.OmegaConf.create({'a': '???', 'b': 1})", ": 1", ": 2", True),
        ("S = omegaconf.OmegaConf.create({'a': '${boom:}'})", "{'a'", "{ 'a'", False),
        ("S = {'hf_token': 'abcdefgh'}", "abc", "xyz", False),
        ("S = [1]; S.append(S)", "[1]", "[2]", True),
    ],
)
def test_what_counts_of_a_scripts_variables(code_of, preamble, old, new, noticed):
    imports = "import argparse, collections, functools, omegaconf, pathlib, random, threading"
    text = f"{imports}\n{preamble}\ndef train(trial):\n    return S\n"
    assert differ(code_of(text), code_of(text.replace(old, new))) == ["study.py"] * noticed


def test_a_project_may_move_with_its_data_or_without(code_of):
    text = """
from pathlib import Path
INSIDE, BESIDE, FIXED = Path("data").resolve(), Path("../data"), Path(FIXED_AT)
AS_TEXT = str(INSIDE)
def train(trial):
    return INSIDE, BESIDE, FIXED, AS_TEXT
""".replace("FIXED_AT", repr(str(Path("disk").resolve())))
    found = []
    for folder in (Path("one/project").resolve(), Path("two/deeper/project").resolve()):
        folder.mkdir(parents=True)
        os.chdir(folder)
        found.append(code_of(text))
    assert not differ(*found)


def test_a_link_that_leads_to_other_data_is_a_change(code_of):
    text = "import pathlib\nDATA = pathlib.Path('data')\ndef train(trial):\n    return DATA\n"
    os.symlink("small", "data")
    before = code_of(text)
    os.remove("data")
    os.symlink("full", "data")
    assert differ(before, code_of(text)) == ["study.py"]


@pytest.mark.parametrize(
    ("name", "first", "second", "is_same"),
    [
        ("a.yaml", "a: [1, 2]", "# Remark\r\na:\r\n  - 1\r\n  - 2\r\n", True),
        ("a.yaml", "a: 1", "a: '1'", False),
        ("a.yaml", "a: 1", "# @package _global_\na: 1", False),
        ("a.yaml", "a: [1", "a: [2", False),
        ("a.json", '{"a":1}', '{\n "a": 1\n}', True),
        ("a.py", "x = None", "x = ()", False),
        ("a.py", "'One.'\nclass A:\n 'One.'\n a = 1", "class A:\n 'Two.'\n a = 1", True),
        ("a.py", "'[default: 1]'\nimport docopt", "'[default: 2]'\nimport docopt", False),
    ],
)
def test_a_file_counts_by_its_meaning(name, first, second, is_same):
    one, other = (digests.of_file(name, t.encode()) for t in (first, second))
    assert (one == other) == is_same
