import inspect
import re
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from lightning_qdaq import run_sweep
from lightning_qdaq.options import Options

OPTIONS = fields(Options)


def test_run_sweep_has_their_signature_and_describes_each():
    parameters = inspect.signature(run_sweep).parameters
    assert list(parameters) == [option.name for option in OPTIONS]
    assert [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY] == ["fn", "grid"]
    assert all(f"\n    {option.name}: " in run_sweep.__doc__ for option in OPTIONS)
    with pytest.raises(TypeError, match="unexpected keyword argument 'seed'"):
        run_sweep(print, seed=1)


def test_the_manuals_table_has_each_with_its_default():
    page = (Path(__file__).parents[1] / "docs/reference.md").read_text("utf-8")
    table = page.partition("| Argument | Meaning |")[2].partition("\n\n")[0]
    cells = "".join(re.findall(r"^\|([^|]*)", table, re.M))
    listed = {
        name: eval(default or "None") for name, default in re.findall(r"`(\w+)=?(.*?)`", cells)
    }
    assert listed == {o.name: o.default for o in OPTIONS if o.default is not MISSING}
