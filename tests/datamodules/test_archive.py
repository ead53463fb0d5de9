import bz2
import gzip
import lzma
import stat
import tarfile
import zipfile

import pytest

from lightning_qdaq import DataError
from lightning_qdaq.datamodules.files import archive
from tests.datamodules.files import Sample, make_official, opened, packed, zipped


@pytest.fixture
def folder(sample, tmp_path_factory):
    return sample.python(tmp_path_factory.mktemp("unpacked"))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root" / "repacked.tgz"


def test_a_repacked_archive_passes_because_its_members_do(sample, folder, path, monkeypatch):
    make_official(folder, monkeypatch)
    stray = tarfile.TarInfo("./__MACOSX/._data_batch_1"), b"resource fork"
    path.write_bytes(packed(folder.parent, stray))
    sample.assert_read_from(path, verify=True)


def test_an_altered_member_is_named(folder, path, monkeypatch):
    make_official(folder, monkeypatch)
    (folder / "test_batch").write_bytes((folder / "data_batch_1").read_bytes())
    path.write_bytes(packed(folder))
    with pytest.raises(DataError, match=r"test_batch in .*repacked\.tgz is truncated or altered"):
        opened(path, verify=True)


def test_a_missing_member_is_named(folder, path):
    (folder / "data_batch_5").unlink()
    path.write_bytes(packed(folder))
    with pytest.raises(DataError, match=r"repacked\.tgz lacks data_batch_5"):
        opened(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: b"<html>Sign in</html>",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-4],
        lambda content: content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
    ],
)
def test_a_damaged_archive_is_named_with_the_way_out(damage, folder, path):
    path.write_bytes(damage(packed(folder)))
    with pytest.raises(DataError, match=r"repacked\.tgz is truncated.*delete it"):
        opened(path)


@pytest.mark.parametrize(
    ("name", "target"),
    [("../escaped", ""), ("{}/escaped", ""), ("..\\escaped", ""), ("link", ".."), ("link", "{}")],
)
def test_an_archive_that_points_outside_is_refused(name, target, folder, path, tmp_path):
    member = tarfile.TarInfo(name.format(tmp_path))
    if target:
        member.type, member.linkname = tarfile.SYMTYPE, target.format(tmp_path)
    path.write_bytes(packed(folder, (member, b"")))
    with pytest.raises(DataError, match="points outside"):
        opened(path)
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


@pytest.mark.parametrize("where", ["member", "header", "padding"])
def test_an_archive_cannot_grow_past_the_stated_size(where, folder, path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 2**20)
    member = tarfile.TarInfo("filler")
    if where == "header":
        member.pax_headers = {"comment": "0" * 2**21}
    content = packed(folder, (member, bytes(2**21 if where == "member" else 0)))
    path.write_bytes(content + (gzip.compress(bytes(2**21)) if where == "padding" else b""))
    with pytest.raises(DataError, match="unpacks to more than 1 MiB"):
        opened(path)


def test_an_archive_cannot_have_endless_members(folder, path):
    path.write_bytes(packed(folder, *((tarfile.TarInfo(str(n)), b"") for n in range(1000))))
    with pytest.raises(DataError, match="more than 1,000 members"):
        opened(path)


def as_tar(folder, *extras):
    return gzip.decompress(packed(folder, *((tarfile.TarInfo(n), c) for n, c in extras)))


KINDS = pytest.mark.parametrize("pack", [as_tar, zipped])


@pytest.mark.parametrize(
    "pack",
    [
        as_tar,
        zipped,
        lambda folder: bz2.compress(as_tar(folder), 1),
        lambda folder: lzma.compress(as_tar(folder), preset=0),
        lambda folder: as_tar(folder, ("notes.zip", zipped(folder / "nothing", ("a", b"")))),
        lambda folder: zipped(folder / "nothing", ("cifar-10-python.tar.gz", packed(folder))),
        lambda folder: zipped(
            folder / "nothing", *((f"windows\\{p.name}", p.read_bytes()) for p in folder.iterdir())
        ),
    ],
)
def test_the_content_tells_the_kind_and_not_the_name(pack, sample, folder, path, monkeypatch):
    make_official(folder, monkeypatch)
    path.write_bytes(pack(folder))
    sample.assert_read_from(path, verify=True)


@KINDS
def test_the_limits_hold_for_each_kind(pack, folder, path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 2**20)
    for extras, problem in [
        ([("filler", bytes(2**21))], "unpacks to more than 1 MiB"),
        ([(str(n), b"") for n in range(1000)], "more than 1,000 members.*unpack it"),
        ([("../escaped", b"")], "points outside"),
        ([("/escaped", b"")], "points outside"),
    ]:
        path.write_bytes(pack(folder, *extras))
        with pytest.raises(DataError, match=problem):
            opened(path)


def test_a_zips_link_may_not_point_outside(folder, path):
    link = zipfile.ZipInfo("link")
    link.external_attr = stat.S_IFLNK << 16
    path.write_bytes(zipped(folder, (link, b"../..")))
    with pytest.raises(DataError, match="'link' points outside"):
        opened(path)


def test_a_zip_whose_size_cannot_be_bounded_is_refused(folder, path):
    member = zipfile.ZipInfo("test_batch")
    member.compress_type = zipfile.ZIP_BZIP2
    path.write_bytes(zipped(folder, (member, b"")))
    with pytest.raises(DataError, match=r"unusually compressed\. Unpack it"):
        opened(path)


@KINDS
def test_a_truncated_archive_of_each_kind_is_named(pack, folder, path):
    path.write_bytes(pack(folder)[:100_000])
    with pytest.raises(DataError, match=r"repacked\.tgz is truncated"):
        opened(path)


def test_a_changed_byte_in_a_zip_is_noticed(folder, path):
    content = bytearray(zipped(folder))
    content[9000] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"repacked\.tgz is truncated"):
        opened(path)


@KINDS
def test_copies_in_one_archive_must_agree(pack, sample, folder, path, tmp_path):
    path.write_bytes(pack(folder, ("again/test_batch", (folder / "test_batch").read_bytes())))
    sample.assert_read_from(path)
    other = Sample(seed=1).python(tmp_path) / "test_batch"
    path.write_bytes(pack(folder, ("again/test_batch", other.read_bytes())))
    with pytest.raises(DataError, match="cifar-10-batches-py/test_batch, again/test_batch"):
        opened(path)
