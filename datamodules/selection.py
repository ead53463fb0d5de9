"""Choose the images for training and validation, with a user's own labels and indices."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lightning_qdaq.datamodules import arguments
from lightning_qdaq.datamodules.catalog import PublishedSpec, Spec
from lightning_qdaq.datamodules.files.order import is_out_of_order
from lightning_qdaq.datamodules.images import Integers
from lightning_qdaq.datamodules.randomness import stream
from lightning_qdaq.datamodules.source import Source
from lightning_qdaq.errors import ArgumentError, DataError


@dataclass(frozen=True, eq=False)
class SampleSelection:
    labels: Integers | None
    indices: Integers | None

    @classmethod
    def checked(cls, spec: Spec, train_labels: object, train_indices: object) -> SampleSelection:
        """Make the checks that need no files."""
        labels = arguments.whole_numbers("train_labels", train_labels)
        if labels is not None and labels.max() >= len(spec.classes):
            raise ArgumentError(
                f"train_labels[{labels.argmax()}] is {labels.max()}, but the classes of "
                f"{spec.name} are 0 to {len(spec.classes) - 1}."
            )
        indices = arguments.whole_numbers("train_indices", train_indices)
        if indices is not None:
            indices, counts = np.unique(indices, return_counts=True)
            if counts.max() > 1:
                raise ArgumentError(
                    f"train_indices holds {indices[counts.argmax()]} more than once, but an epoch "
                    "has each image once. To oversample, use DataLoader(loader.dataset, "
                    "sampler=...)."
                )
        return cls(labels, indices)

    def check_against(self, true_labels: Integers, source: Source) -> None:
        count = len(true_labels)
        if self.labels is not None and len(self.labels) != count:
            raise ArgumentError(
                f"train_labels has {len(self.labels):,} labels, but needs one for each of the "
                f"{count:,} training images, also for those that are not trained on."
            )
        if self.indices is not None and self.indices[-1] >= count:
            raise ArgumentError(
                f"train_indices holds {self.indices[-1]}, but the training images are 0 to "
                f"{count - 1}."
            )
        given = self.labels is not None or self.indices is not None
        checks = given and source.verify
        spec = source.spec
        if checks and isinstance(spec, PublishedSpec) and is_out_of_order(true_labels, spec):
            raise DataError(
                f"train_labels and train_indices count in the official order, but the copy of "
                f"{spec.name} in {source.root} has another, as folders of images do. Use the "
                "official files, or pass verify=False to count in this copy's order, which is "
                "that of load_dataset."
            )

    def count_among(self, rows: Integers) -> int:
        """Return how many of ``rows`` were chosen for training."""
        return 0 if self.indices is None else int(np.isin(rows, self.indices).sum())


def split(
    labels: Integers,
    *,
    val_size: int,
    train_size: int | None,
    seed: int,
    among: Integers | None = None,
) -> tuple[Integers, Integers]:
    """Return the rows for training and for validation.

    The classes are shuffled one by one and dealt in turn, so any stretch of the result is balanced.
    Validation takes the start: it does not depend on ``train_size``, and a smaller training set is
    part of a larger one. ``among`` limits the training rows, and leaves validation as it is.
    """
    left = len(labels) - val_size
    if left < 1:
        raise ArgumentError(
            f"val_size={val_size} leaves none of the {len(labels):,} training images to train on. "
            "Pass a smaller val_size."
        )
    if train_size is not None and train_size > left:
        raise ArgumentError(
            f"train_size={train_size} is more than the {left:,} training images that "
            f"val_size={val_size} leaves. Pass a smaller train_size or val_size."
        )
    random = stream(seed)
    counts = np.bincount(labels)
    turns = np.full((counts.max(), len(counts)), -1, np.int64)
    for label, count in enumerate(counts):
        turns[:count, label] = random.permutation(np.flatnonzero(labels == label))
    dealt = turns[turns >= 0]
    train = dealt[val_size:]
    if among is not None:
        train = train[np.isin(train, among)]
        if len(train) < (train_size or 1):
            raise ArgumentError(
                f"val_size={val_size} leaves {len(train):,} of the {len(among):,} images in "
                f"train_indices, and training needs {train_size or 1:,}. Pass more train_indices, "
                "or a smaller train_size or val_size."
            )
    return train[:train_size], dealt[:val_size]
