"""Small data sets in each of CIFAR's forms."""

import hashlib
import io
import json
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from lightning_qdaq import CIFARDataModule, load_dataset
from lightning_qdaq.datamodules.catalog import CIFAR10


def noisy(image):
    """A transform that draws from each of the global generators."""
    return to_tensor(image) + random.random() + np.random.rand() + torch.rand(())


class Sample:
    """Random images. They are sorted by label, which is the only order that folders can have."""

    def __init__(self, spec=CIFAR10, train=100, test=20, seed=0):
        self.spec = spec
        random = np.random.default_rng(seed)
        self.train, self.test = (
            (
                random.integers(256, size=(count, 3, 32, 32), dtype=np.uint8),
                np.sort(np.arange(count) % len(spec.classes)),
            )
            for count in (train, test)
        )

    def _batches(self, layout):
        parts = zip(*(np.array_split(a, len(layout.train)) for a in self.train), strict=True)
        for name, (pixels, labels) in zip(layout.batches, [*parts, self.test], strict=True):
            yield name, pixels.reshape(len(pixels), -1), labels

    def python(self, root, protocol=4):
        layout = self.spec.python
        records = {
            name: {"data": pixels, layout.labels_key: labels.tolist()}
            for name, pixels, labels in self._batches(layout)
        }
        records[layout.meta] = {layout.names_key: list(self.spec.classes)}
        files = {name: pickle.dumps(record, protocol) for name, record in records.items()}
        return _write(root / layout.folder, files)

    def binary(self, root):
        layout = self.spec.binary
        files = {layout.meta: "\n".join([*self.spec.classes, "", ""]).encode()}
        for name, pixels, labels in self._batches(layout):
            coarse_and_fine = [labels // 5, labels][-layout.label_bytes :]
            files[name] = np.column_stack([*coarse_and_fine, pixels]).astype(np.uint8).tobytes()
        return _write(root / layout.folder, files)

    def folders(self, root, extension=".png"):
        for split, (pixels, labels) in (("train", self.train), ("test", self.test)):
            for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
                path = root / split / self.spec.classes[label] / f"{number:04}{extension}"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image.transpose(1, 2, 0)).save(path)
        return root

    def parquet(self, folder, names=None, shards=1):
        """As Hugging Face's datasets library writes them."""
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        column = self.spec.python.labels_key.removesuffix("s")
        features = {"img": {"_type": "Image"}, column: {"names": names or self.spec.classes}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        folder.mkdir(parents=True, exist_ok=True)
        for split, (pixels, labels) in (("train", self.train), ("test", self.test)):
            for shard, rows in enumerate(np.array_split(np.arange(len(labels)), shards)):
                images = [{"bytes": _png(pixels[row]), "path": None} for row in rows]
                table = arrow.table({"img": images, column: labels[rows]}, metadata=metadata)
                parquet.write_table(table, folder / f"{split}-{shard:05}-of-{shards:05}.parquet")
        return folder

    def assert_read_from(self, root, verify=False, download=False, **options):
        for train, (pixels, labels) in ((True, self.train), (False, self.test)):
            dataset = load_dataset(
                self.spec.name,
                train,
                root,
                pil_to_tensor,
                verify=verify,
                download=download,
                **options,
            )
            assert np.array_equal(torch.stack([image for image, _ in dataset]), pixels)
            assert [label for _, label in dataset] == labels.tolist()
            assert dataset.classes == list(self.spec.classes)


def _png(image):
    Image.fromarray(image.transpose(1, 2, 0)).save(buffer := io.BytesIO(), "PNG", compress_level=0)
    return buffer.getvalue()


def _write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def packed(folder, *extras):
    """Return a .tar.gz of ``folder``, and of further (TarInfo, content) pairs."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name)
        for member, content in extras:
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(folder, *extras):
    """Return a .zip of ``folder``, and of further (name, content) pairs."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder.parent))
        for name, content in extras:
            archive.writestr(name, content)
    return buffer.getvalue()


def make_official(folder, monkeypatch, spec=CIFAR10):
    """Let the files in ``folder`` count as the official ones."""
    for path in folder.iterdir():
        monkeypatch.setitem(spec.python.md5, path.name, hashlib.md5(path.read_bytes()).hexdigest())


def opened(root, name="cifar-10", **options):
    data = CIFARDataModule(
        root, name, **{"val_size": 0, "verify": False, "download": False, **options}
    )
    data.setup()
    return data


def synthetic(**options):
    defaults = {"train_size": 40, "val_size": 20, "batch_size": 16}
    return CIFARDataModule(name="synthetic", **{**defaults, **options})


def joined(batches):
    """Return all images as one tensor, and all labels as another."""
    return tuple(torch.cat(part) for part in zip(*batches, strict=True))


def same(first, second):
    """Whether two sequences of batches are equal to the bit."""
    first, second = list(first), list(second)
    assert first
    return len(first) == len(second) and all(
        torch.equal(a, b)
        for pair in zip(first, second, strict=True)
        for a, b in zip(*pair, strict=True)
    )


def checksum(batches):
    """A number that changes if any pixel or label moves, but not with a processor's rounding."""
    images, labels = joined(batches)
    values = torch.cat([images.flatten(), labels]).double()
    return (values @ torch.arange(len(values), dtype=torch.float64).cos()).item()
