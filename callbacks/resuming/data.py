"""Tell whether a resumed fit has the training data of its checkpoint, without loading a sample."""

from __future__ import annotations

import hashlib
import numbers
import os
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from lightning_qdaq.private.fit_loop import train_loaders
from lightning_qdaq.private.loaders import users_sampler

_ROWS, _COLUMNS = 16, 8
_MOST_DATASETS = 64


class DataChange(IntEnum):
    """How training data differs from a checkpoint's, from the least to the most certain."""

    NONE = 0
    ATTRIBUTES = 1  # A data set's own arrays or lists differ. They may be a split, or a cache.
    SIZE = 2  # More or fewer samples, and no sign of a split.
    SAMPLES = 3  # Other indices, or other values in as many samples.


@dataclass(frozen=True)
class DataDigest:
    """A small description of one rank's training data.

    Values are kept and not hashed, since another machine may round them otherwise.

    Attributes:
        batches: How many an epoch has. ``None`` if the loaders have no length.
        sizes: The length of each data set.
        splits: A hash of each list of indices, as of a ``Subset`` or a sampler.
        samples: Some values of the data sets that are plain tensors or lists.
        attributes: Some values of what other data sets hold for each sample.
    """

    batches: int | None
    sizes: list[int] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    samples: list[float] = field(default_factory=list)
    attributes: list[float] = field(default_factory=list)

    def change_since(self, earlier: DataDigest) -> DataChange:
        if self.splits != earlier.splits:
            return DataChange.SAMPLES
        if self.sizes != earlier.sizes:
            return DataChange.SIZE
        if not _are_close(self.samples, earlier.samples):
            return DataChange.SAMPLES
        if not _are_close(self.attributes, earlier.attributes):
            return DataChange.ATTRIBUTES
        return DataChange.NONE


def digest_training_data(trainer: Any) -> DataDigest:
    batches = trainer.num_training_batches
    digest = DataDigest(None if batches == float("inf") else int(batches))
    for loader in train_loaders(trainer):
        _add_split(digest, users_sampler(loader))
        for dataset in _datasets_within(getattr(loader, "dataset", None)):
            _add_split(digest, dataset)
            _add_contents(digest, dataset)
    return digest


def _datasets_within(outermost: object) -> Iterator[Sized]:
    """Yield a data set and those that it wraps, as a ``Subset`` or a ``ConcatDataset`` does."""
    pending = [outermost]
    for _ in range(_MOST_DATASETS):
        if not pending:
            return
        dataset = pending.pop(0)
        if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset):
            yield dataset
        attributes = getattr(dataset, "__dict__", {})
        inner = [*attributes.values(), *_as_list(attributes.get("datasets"))]
        pending += [each for each in inner if isinstance(each, Dataset)]


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _add_split(digest: DataDigest, owner: object) -> None:
    indices = getattr(owner, "__dict__", {}).get("indices")
    if isinstance(indices, torch.Tensor):
        indices = indices.tolist()
    if not isinstance(indices, list | tuple | range | np.ndarray) or len(indices) == 0:
        return
    if isinstance(indices[0], numbers.Integral):
        ordered = np.sort(np.asarray(indices, dtype=np.int64))
        digest.splits.append(hashlib.sha256(ordered.tobytes()).hexdigest()[:16])


def _add_contents(digest: DataDigest, dataset: Sized) -> None:
    size = len(dataset)
    digest.sizes.append(size)
    columns = dataset.tensors if isinstance(dataset, TensorDataset) else [dataset]
    for column in columns:
        digest.samples.extend(_some_values(column))
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) != 0
        if is_sequence and name not in ("indices", "tensors") and _length(value) == size:
            digest.attributes.extend(_some_values(value))


def _length(sequence: Any) -> int:
    return len(sequence) if isinstance(sequence, list | tuple) else sequence.shape[0]


def _some_values(sequence: Any) -> list[float]:
    """Return numbers from rows that are spread over a list, an array or a data frame."""
    if hasattr(sequence, "iloc"):
        sequence = sequence.iloc[:: len(sequence) // _ROWS + 1].to_numpy()
    if not isinstance(sequence, list | tuple | range | np.ndarray | torch.Tensor):
        return []
    rows = range(0, len(sequence), len(sequence) // _ROWS + 1)
    return [number for row in rows for number in _numbers_in(sequence[row])]


def _numbers_in(value: Any) -> list[float]:
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_meta):
        return []
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        flat = value.reshape(-1)
        value = flat[:: len(flat) // _COLUMNS + 1].tolist()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for item in value[:_COLUMNS] for number in _numbers_in(item)]
    if isinstance(value, str | os.PathLike):  # By its last part, since data may have moved.
        name = os.fsencode(os.path.basename(value))
        return [float(byte) for byte in hashlib.sha256(name).digest()[:2]]
    return [float(value)] if isinstance(value, int | float) else []


def _are_close(these: list[float], those: list[float]) -> bool:
    if len(these) != len(those):
        return False
    return bool(np.allclose(these, those, rtol=1e-4, atol=1e-5, equal_nan=True))
