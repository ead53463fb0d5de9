import gzip
import shutil

import pytest

from lightning_qdaq import DataError
from lightning_qdaq.datamodules.catalog import CIFAR10, CIFAR100
from lightning_qdaq.datamodules.files import search
from tests.datamodules.files import Sample, opened, packed, zipped

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.parametrize("spec", [CIFAR10, CIFAR100], ids=lambda spec: spec.name)
@pytest.mark.parametrize("name", ["cifar-python.tar", "archive (1).zip", "Downloads/Data.TGZ"])
def test_an_archive_is_found_by_what_it_holds(spec, name, root, tmp_path):
    sample = Sample(spec)
    folder = sample.python(tmp_path)
    content = zipped(folder) if name.endswith(".zip") else packed(folder)
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(gzip.decompress(content) if name.endswith(".tar") else content)
    (root / "CIFAR-10-C.zip").write_bytes(zipped(root / "nothing", ("fog.npy", b"")))
    (root / "text.zip").write_bytes(zipped(root / "nothing", ("train", b""), ("test", b"")))
    (root / "broken.tar.gz").write_bytes(b"")
    sample.assert_read_from(root)


@pytest.mark.parametrize("spec", [CIFAR10, CIFAR100], ids=lambda spec: spec.name)
def test_kerass_cache_is_read(spec, root):
    sample = Sample(spec)
    folder = sample.python(root / f"{spec.python.folder}-target")
    (root / f"{spec.python.folder}-target_archive").write_bytes(packed(folder))
    (root / "text").mkdir()
    for name in ("mnist.npz", "text/train", "text/test"):
        (root / name).write_text("other data")
    sample.assert_read_from(root)


@pytest.mark.parametrize(("train", "test"), [("Train", "TEST"), ("train", "val"), ("TRAIN", "Val")])
def test_splits_may_have_other_names(train, test, sample, root):
    sample.folders(root / "CIFAR-10" / "images")
    for old, new in (("train", train), ("test", test)):
        (root / "CIFAR-10/images" / old).rename(root / "CIFAR-10/images" / new)
    sample.assert_read_from(root)
    sample.assert_read_from(root / "CIFAR-10/images")


def test_val_is_not_the_test_set_where_there_is_one(sample, root):
    (Sample(seed=1).folders(root) / "test").rename(root / "val")
    (sample.folders(root) / "test").rename(root / "Test")
    sample.assert_read_from(root)


def test_several_candidates_are_listed(sample, root, tmp_path):
    first, second = sample.python(root / "a"), sample.binary(root / "b")
    with pytest.raises(DataError, match=f"several copies of cifar-10:\n  {first}\n  {second}\n"):
        opened(root, download=True, mirrors=[tmp_path.as_uri()])
    (root / "one.zip").write_bytes(zipped(first))
    (root / "two.tgz").write_bytes(packed(second))
    with pytest.raises(DataError, match=r"several copies .*\n.*one\.zip\n.*two\.tgz"):
        opened(root)


def test_an_official_name_comes_before_all_others(sample, root):
    (root / "archive.zip").write_bytes(zipped(Sample(seed=1).python(root / "older")))
    sample.binary(root)
    sample.assert_read_from(root)


def test_images_in_a_folder_of_any_name_are_taken_with_a_warning(sample, root):
    sample.folders(root / "pngs")
    with pytest.warns(UserWarning, match="pngs is taken for cifar-10.*pass it as root"):
        sample.assert_read_from(root)


def test_other_images_beside_it_are_never_taken_for_ours(sample, root, monkeypatch):
    shutil.copytree(sample.folders(root / "larger"), root / "digits")
    for number, name in enumerate(CIFAR10.classes):
        (root / "digits/train" / name).rename(root / "digits/train" / str(number))
    monkeypatch.setattr(search, "OFFICIAL_TRAIN", 50)
    monkeypatch.setattr(search, "OFFICIAL_TEST", 20)
    with pytest.raises(DataError, match=r"holds no .*digits.* other ones.*larger has more images"):
        opened(root)


def test_an_archive_that_was_passed_over_is_named(sample, root, tmp_path):
    (root / "cifar-10-python.zip").write_bytes(zipped(sample.python(tmp_path))[:5000])
    with pytest.raises(DataError, match=r"cifar-10-python\.zip is damaged"):
        opened(root)
