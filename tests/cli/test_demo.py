from pathlib import Path

import pytest

from lightning_qdaq import load_results
from lightning_qdaq.cli.commands import demo
from lightning_qdaq.cli.main import main


def test_the_demo_races_on_synthetic_images_and_says_so(qdaq_process):
    def smaller(arguments):
        demo.LEARNING_RATES, demo.SIZES["synthetic"] = [0.01, 1e-9], (640, 100)
        return main(arguments)

    status, output = qdaq_process(
        "demo", "--epochs=3", "--devices=[cpu]", "--out=demo", entry=smaller
    )
    assert status == 0, output
    results = load_results("demo")
    row, hopeless = results.summary()
    assert hopeless.n < row.n < 30
    assert results.verdict.state == "decided"
    assert "dropped: clearly behind" in output
    assert row.mean > 0.25
    assert "synthetic" in output
    assert f"{row.mean:.4f} ± {row.std:.4f}" in output
    assert "It took " in output
    assert "The results are in demo." in output
    assert results.time_report().phases["backward"] > 0


@pytest.mark.parametrize(
    ("cores", "arguments", "devices"),
    [(16, [], ["cpu", "cpu"]), (16, ["--devices=cpu"], "cpu"), (1, [], None)],
)
def test_many_cores_do_not_start_every_seed_at_once(qdaq, monkeypatch, cores, arguments, devices):
    swept = {}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("lightning_qdaq.devices.slots.usable_cores", lambda: cores)
    monkeypatch.setattr(demo, "sweep_and_show", lambda fn, options, shell: swept.update(options))
    result = qdaq("demo", *arguments)
    assert swept["seeds"] == "auto"
    assert swept.get("devices") == devices
    assert ("uses 2 cores" in result.out) == isinstance(devices, list)


def test_a_folder_without_cifar_fails_once_before_the_sweep(qdaq_process):
    Path("empty").mkdir()
    status, output = qdaq_process("demo", "--data", "empty")
    assert status == 2
    assert output.count("error") == 1
    assert "--download" in output
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data nowhere", "nowhere does not exist"),
        ("--download", "needs --data"),
        ("--epochs 0", "whole number from 1"),
        ("--devices 999", "GPU 999 does not exist"),
        ("--devices [[0", "no list of slots"),
    ],
)
def test_bad_options_are_refused(qdaq, arguments, message):
    result = qdaq("demo", *arguments.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
