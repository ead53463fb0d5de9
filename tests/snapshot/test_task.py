"""What a snapshot does with the values that cannot be sent."""

import enum
import pickle
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

from lightning_qdaq import ArgumentError
from lightning_qdaq.snapshot import task
from lightning_qdaq.snapshot.task import Task, definitions_in
from tests.scripts import by_snapshot, run_script


@pytest.fixture
def script(monkeypatch):
    """``script(text)`` runs the text as ``__main__``, and returns the task of its ``train``."""
    monkeypatch.syspath_prepend(Path.cwd())

    def run(text):
        main = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        monkeypatch.setattr("lightning_qdaq.snapshot.project.calling_frames", list)
        exec(textwrap.dedent(text), vars(main))
        return Task(main.train)

    yield run
    sys.modules.pop("state", None)


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        (
            """
            batches = iter(x for x in "ab")
            def first(): return next(batches)
            def train(trial): return first()
            """,
            "use batches, a generator, .* Create it inside the function",
        ),
        (
            """
            import argparse, mmap
            args = argparse.Namespace(outputs={"map": mmap.mmap(-1, 1)})
            def train(trial): return args
            """,
            r"use args.outputs\['map'\], a mmap",
        ),
        (
            """
            def outer(stream): return lambda trial: stream
            train = outer(x for x in "ab")
            """,
            "use stream, a generator",
        ),
        (
            """
            import state
            state.stream = (x for x in "ab")
            def train(trial): return state.read()
            """,
            "use state.stream, a generator",
        ),
        (
            """
            import torch
            class OnGpu(torch.Tensor):
                device = torch.device("cuda")
            mean = torch.ones(1).as_subclass(OnGpu)
            def train(trial): return mean
            """,
            "use mean, .* on a GPU. Keep it on the CPU",
        ),
    ],
    ids=["global", "nested", "closure", "module", "gpu"],
)
def test_what_the_function_uses_is_refused_by_its_name(script, text, refusal):
    Path("state.py").write_text("stream = None\ndef read(): return next(stream)")
    with pytest.raises(ArgumentError, match=refusal):
        script(text).snapshot()


def test_an_object_that_its_module_makes_again_is_pointed_out(script):
    Path("state.py").write_text("stream = (x for x in 'ab')")
    snapshot = script("from state import stream\ndef train(trial): return stream").snapshot()
    assert any("state.stream" in remark for remark in snapshot.remarks)


def test_a_limit_on_the_size_holds_for_what_the_function_uses(script):
    held = script("data = bytes(2**22)\ndef train(trial): return data")
    with pytest.raises(ArgumentError, match="over 2 MB"):
        held.snapshot(limit=2**21)
    assert not held.has_snapshot


def test_other_names_raise_only_when_they_are_touched():
    text = f"""
        stream, large = (x for x in "ab"), bytearray({task.MAX_UNNAMED_BYTES + 1})

        class Picky(Exception):
            def __init__(self, a, b): super().__init__(a)

        unloadable, fine = Picky(1, 2), 3

        def train(trial):
            for name in ("stream", "large", "unloadable", "fine"):
                try:
                    show(bool(globals()[name]))
                except Exception as error:
                    show(str(error))

        run(train)
    """
    stream, large, unloadable, fine = run_script({"main.py": text}, by_snapshot)
    assert "stream was not sent" in stream
    assert "large was not sent" in large
    assert "unloadable could not be restored" in unloadable
    assert fine == "True"


def test_the_caller_writes_on_after_what_trials_have_appended(script):
    held = script("log = open('log.txt', 'w')\nlog.write('a')\ndef train(trial): log.write('b')")
    pickle.dumps(held)
    with open("log.txt", "a") as trials:
        trials.write("b")
    held.close()
    with sys.modules["__main__"].log as log:
        log.write("c")
    assert Path("log.txt").read_text() == "abc"


def test_parameters_are_copies_whose_classes_are_the_programs_own():
    class Norm(enum.Enum):
        BATCH = 1

    params = {"norm": Norm.BATCH, "widths": [1, 2]}
    held = Task(print, definitions_in(params.values()))
    copied, function = held.unpack_arguments(held.pack_arguments(params, None))
    assert (copied, function) == (params, print)
    assert copied["widths"] is not params["widths"]
