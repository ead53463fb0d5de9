import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils.data import ChainDataset, DataLoader

from lightning_qdaq.callbacks.base import count_samples
from lightning_qdaq.callbacks.timing.advice import loader_advice
from lightning_qdaq.callbacks.timing.phases import PHASES
from lightning_qdaq.callbacks.timing.usage import Usage, phase_table
from lightning_qdaq.private.loaders import NO_WORKERS_NEEDED


def usage(samples=100, **seconds):
    return Usage(dict.fromkeys(PHASES, 0.0) | seconds, batches=10, samples=samples)


@given(st.lists(st.just(0.0) | st.floats(1e-6, 1e6), min_size=6, max_size=6).filter(any))
def test_the_printed_shares_add_up_to_exactly_100(seconds):
    table = phase_table("fit", [usage(**dict(zip(PHASES, seconds, strict=True)))])
    assert sum(int(share.replace(".", "")) for share in re.findall(r"([\d.]+)%", table)) == 1000


def test_ranks_that_keep_pace_get_no_remark():
    ranks = [usage(data=1, forward=4, backward=5), usage(data=1.2, forward=4.3, backward=4.5)]
    assert "lags" not in phase_table("fit", ranks)


def test_a_run_too_short_to_judge_gets_no_remark():
    table = phase_table("fit", [usage(data=0.02, forward=0.001), usage(forward=0.001)])
    assert not re.search("bottleneck|lags", table)


def test_the_rank_that_waits_in_its_forward_pass_is_not_the_one_blamed():
    ranks = [usage(data=1, forward=9), usage(data=1, forward=9), usage(data=6, forward=4)]
    assert "Rank 2 lags" in phase_table("fit", ranks)


def test_a_slow_device_is_named():
    ranks = [usage(forward=6, backward=4), usage(forward=2, backward=8)]
    assert re.search("Rank 0 lags.* forward phase", phase_table("fit", ranks))


def test_batches_are_counted_when_samples_cannot_be():
    assert "10 batches, 5.0 batches/s" in phase_table("fit", [usage(samples=0, forward=2)])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("make_loader", "words"),
    [
        (lambda: DataLoader(range(4)), "more num_workers or cheaper"),
        (lambda: DataLoader(range(4), num_workers=4096), "already have all cores"),
        (lambda: DataLoader(ChainDataset([])), "divides its samples"),
        (lambda: DataLoader(range(4), num_workers=NO_WORKERS_NEEDED), "uses no workers"),
        (lambda: [1, 2], "Let the list prepare"),
    ],
)
def test_the_advice_fits_the_loader(make_loader, words):
    advice = loader_advice([make_loader()], ranks_on_node=1)
    assert words in phase_table("fit", [usage(data=9, forward=1)], advice)


@dataclass
class Batch:
    name: str
    images: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (torch.ones(3, 2), 3),
        ([np.ones((3, 2)), torch.ones(7)], 3),
        ({"task": "a", "scale": torch.tensor(1.0), "x": (torch.ones(3),)}, 3),
        (Batch("a", torch.ones(3)), 3),
        ([("a", "b", "c"), torch.ones(7)], 3),
        (("task", torch.ones(3)), 3),
        ({"task": "a"}, 0),
        ([], 0),
        (None, 0),
    ],
)
def test_samples_are_counted_in_any_usual_batch(batch, samples):
    assert count_samples(batch) == samples
