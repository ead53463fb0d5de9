import dataclasses
import enum
import functools
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from lightning_qdaq.store.identity import decode, encode
from lightning_qdaq.sweep.planning.space import make_trials


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Shape:
    width: int


def id_of(params, seed=0):
    return make_trials(params, [seed], ())[0].id


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
scalars |= st.binary() | st.complex_numbers(allow_nan=False) | st.frozensets(st.integers())
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)

EVERY_KIND = {
    "plain": [None, True, 1, 1.0, "é", math.inf],
    "containers": [(1,), {2, 1}, {"b": 1, "a": 2}, range(3), b"x", 1j],
    "code": [Path("a/b"), Colour.RED, Shape, Shape(2), id_of, math.sin, functools.partial(max, 1)],
}


def test_ids_are_the_same_in_every_release(monkeypatch):
    for own in list(globals().values()):  # A class's module is part of an id.
        if getattr(own, "__module__", None) == __name__ and callable(own):
            monkeypatch.setattr(own, "__module__", "tests.sweep.test_values")
    assert id_of({}) == "f6fa7209ef1b"
    assert id_of({"lr": 0.1, "optimizer": "sgd"}, seed=2) == "47d0890f1bf6"
    assert id_of(EVERY_KIND) == "6099f2ef9fc7"


def test_equal_values_of_different_kinds_are_different_trials():
    kinds = [1, 1.0, True, "1", [1], (1,), {1}, Path("1"), {"tuple": [1]}]
    assert len({id_of({"x": value}) for value in kinds}) == len(kinds)


def test_numpy_scalars_are_python_numbers():
    (trial,) = make_trials({"lr": np.float64(0.5), "sizes": [np.int32(3)]}, [0], ())
    assert repr(trial.params) == "{'lr': 0.5, 'sizes': [3]}"
    assert trial.id == id_of({"lr": 0.5, "sizes": [3]})


@given(st.dictionaries(st.text(min_size=1), values))
def test_the_order_of_keys_does_not_matter(params):
    assert id_of(params) == id_of(dict(reversed(params.items()))) != id_of(params, seed=1)


@given(values)
def test_plain_values_come_back_from_json(value):
    assert decode(json.loads(json.dumps(encode(value)))) == value


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Colour.RED, "Colour.RED"),
        (Shape, "Shape"),
        (Shape(2), "Shape(width=2)"),
        (functools.partial(np.add, 1), "partial(add, 1)"),
    ],
)
def test_code_comes_back_as_text(value, text):
    assert decode(encode(value)) == text
