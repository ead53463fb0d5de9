import pytest

from lightning_qdaq.store.identity import config_id, decode, encode, encode_params
from lightning_qdaq.store.rows import matching, part_key, row_key, rows_with


def test_the_folds_of_a_row_share_its_key():
    a, b = (encode_params({"lr": 0.1, "fold": fold}) for fold in (0, 1))
    assert row_key(a, ["fold"]) == row_key(b, ["fold"]) != row_key(a) == config_id(a)
    assert part_key(a, ["fold"]) != part_key(b, ["fold"])


@pytest.mark.parametrize(
    ("held", "wanted", "found"),
    [
        ([1, 1.0, 2], 1, [0]),
        ([1, 1.0, 2], 1.0, [1]),
        ([1.0, 2.0], 2, [1]),
        ([dict, list], "list", [1]),
        ([decode(encode(dict)), decode(encode(list))], list, [1]),
        ([decode(encode([dict])), [1]], [dict], [0]),
        ([1, 2], object(), []),
    ],
)
def test_a_value_is_found_by_the_strictest_likeness_that_finds_any(held, wanted, found):
    assert matching({"x": wanted}, range(len(held)), lambda index: {"x": held[index]}) == found


def test_a_row_with_no_further_parameters_is_preferred():
    rows = [{"opt": "sgd", "momentum": 0.9}, {"opt": "sgd"}]
    assert matching({"opt": "sgd"}, rows, dict) == rows
    assert rows_with({"opt": "sgd"}, rows, dict) == [{"opt": "sgd"}]
