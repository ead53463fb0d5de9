import dataclasses
import hashlib
import shutil
import sys

import numpy as np
import pytest

from lightning_qdaq import DataError
from lightning_qdaq.datamodules.catalog import CIFAR10, CIFAR100
from lightning_qdaq.datamodules.files import archive
from lightning_qdaq.datamodules.files.parquet import read_parquet
from tests.datamodules.files import Sample, opened

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

TRAIN, TEST = (f"{split}-00000-of-00001.parquet" for split in ("train", "test"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("spec", "folder"),
    [
        (CIFAR10, "."),
        (CIFAR10, "plain_text"),
        (CIFAR10, "cifar10/plain_text"),
        (CIFAR10, "datasets--uoft-cs--cifar10/snapshots/0b27149/plain_text"),
        (CIFAR100, "cifar100/cifar100"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_download_a_clone_and_the_hubs_cache_are_read(spec, folder, tmp_path):
    sample = Sample(spec)
    inner = sample.parquet(tmp_path / folder)
    for root in (tmp_path, tmp_path / folder.partition("/")[0], inner, inner / TRAIN):
        sample.assert_read_from(root)


def test_a_split_may_be_a_folder_of_parts(sample, tmp_path):
    for file in list(sample.parquet(tmp_path, shards=2).iterdir()):
        split, shard = file.name.split("-")[:2]
        (tmp_path / split).mkdir(exist_ok=True)
        file.rename(tmp_path / split / f"{shard}.parquet")
    sample.assert_read_from(tmp_path)


def test_the_official_batches_are_put_back_in_their_order(sample, tmp_path):
    pixels, labels = sample.train
    md5s = [hashlib.md5(part.astype(np.uint8)).hexdigest() for part in np.split(labels, 5)]
    as_archived = np.arange(100).reshape(5, -1)[[3, 2, 1, 4, 0]].ravel()
    sample.train = pixels[as_archived], labels[as_archived]
    sample.parquet(tmp_path)
    spec = dataclasses.replace(CIFAR10, label_md5s=tuple(md5s))
    images = read_parquet(spec, [tmp_path / TRAIN], [tmp_path / TEST])
    assert np.array_equal(images.pixels, np.concatenate([pixels, sample.test[0]]))
    assert np.array_equal(images.labels[:100], labels)


def test_labels_follow_the_class_names(sample, tmp_path):
    backwards = Sample()
    backwards.train, backwards.test = ((x, 9 - y) for x, y in (sample.train, sample.test))
    sample.assert_read_from(backwards.parquet(tmp_path / "a", CIFAR10.classes[::-1]))
    respelled = ["Airplane", "car", *CIFAR10.classes[2:]]
    sample.assert_read_from(sample.parquet(tmp_path / "b", respelled))


def test_all_parts_and_no_others_must_be_there(sample, tmp_path):
    sample.assert_read_from(sample.parquet(tmp_path, shards=3))
    part = tmp_path / "train-00001-of-00003.parquet"
    again = shutil.copy(part, part.with_stem(f"{part.stem} (1)"))
    with pytest.raises(DataError, match=r"(?s)several files for one split.*\(1\)"):
        opened(tmp_path)
    again.unlink()
    part.unlink()
    with pytest.raises(DataError, match="one of 3 parts, but there are 2"):
        opened(tmp_path)
    for file in tmp_path.glob("test*"):
        file.unlink()
    with pytest.raises(DataError, match="has no test file beside it"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"text": ["a"]}, "has the columns text, but cifar-10 has img and label"),
        ({"img": [b""], "label": [-1]}, "labels outside 0 to 9"),
        ({"img": [b"", b""], "label": [1, None]}, "lacks a whole number"),
        ({"img": [{"bytes": None, "path": "0.png"}], "label": [1]}, "no encoded image in row 0"),
        ({"img": [b"text"], "label": [1]}, "is no readable image"),
    ],
)
def test_a_file_that_cannot_be_right_is_named(columns, problem, sample, tmp_path):
    parquet.write_table(arrow.table(columns), sample.parquet(tmp_path) / TEST)
    with pytest.raises(DataError, match=f"{TEST}.* {problem}"):
        opened(tmp_path)


def test_a_pointer_that_git_left_is_named(sample, tmp_path):
    (sample.parquet(tmp_path) / TRAIN).write_text("version ...\noid sha256:0\nsize 119705255\n")
    with pytest.raises(DataError, match=f"{TRAIN} is truncated.*git lfs pull"):
        opened(tmp_path)


def test_another_data_set_is_never_taken_for_ours(sample, tmp_path):
    sample.parquet(tmp_path / "svhn", list("0123456789"))
    with pytest.raises(DataError, match=r"holds no cifar-10.*other columns or classes"):
        opened(tmp_path)
    (tmp_path / "svhn").rename(tmp_path / "cifar10")
    with pytest.raises(DataError, match=r"10 classes \(0, 1, .*not those of cifar-10"):
        opened(tmp_path)


def test_the_limit_on_size_holds(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 2**18)
    with pytest.raises(DataError, match=r"unpack to more than 0\.25 MiB"):
        opened(sample.parquet(tmp_path))


def test_without_pyarrow_the_extra_is_named(sample, tmp_path, monkeypatch):
    sample.parquet(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        opened(tmp_path)
