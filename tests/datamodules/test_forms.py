import os

import pytest

from lightning_qdaq import CIFARDataModule, DataError
from lightning_qdaq.datamodules.catalog import CIFAR10, CIFAR100
from tests.datamodules.files import Sample, opened, packed, same


def write_form(sample, form, home, scratch):
    """Write one form into ``home``, and return the path that is the data set."""
    if form == "folders":
        return sample.folders(home / sample.spec.name.upper())
    version, _, archived = form.partition(" ")
    if not archived:
        return getattr(sample, version)(home)
    path = home / getattr(sample.spec, version).archive
    path.write_bytes(packed(getattr(sample, version)(scratch)))
    return path


FORMS = ["python", "binary", "python archive", "binary archive", "folders"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("spec", [CIFAR10, CIFAR100], ids=lambda spec: spec.name)
def test_root_may_hold_or_be_any_form_and_is_left_as_it_was(spec, form, tmp_path):
    sample = Sample(spec)
    home = tmp_path / "mes données [1]"
    home.mkdir()
    (home / "notes.txt").write_text("stray")
    inner = write_form(sample, form, home, tmp_path / "scratch")
    before = {path: path.stat().st_mtime_ns for path in [home, *home.rglob("*")]}
    folders = [path for path in before if path.is_dir()]
    for folder in folders:
        folder.chmod(0o555)
    try:
        sample.assert_read_from(home)
        sample.assert_read_from(str(inner))
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert {path: path.stat().st_mtime_ns for path in [home, *home.rglob("*")]} == before


def test_every_form_gives_the_same_split_and_batches(sample, tmp_path):
    modules = []
    for form in FORMS:
        (tmp_path / form).mkdir()
        root = write_form(sample, form, tmp_path / form, tmp_path / "scratch")
        modules.append(opened(root, val_size=20, seed=1))
    expected = list(modules[0].train_dataloader())
    for data in modules[1:]:
        assert same(data.train_dataloader(), expected)
        assert same(data.val_dataloader(), modules[0].val_dataloader())


def test_both_data_sets_can_share_a_root(tmp_path):
    ten, hundred = Sample(CIFAR10), Sample(CIFAR100)
    ten.python(tmp_path)
    hundred.python(tmp_path)
    ten.assert_read_from(tmp_path)
    hundred.assert_read_from(tmp_path)


def test_root_may_start_with_a_tilde_and_outlasts_a_change_of_directory(sample, tmp_path):
    sample.python(tmp_path / "data")
    os.environ["HOME"] = os.environ["USERPROFILE"] = str(tmp_path)
    sample.assert_read_from("~/data")
    data = CIFARDataModule(download=False, verify=False)
    os.chdir(tmp_path / "data")
    assert len(data.test_dataloader().dataset) == 20


def test_a_half_extracted_folder_gives_way_to_its_archive(sample, tmp_path):
    folder = sample.python(tmp_path)
    (tmp_path / CIFAR10.python.archive).write_bytes(packed(folder))
    (folder / "data_batch_3").unlink()
    (folder / "data_batch_2").write_bytes(b"half")
    sample.assert_read_from(tmp_path)


def test_a_missing_file_is_named(sample, tmp_path):
    (sample.python(tmp_path) / "data_batch_3").unlink()
    with pytest.raises(DataError, match=r"cifar-10-batches-py lacks data_batch_3.*download=True"):
        opened(tmp_path)


@pytest.mark.parametrize(("root", "cause"), [(".", "holds no cifar-10"), ("x", "does not exist")])
def test_missing_data_is_an_error_and_never_replaced_by_synthetic_data(root, cause, tmp_path):
    with pytest.raises(DataError, match=f"{cause}.*download=True"):
        opened(root)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("root", "meant"),
    [("CIFAR100", "cifar-100"), ("cifar-100-python", "cifar-100"), ("synthetic", "synthetic")],
)
def test_a_name_in_the_place_of_root_does_not_download_the_default(root, meant, tmp_path):
    with pytest.raises(DataError, match=f'pass name="{meant}"'):
        opened(root, download=True, mirrors=[tmp_path.as_uri()])
    assert not (tmp_path / root).exists()


def test_a_missing_archive_is_not_taken_for_a_folder_to_download_to(tmp_path):
    with pytest.raises(DataError, match="Pass an existing archive"):
        opened("cifar.tar.gz", download=True, mirrors=[tmp_path.as_uri()])
    assert not list(tmp_path.iterdir())
