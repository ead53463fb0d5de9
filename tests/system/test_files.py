import os
from pathlib import Path

import pytest

from lightning_qdaq.system.files import replacing, tail


def test_a_write_that_fails_leaves_the_old_file_and_no_draft():
    Path("file").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(Path("file")) as draft:
        draft.write_text("new") / 0
    assert (os.listdir(), Path("file").read_text()) == (["file"], "old")


def test_a_writer_clears_its_own_leftovers_and_nobody_elses():
    for writer in ("me", "other"):
        Path(f".file.{writer}.1234abcd.draft").touch()
    with replacing(Path("file"), writer="me") as draft:
        draft.write_text("new")
    assert sorted(os.listdir()) == [".file.other.1234abcd.draft", "file"]


@pytest.mark.parametrize(("limit", "text"), [(99, "one\ntwo\nsix"), (6, "six"), (2, "ix")])
def test_a_tail_starts_at_a_line_if_it_holds_one(limit, text):
    Path("log").write_text("one\ntwo\nsix")
    assert (tail(Path("log"), limit), tail(Path("missing"), limit)) == (text, "")


def test_a_private_file_is_the_owners_alone_before_anything_is_written(tmp_path):
    with replacing(tmp_path / "state", private=True) as draft:
        assert draft.stat().st_mode & 0o777 == 0o600
        draft.write_text("secret")
    assert (tmp_path / "state").stat().st_mode & 0o777 == 0o600
