"""The frozen copy takes source and settings, and is no more readable than they are."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError
from lightning_qdaq.code import selection
from lightning_qdaq.code.frozen import freeze, holds_token
from lightning_qdaq.code.overlay import is_written_by

TOKEN = "hf_" + "aB3" * 12


def write(*names, text="a = 1\n"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def scanned(*import_path):
    return sorted(selection.Selection(os.getcwd(), os.path.abspath("out")).scan(import_path))


def frozen(earlier=None):
    Path("out").mkdir(exist_ok=True)
    return freeze(os.getcwd(), Path("out").absolute(), scanned(), {}, earlier)


def test_it_takes_source_and_settings_and_nothing_else():
    taken = [
        *("train.py", "run.sh", "conf/data/a.json", "conf/a.yaml", "src/data/loader.py"),
        *("secret_sharing.py", "tokenizer.json", "out/mine.yaml"),
    ]
    write(*taken, "a.csv", "a.ckpt", ".env", ".git/hook.py", "secrets.yaml", "kaggle.json")
    write("secrets.py", "data/labels.json", "wandb/a.yaml", "env/pyvenv.cfg", "env/lib/a.py")
    write("out/launcher.json", "out/trials/a/hparams.yaml", "runs/journal.jsonl", "runs/a.json")
    write(*(f"images/{n}.png" for n in range(201)), "images/meta.json", "scratch/a.py")
    write("big.json", text=" " * 1_000_001)
    write("key.json", "gcp.json", text='{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    write(".qdaqignore", text="\ufeffscratch/\r\n")
    os.symlink("secrets.yaml", "harmless.yaml")
    os.symlink(".", "src/loop")
    assert sorted(frozen().names()) == sorted(taken)


def test_folders_on_the_import_path_are_taken_too():
    write("project/train.py", "library/layers.py")
    os.chdir("project")
    assert scanned("../library") == ["../library/layers.py", "train.py"]


def test_too_much_is_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr(selection, "MAX_FILES", 3)
    write("train.py", *(f"vendor/{n}.py" for n in range(3)))
    with pytest.raises(ArgumentError, match=r"Most are in vendor\. .*\.qdaqignore"):
        scanned()
    write(".qdaqignore", text="vendor")
    assert scanned() == ["train.py"]


def test_a_second_copy_stores_only_what_has_changed():
    write("a.py", "pkg/b.py")
    first = frozen()
    assert frozen(first) == first
    write("a.py", text="a = 2\n")
    second = frozen(first)
    assert (first.text("a.py"), second.text("a.py")) == (b"a = 1\n", b"a = 2\n")
    assert os.path.samefile(first.path("pkg/b.py"), second.path("pkg/b.py"))


def test_no_copy_is_more_readable_than_its_original(request):
    os.chdir(folder := tempfile.mkdtemp(dir="/tmp"))  # Others cannot enter pytest's folders.
    request.addfinalizer(lambda: shutil.rmtree(folder))
    os.chmod(folder, 0o755)
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    write("open.py", "mine.py", "team.py", "closed/open.py")
    write("login.py", text=f"login({TOKEN!r})\n")
    for name, mode in {"mine.py": 0o600, "team.py": 0o640, "closed": 0o700}.items():
        os.chmod(name, mode)
    copy = frozen()
    assert {name: os.stat(copy.path(name)).st_mode & 0o777 for name in copy.names()} == {
        "open.py": 0o444,
        "team.py": 0o440,
        **dict.fromkeys(["mine.py", "closed/open.py", "login.py"], 0o400),
    }
    os.chmod("open.py", 0o600)
    assert os.stat(frozen(copy).path("open.py")).st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        (f"a = 1\nb = '{TOKEN}'", True),
        ("api_key: abcdefgh\n", True),
        ("DB = 'postgres://me:hunter2@host/db'\n", True),
        ("for key in keys:\n    pad_token = '<pad>'\n", False),
    ],
)
def test_a_token_is_found_in_source(text, holds):
    assert holds_token(text.encode()) == holds


@pytest.mark.parametrize(
    ("script", "writes"),
    [
        ('sed "s/LR/$1/" base.yaml > "$DIR/run.yaml"', True),
        ("cp base.yaml run.yaml; python a.py", True),
        ("echo > r${1}.yaml", True),
        ("echo > $NAME.yaml", False),
        ("cp run.yaml backup.yaml", False),
        ("python a.py run.yaml > log.txt", False),
        ("echo > dry-run.yaml", False),
    ],
)
def test_what_a_shell_script_plainly_writes(script, writes):
    assert is_written_by(script, "conf/run.yaml") == writes
