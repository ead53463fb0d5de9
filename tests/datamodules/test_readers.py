import pickle

import numpy as np
import pytest

from lightning_qdaq import DataError
from lightning_qdaq.datamodules.catalog import CIFAR10
from lightning_qdaq.datamodules.files import readers
from tests.datamodules.files import make_official, opened

PIXELS = np.zeros((2, 3072), np.uint8)
NAMES = [f"catégorie {number}" for number in range(10)]


def test_official_files_pass_the_check(sample, tmp_path, monkeypatch):
    make_official(sample.python(tmp_path), monkeypatch)
    sample.assert_read_from(tmp_path, verify=True)


@pytest.mark.parametrize("name", ["data_batch_2", "test_batch", "batches.meta"])
def test_an_altered_file_is_named_with_the_way_out(name, sample, tmp_path, monkeypatch):
    folder = sample.python(tmp_path)
    make_official(folder, monkeypatch)
    content = bytearray((folder / name).read_bytes())
    content[len(content) // 2] ^= 1
    (folder / name).write_bytes(content)
    with pytest.raises(DataError, match=rf"{name} is .* altered.*download=True.*verify=False"):
        opened(tmp_path, verify=True)


@pytest.mark.parametrize("kept", [0, 1, 5000, -1])
@pytest.mark.parametrize(
    ("version", "name"), [("python", "data_batch_4"), ("binary", "data_batch_4.bin")]
)
def test_a_truncated_file_is_named_without_verify_too(version, name, kept, sample, tmp_path):
    path = getattr(sample, version)(tmp_path) / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=rf"{name} .*Replace the file"):
        opened(tmp_path)


def test_a_binary_file_cut_at_a_records_end_is_noticed(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "OFFICIAL_TRAIN", 100)
    monkeypatch.setattr(readers, "OFFICIAL_TEST", 20)
    path = sample.binary(tmp_path) / "data_batch_2.bin"
    sample.assert_read_from(tmp_path, verify=True)
    path.write_bytes(path.read_bytes()[: 3 * 3073])
    with pytest.raises(DataError, match=r"data_batch_2\.bin holds 3 images, not 20"):
        opened(tmp_path, verify=True)
    assert len(opened(tmp_path).train_dataloader().dataset) == 83


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ([1, 2], "no dictionary"),
        ({"labels": [0, 1]}, "no 'data'"),
        ({"data": PIXELS[:, :100], "labels": [0, 1]}, "no 'data'"),
        ({"data": PIXELS.astype(np.int32), "labels": [0, 1]}, "no 'data'"),
        ({"data": PIXELS, "fine_labels": [0, 1]}, "no 'labels'"),
        ({"data": PIXELS, "labels": [0]}, "no 'labels'"),
        ({"data": PIXELS, "labels": [0.5, 1]}, "no 'labels'"),
        ({"data": PIXELS, "labels": [0, 10]}, "outside 0 to 9"),
        ({"data": PIXELS, "labels": [-1, 0]}, "outside 0 to 9"),
        ({"data": PIXELS, "labels": [0, 10**30]}, "outside 0 to 9"),
        ({"data": PIXELS[:0], "labels": []}, "no images"),
    ],
)
def test_the_structure_is_always_checked(record, problem, sample, tmp_path):
    (sample.python(tmp_path) / "test_batch").write_bytes(pickle.dumps(record))
    with pytest.raises(DataError, match=f"test_batch .*{problem}"):
        opened(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(NAMES).encode(),
        "\r\n".join([*NAMES, "", ""]).encode("utf-8-sig"),
        "\r".join(NAMES).encode(),
        "\r\n".join(NAMES).encode("utf-16"),
        "\r\n".join(["\ufeff", *NAMES]).encode("utf-16-be"),
        "\n".join(NAMES).encode("utf-16-le"),
        " \t\n\n ".join(["", *NAMES]).encode(),
        "\n".join([*NAMES, "\x1a"]).encode(),
    ],
)
def test_class_names_are_read_however_an_editor_saved_them(content, sample, tmp_path):
    (sample.binary(tmp_path) / "batches.meta.txt").write_bytes(content)
    assert opened(tmp_path).classes == NAMES


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"cat\ndog\n", "names 2 classes, but cifar-10 has 10"),
        ("\n".join(NAMES).encode("cp1252"), "not UTF-8"),
        ("\n\x07".join(CIFAR10.classes).encode(), "not plain text"),
    ],
)
def test_class_names_that_cannot_be_right_are_refused(content, problem, sample, tmp_path):
    (sample.binary(tmp_path) / "batches.meta.txt").write_bytes(content)
    with pytest.raises(DataError, match=rf"batches\.meta\.txt .*{problem}"):
        opened(tmp_path)


def test_the_official_names_stand_in_for_a_missing_list(sample, tmp_path):
    (sample.binary(tmp_path) / "batches.meta.txt").unlink()
    sample.assert_read_from(tmp_path)
