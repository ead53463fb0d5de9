import numpy as np
import pytest
from hypothesis import given, strategies as st

from lightning_qdaq import ArgumentError
from lightning_qdaq.datamodules.selection import split

LABELS = np.random.default_rng(0).permutation(200) % 10


@given(val_size=st.integers(0, 100), train_size=st.integers(1, 100), seed=st.integers())
def test_the_parts_are_disjoint_balanced_and_nested(val_size, train_size, seed):
    train, val = split(LABELS, val_size=val_size, train_size=train_size, seed=seed)
    assert (len(train), len(val), len({*train, *val})) == (
        train_size,
        val_size,
        train_size + val_size,
    )
    for part in (train, val):
        assert np.ptp(np.bincount(LABELS[part], minlength=10)) <= 1
    rest, same_val = split(LABELS, val_size=val_size, train_size=None, seed=seed)
    assert np.array_equal(val, same_val)
    assert set(train) <= set(rest) == set(range(200)) - set(val)


def test_uneven_classes_lose_no_image():
    labels = np.array([0] * 7 + [1] + [3] * 2)
    train, val = split(labels, val_size=3, train_size=None, seed=0)
    assert labels[val].tolist() == [0, 1, 3]
    assert sorted([*train, *val]) == list(range(10))


def test_a_seed_means_the_same_split_in_every_release():
    def held_out(seed):
        return split(np.arange(100) % 2, val_size=4, train_size=None, seed=seed)[1].tolist()

    assert held_out(0) == [30, 91, 50, 17]
    assert held_out(1) != held_out(0)


@pytest.mark.parametrize(
    ("val_size", "train_size", "message"),
    [(200, None, "leaves none of the 200"), (50, 151, "more than the 150")],
)
def test_sizes_that_do_not_fit_are_refused(val_size, train_size, message):
    with pytest.raises(ArgumentError, match=message):
        split(LABELS, val_size=val_size, train_size=train_size, seed=0)
