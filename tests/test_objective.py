import math

import numpy as np
import pytest

from lightning_qdaq import ArgumentError
from lightning_qdaq.objective import Objective


@pytest.mark.parametrize(("mode", "good", "poor"), [("min", 1, 2), ("max", 2, 1)])
def test_a_number_beats_nan_which_beats_nothing(mode, good, poor):
    objective, order = Objective("y", mode), [good, poor, math.nan, None]
    for i, value in enumerate(order):
        assert [objective.is_better(value, than=other) for other in order] == [
            i < j for j in range(4)
        ]
    scores = [None, math.inf, -math.inf, poor, good]
    assert sorted(scores, key=objective.sort_key)[:2] == [good, poor]


def test_no_direction_is_assumed():
    with pytest.raises(ArgumentError, match="mode='min' or mode='max'"):
        Objective().is_better(1, than=2)


@pytest.mark.parametrize("score", [0, -1, True, 2.0, "3", "final", ["last"]])
def test_a_score_that_is_none_of_the_choices_is_refused(score):
    with pytest.raises(ArgumentError, match="score must be 'best', 'last'"):
        Objective("y", "min", score)


def test_a_count_may_be_numpys_and_needs_a_monitor():
    assert type(Objective("y", "min", np.int64(3)).score) is int
    with pytest.raises(ArgumentError, match="needs a monitor"):
        Objective(None, "min", 3).check()
