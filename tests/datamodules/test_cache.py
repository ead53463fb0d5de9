import os
import pickle
import shutil
import sys

import numpy as np
import psutil
import pytest

from lightning_qdaq import DataError
from lightning_qdaq.datamodules.files import forms
from lightning_qdaq.datamodules.files.cache import cache_folder
from tests.datamodules.files import Sample, opened, same
from tests.processes import Call


def entries():
    return sorted(cache_folder().glob("*.images-*"))


def test_opening_again_reads_no_source_file(sample, tmp_path, monkeypatch):
    folder = sample.python(tmp_path)
    opened(tmp_path)
    monkeypatch.setattr(forms, "decode", lambda *_, **__: pytest.fail("read the files again"))
    sample.assert_read_from(tmp_path)
    sample.assert_read_from(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory maps")
def test_processes_that_start_together_build_one_copy_and_share_its_memory(sample, tmp_path):
    sample.python(tmp_path)

    def train():
        data = opened(tmp_path)
        list(data.train_dataloader())
        (mapped,) = (m for m in psutil.Process().memory_maps() if ".images-" in m.path)
        return mapped.path, mapped.rss, mapped.anonymous

    results = [call.result() for call in [Call(train) for _ in range(3)]]
    (entry,) = entries()
    for path, resident, copied in results:
        assert path == str(entry)  # The path of a replaced file would end in "(deleted)".
        assert resident >= sample.train[0].nbytes
        assert copied == 0


def test_the_cache_can_be_deleted_even_while_in_use(sample, tmp_path):
    sample.python(tmp_path)
    data = opened(tmp_path)
    shutil.rmtree(cache_folder())
    assert same(data.test_dataloader(), opened(tmp_path).test_dataloader())
    assert len(entries()) == 1


@pytest.mark.parametrize("form", ["python", "binary", "folders"])
def test_changed_files_are_noticed_even_with_their_old_size_and_date(form, sample, tmp_path):
    getattr(sample, form)(tmp_path)
    dates = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    sample.assert_read_from(tmp_path)
    other = Sample(seed=1)
    getattr(other, form)(tmp_path)
    for path, date in dates.items():
        os.utime(path, ns=(date, date))
    other.assert_read_from(tmp_path)
    assert len(entries()) == 1


def test_a_removed_image_is_noticed(sample, tmp_path):
    opened(sample.folders(tmp_path))
    (tmp_path / "test" / "truck" / "0019.png").unlink()
    assert len(opened(tmp_path).test_dataloader().dataset) == 19


def test_an_unverified_entry_does_not_pass_for_a_verified_one(sample, tmp_path):
    opened(sample.python(tmp_path), verify=False)
    with pytest.raises(DataError, match="MD5"):
        opened(tmp_path, verify=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: b"[]\n",
        lambda content: np.random.default_rng(0).bytes(len(content)),
        lambda content: content[:-1],
        lambda content: content[:5000] + bytes(100) + content[5100:],
    ],
)
def test_a_damaged_entry_is_built_again(damage, sample, tmp_path):
    opened(sample.python(tmp_path))
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    sample.assert_read_from(tmp_path)


def test_leftovers_of_a_killed_writer_and_of_deleted_data_are_cleared(sample, tmp_path):
    for name in ("gone", "kept"):
        opened(sample.python(tmp_path / name))
    shutil.rmtree(tmp_path / "gone")
    for entry in entries():
        if b"kept" in entry.read_bytes()[:4096]:
            entry.rename(entry.with_name(f".{entry.name}.locked.0123abcd.draft"))
    sample.assert_read_from(tmp_path / "kept")
    assert len(entries()) == 1
    assert not list(cache_folder().glob("*.draft"))


def test_without_a_writable_cache_it_warns_and_works(sample, tmp_path):
    os.environ["XDG_CACHE_HOME"] = str(sample.python(tmp_path) / "test_batch")
    with pytest.warns(UserWarning, match="cannot be cached.*XDG_CACHE_HOME"):
        sample.assert_read_from(tmp_path)


def test_a_pickled_module_or_dataset_carries_no_images(sample, tmp_path):
    data = opened(sample.python(tmp_path))
    loader = data.test_dataloader()
    expected = list(loader)
    content = pickle.dumps((data, loader))
    assert len(content) < sample.test[0].nbytes / 4
    data, loader = pickle.loads(content)
    assert same(data.test_dataloader(), expected)
    assert same(loader, expected)
