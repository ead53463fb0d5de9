import math

import numpy as np
import pytest

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.runtime.values import plain_report


@pytest.mark.parametrize(
    "value",
    [np.broadcast_to(0.0, (10**6, 10**6)), "x" * 10**6, [[0] * 1000] * 1000],
    ids=["array", "text", "lists"],
)
def test_a_large_report_is_refused_by_the_metrics_name(value):
    with pytest.raises(ArgumentError, match=r"'preds'.*100,000 values"):
        plain_report({"acc": 1, "preds": value})


def test_absurd_names_and_nesting_are_refused_in_a_short_message():
    circle = []
    circle.append(circle)
    long_names = {f"{n:01000}": 1 for n in range(10_000)}
    for metrics in ({"k" * 10**7: 1}, {"a": {"k" * 10**7: 1}}, {"a": circle}, long_names):
        with pytest.raises(ArgumentError, match=r"limit|holds itself") as raised:
            plain_report(metrics)
        assert len(str(raised.value)) < 1200


def test_what_is_within_the_limit_is_kept():
    report = plain_report({"preds": np.zeros(50_000), "huge": 10**5000})
    assert report == {"preds": [0] * 50_000, "huge": math.inf}
