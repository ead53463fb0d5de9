import os
from pathlib import Path

import pytest
from hypothesis import example, given, strategies as st

from lightning_qdaq import Command
from lightning_qdaq.command.overrides import override
from tests.sweeping import sweep

parser = pytest.importorskip("hydra.core.override_parser.overrides_parser").OverridesParser.create()

TEXTS = st.text("ab1e.-\\'\" ,=:[]{}()$é", max_size=6) | st.sampled_from(["null", "True", "1e-3"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS
KEYS = st.sampled_from(["a", "b.c", "x y", "k=v", 1])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4
)


@given(VALUES)
@example(["a\\", "\\'", "a,b", "", "inf", 1e-05])
def test_hydra_reads_each_value_as_it_was(value):
    parsed = parser.parse_override(override("+model.x", value))
    assert not parsed.is_sweep_override()
    assert repr(parsed.value()) == repr(value)


def test_overrides_leave_out_labels_and_set_none():
    command = Command("app {overrides}", labels="row")
    assert command.arguments({"row": "a", "lr": 1, "ema": None}) == ["app", "lr=1", "ema=null"]


def test_a_parameter_may_be_named_overrides():
    command = Command("app --set={overrides} {overrides}")
    command.check(["overrides"])
    assert command.arguments({"overrides": "a"}) == ["app", "--set=a", "a"]


@pytest.mark.parametrize("out", ["out", "lr=1,2"])
def test_the_paths_of_a_folder_of_format_1_fit_an_override(out):
    Path("job.sh").write_text(
        '[ "$4" = "${4#ckpt}" ] || { printf "%s\\n" "$@" > seen; cat "${4#ckpt=}"; exit; }; exit 1'
    )
    command = Command("sh job.sh {x} --dir={dir} hydra.run.dir={dir} ckpt={checkpoint}")
    (failed,) = sweep(command, {"x": 1}, out=out, on_failure="continue")
    old = failed.dir.rename(failed.dir.with_name(f"x=1_seed=0-{failed.id}"))
    journal = Path(out, "journal.jsonl")
    journal.write_text(journal.read_text().replace(failed.dir.name, old.name))
    (old / "checkpoints").mkdir(exist_ok=True)
    (old / "checkpoints/last.ckpt").write_text("weights")

    (result,) = sweep(command, {"x": 1}, out=out)
    _, option, *overrides = Path("seen").read_text().splitlines()
    folder, checkpoint = (parser.parse_override(text).value() for text in overrides)
    assert (option, checkpoint) == (f"--dir={old}", f"{folder}/checkpoints/last.ckpt")
    assert result.log.read_text().endswith("weights")
    assert os.path.exists(folder) == (out == "out")
