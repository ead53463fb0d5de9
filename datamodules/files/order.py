"""Tells from its labels whether a whole training set has the official order."""

from __future__ import annotations

import hashlib

import numpy as np

from lightning_qdaq.datamodules.catalog import OFFICIAL_TRAIN, PublishedSpec
from lightning_qdaq.datamodules.images import Integers


def official_rows(labels: Integers, spec: PublishedSpec) -> Integers | None:
    """Return the rows in the official order, if they are the official batches in any order.

    Hugging Face's CIFAR-10 has them as they lie in the archive, where the fourth comes first.
    """
    if not spec.label_md5s or len(labels) % len(spec.label_md5s):
        return None
    batches = np.arange(len(labels)).reshape(len(spec.label_md5s), -1)
    found = [
        hashlib.md5(labels[rows].astype(np.uint8).tobytes(), usedforsecurity=False).hexdigest()
        for rows in batches
    ]
    if sorted(found) != sorted(spec.label_md5s):
        return None
    return batches[[found.index(md5) for md5 in spec.label_md5s]].ravel()


def is_out_of_order(labels: Integers, spec: PublishedSpec) -> bool:
    """A part of the training set has no official order, and so is never out of it."""
    if len(labels) != OFFICIAL_TRAIN:
        return False
    if not spec.label_md5s:
        return bool((np.diff(labels) >= 0).all())  # Sorted by class.
    rows = official_rows(labels, spec)
    return rows is None or bool((np.diff(rows) != 1).any())
