"""The package as a user installs it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import lightning_qdaq

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture
def source():
    """A copy as git makes it where there are no links."""
    for folder in ("lightning_qdaq", "callbacks", "datamodules", "hydra_plugins"):
        links = shutil.ignore_patterns("__pycache__", "callbacks", "datamodules")
        shutil.copytree(ROOT / folder, Path("source", folder), ignore=links)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    return Path("source").resolve()


def test_a_wheel_built_from_the_sdist_is_whole_and_runs_the_demo(source):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {"hydra_plugins/qdaq_launcher.py"} | {
        f"lightning_qdaq/{path.relative_to(source).as_posix().removeprefix('lightning_qdaq/')}"
        for folder in ("lightning_qdaq", "callbacks", "datamodules")
        for path in (source / folder).rglob("*.*")
    }

    subprocess.run([*PIP, "--target", "site-packages", wheel], check=True)
    os.environ["PYTHONPATH"] = os.path.abspath("site-packages")
    where = [sys.executable, "-c", "import lightning_qdaq.callbacks as c; print(c.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(os.environ["PYTHONPATH"])
    smaller = (
        "import runpy; from lightning_qdaq.cli.commands import demo; "
        "demo.LEARNING_RATES, demo.SIZES['synthetic'] = [0.01], (128, 100); "
        "runpy.run_path('site-packages/bin/qdaq', run_name='__main__')"
    )
    demo = [sys.executable, "-c", smaller, "demo", "--epochs=1", "--devices=[cpu]"]
    assert "Ranked by mean val_acc" in subprocess.check_output(demo, text=True)


def test_hydra_finds_the_launcher_of_an_editable_install_beside_other_plugins(source):
    pytest.importorskip("hydra")
    subprocess.run([*PIP, "--target", "site-packages", "--editable", source], check=True)
    Path("site-packages/hydra_plugins").mkdir()
    Path("site-packages/hydra_plugins/other.py").touch()
    program = (
        "import site, sys; site.addsitedir('site-packages'); sys.path += sys.argv[1:]; "
        "from hydra.core.plugins import Plugins; Plugins.instance(); "
        "print(*(sys.modules[f'hydra_plugins.{m}'].__file__ for m in ('qdaq_launcher', 'other')))"
    )
    # Without site, no other install of this package is seen.
    libraries = [entry for entry in sys.path if entry.endswith("-packages")]
    output = subprocess.check_output([sys.executable, "-IS", "-c", program, *libraries], text=True)
    ours, other = map(Path, output.split())
    assert (ours, other.name) == (source / "hydra_plugins/qdaq_launcher.py", "other.py")


def test_importing_the_package_imports_no_torch():
    program = "import sys, lightning_qdaq; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", program]) == 0


def test_every_public_name_imports():
    assert all(getattr(lightning_qdaq, name) for name in lightning_qdaq.__all__)
