import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

from lightning_qdaq.system import origin


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def test_the_commit_and_what_is_not_in_it():
    assert origin.git_state(Path()) is None
    git("init", "-q")
    files = {"train.py": "a = 2\n", "secrets.yaml": "hunter2\n", "big.txt": "x\n" * 600_000}
    for name in files:
        Path(name).write_text("a = 1\n")
    git("add", ".")
    assert origin.git_state(Path()) is None
    git("commit", "-qm", "First")
    assert not origin.git_state(Path()).is_dirty
    for name, text in files.items():
        Path(name).write_text(text)
    state, diff = origin.git_state(Path()), origin.uncommitted_diff(Path())
    assert (state.commit, state.is_dirty) == (git("rev-parse", "HEAD"), True)
    assert "-a = 1\n+a = 2\n" in diff
    assert "hunter2" not in diff
    assert "Left out for its size: big.txt" in diff


def test_packages_have_the_versions_that_their_metadata_gives():
    packages = origin.installed_packages()
    for name in ("torch", "lightning-utilities", "ruamel-yaml"):
        assert packages[name] == version(name)


@pytest.mark.parametrize(
    "name", ["a/secrets.py", "client_secret_1.json", "kaggle.json", "hf_token.json", ".env.local"]
)
def test_credentials_are_known_by_name(name):
    assert origin.looks_like_credentials(name)


@pytest.mark.parametrize("name", ["tokenizer.json", "token.py", "keypoints.yaml", "secretary.py"])
def test_other_files_are_no_credentials(name):
    assert not origin.looks_like_credentials(name)
