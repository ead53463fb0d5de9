import dataclasses
import hashlib

import numpy as np
import pytest
import torch

from lightning_qdaq import ArgumentError, CIFARDataModule, DataError
from lightning_qdaq.datamodules.catalog import CIFAR10, CIFAR100
from lightning_qdaq.datamodules.files import order
from tests.datamodules.files import Sample, joined, opened, same

NOISY = np.random.default_rng(1).integers(10, size=100)


@pytest.fixture
def root(sample, tmp_path):
    return sample.python(tmp_path)


def rows_of(loader, sample):
    """Tell each image by its pixels."""
    mean, std = torch.tensor([CIFAR10.mean, CIFAR10.std])[:, :, None, None]
    images, labels = joined(loader)
    pixels = ((images * std + mean) * 255).round().byte().numpy()
    known = [image.tobytes() for image in sample.train[0]]
    return [known.index(image.tobytes()) for image in pixels], labels.tolist()


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_only_the_chosen_images_are_trained_on_with_the_given_labels(device, root, sample):
    options = {"recipe": "none", "val_size": 20}
    data = opened(root, train_labels=NOISY, train_indices=range(70, 10, -1), **options)
    held_out, _ = rows_of(data.val_dataloader(), sample)
    with pytest.warns(UserWarning, match=r"11 of the images .* held out .* 49 are trained on"):
        loader = data.train_dataloader().to(device)
    rows, labels = rows_of(loader, sample)
    assert sorted(rows) == sorted(set(range(11, 71)) - set(held_out))
    assert labels == NOISY[rows].tolist()
    assert sorted(loader.dataset.targets) == sorted(labels)
    plain = opened(root, **options)
    assert same(data.val_dataloader(), plain.val_dataloader())
    assert same(data.test_dataloader(), plain.test_dataloader())


def test_train_size_counts_among_the_chosen(root, sample):
    data = opened(root, recipe="none", train_indices=np.arange(30), train_size=9)
    rows, labels = rows_of(data.train_dataloader(), sample)
    assert max(rows) < 30
    assert np.bincount(labels).tolist() == [3, 3, 3]


def test_labels_may_come_in_any_usual_container_and_are_copied(root, tmp_path):
    np.save(tmp_path / "noisy.npy", NOISY)
    expected = list(opened(root, train_labels=NOISY.tolist(), seed=0).train_dataloader())
    own = NOISY.copy()
    kinds = [torch.tensor(NOISY), NOISY[:, None].astype(np.uint8), NOISY * 1.0, "noisy.npy", own]
    modules = [opened(root, train_labels=labels, seed=0) for labels in kinds]
    own[:] = 0
    assert all(same(data.train_dataloader(), expected) for data in modules)


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [
        ({"train_labels": [0, 10]}, r"train_labels\[1\] is 10, but the classes .* 0 to 9"),
        ({"train_labels": [0, -1]}, r"train_labels\[1\] is -1"),
        ({"train_labels": [0, np.nan]}, r"train_labels\[1\] is nan"),
        ({"train_labels": np.eye(10)}, r"flat list .* shape \(10, 10\)"),
        ({"train_labels": ["cat"]}, "flat list of whole numbers"),
        ({"train_labels": "missing.npy"}, "train_labels .*missing.npy"),
        ({"train_labels": NOISY[:80]}, "has 80 labels, but needs one for each of the 100"),
        ({"train_indices": []}, "with at least one"),
        ({"train_indices": [0.5]}, r"train_indices\[0\] is 0.5"),
        ({"train_indices": NOISY > 3}, "not a mask"),
        ({"train_indices": [1, 7, 7]}, "holds 7 more than once"),
        ({"train_indices": [100]}, "training images are 0 to 99"),
        ({"train_indices": [1, 2], "train_size": 3}, "leaves 2 of the 2 .* needs 3"),
    ],
)
def test_what_cannot_be_meant_is_refused(wrong, problem, root):
    with pytest.raises(ArgumentError, match=problem):
        opened(root, **wrong)


def test_a_whole_copy_in_another_order_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "OFFICIAL_TRAIN", 100)
    Sample().folders(tmp_path)
    with pytest.raises(DataError, match=r"count in the official order.*verify=False"):
        CIFARDataModule(tmp_path, val_size=0, train_labels=NOISY, download=False).setup()
    assert len(opened(tmp_path, train_labels=NOISY).train_dataloader().dataset) == 100
    assert opened(tmp_path, verify=True).train_dataloader()


def test_the_order_is_told_from_the_labels():
    labels = np.random.default_rng(0).integers(10, size=50_000)
    md5s = [hashlib.md5(part.astype(np.uint8)).hexdigest() for part in np.split(labels, 5)]
    spec = dataclasses.replace(CIFAR10, label_md5s=tuple(md5s))
    copies = [labels, np.roll(labels, 10_000), np.roll(labels, 1), np.sort(labels)]
    assert [order.is_out_of_order(copy, spec) for copy in copies] == [False, True, True, True]
    assert [order.is_out_of_order(copy, CIFAR100) for copy in copies[::3]] == [False, True]
