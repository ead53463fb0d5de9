import shutil
from pathlib import Path

from lightning_qdaq.backends import build
from lightning_qdaq.backends.slurm import node
from lightning_qdaq.store.exchange.jobs import JobFolder, Ticket


def test_two_builds_are_told_apart_by_their_source_and_not_by_their_place():
    for name in ("checkout/__init__.py", "callbacks/timer.py"):
        Path(name).parent.mkdir()
        Path(name).write_text("x = 1")
    Path("checkout/callbacks").symlink_to("../callbacks")
    shutil.copytree("checkout", "wheel")
    Path("checkout/.#editor.py").touch()
    assert build.source_digest(Path("checkout")) == build.source_digest(Path("wheel"))
    Path("wheel/callbacks/timer.py").write_text("x = 2")
    assert build.source_digest(Path("checkout")) != build.source_digest(Path("wheel"))


def test_a_slurm_node_refuses_another_build_of_the_same_version(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    other = build.describe_build().replace("(source ", "(source 0")
    JobFolder(tmp_path).issue(Ticket("name", "id", str(tmp_path), "log", 0, "host", other))
    assert f"has {build.describe_build()}, but the launcher has {other}" in node.main(str(tmp_path))
