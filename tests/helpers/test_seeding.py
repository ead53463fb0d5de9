import os
import random

import numpy as np
import pytest
import torch

from lightning_qdaq import ArgumentError, set_seed


def draws(seed):
    set_seed(seed)
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_a_seed_decides_every_generator_and_reaches_lightning():
    assert draws(0) == draws(np.int64(0))
    assert not set(draws(0)) & set(draws(2**32 - 1))
    assert (os.environ["PL_GLOBAL_SEED"], os.environ["PL_SEED_WORKERS"]) == (str(2**32 - 1), "1")


@pytest.mark.parametrize("seed", [None, -1, 2**32, 0.5, "1", True])
def test_what_is_no_seed_is_refused(seed):
    with pytest.raises(ArgumentError, match="from 0 to 4294967295"):
        set_seed(seed)
