import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, ensure_dir, generate_run_base_dir, time_delta_now

MORNING = datetime(2025, 3, 1, 9, 30)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (3723.004, "0 days, 1 hours, 2 minutes, 3 seconds, 4 milliseconds"),
        (2 * 86400 + 59.9999, "2 days, 0 hours, 1 minutes, 0 seconds, 0 milliseconds"),
        (-5, "0 days, 0 hours, 0 minutes, 0 seconds, 0 milliseconds"),
    ],
)
def test_elapsed_time_is_put_in_words(seconds, expected, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1.7e9)
    assert time_delta_now(1.7e9 - seconds) == expected


def test_ensure_dir_makes_a_files_parent_or_a_folder_with_a_slash():
    for path in ("bare.txt", "", "a/b/file.txt", Path("c/file"), "d/e/", "d/e/"):
        ensure_dir(path)
    assert sorted(map(str, Path().rglob("*"))) == ["a", "a/b", "c", "d", "d/e"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "250301_0930/"),
        ({"tag": "", "sub_dirs": []}, "250301_0930/"),
        ({"tag": "base", "sub_dirs": ["sub", Path("dirs"), 1]}, "250301_0930_base/sub/dirs/1/"),
        ({"tag": 0, "sub_dirs": "one"}, "250301_0930_0/one/"),
        ({"tag": "../vit/%d é", "sub_dirs": Path("a/b")}, "250301_0930_..-vit-%d é/a/b/"),
    ],
)
def test_a_runs_folder_is_named_created_and_returned(arguments, expected):
    for root, timestamp in (("a", MORNING), ("b", MORNING.timestamp())):
        assert generate_run_base_dir(Path(root), timestamp, **arguments) == f"{root}/{expected}"
        assert os.path.isdir(f"{root}/{expected}")


def test_runs_of_one_minute_get_a_folder_each_and_the_ranks_of_one_run_share_it(monkeypatch):
    os.makedirs("runs/250301_0930")
    first = [generate_run_base_dir("runs", MORNING) for _ in range(2)]
    assert first == ["runs/250301_0930_2/", "runs/250301_0930_3/"]

    def in_child():
        code = (
            "from lightning_qdaq import generate_run_base_dir as new; "
            f"print(*[new('runs', {MORNING.timestamp()}) for _ in range(2)])"
        )
        return subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert in_child() == ["runs/250301_0930_4/", "runs/250301_0930_5/"]
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert in_child() == first
    assert len(os.listdir("runs")) == 5


def test_the_time_defaults_to_now_and_zero_is_a_time():
    before = datetime.now().replace(second=0, microsecond=0)
    stamp = datetime.strptime(generate_run_base_dir("runs/"), "runs/%y%m%d_%H%M/")
    assert before <= stamp <= datetime.now()
    assert generate_run_base_dir("runs", 0) == f"runs/{datetime.fromtimestamp(0):%y%m%d_%H%M}/"


@pytest.mark.parametrize(
    "arguments", [{"timestamp": "today"}, {"sub_dirs": ["..", "x"]}, {"sub_dirs": ["a", os.sep]}]
)
def test_a_bad_time_or_a_way_out_of_the_folder_is_refused(arguments):
    with pytest.raises(ArgumentError):
        generate_run_base_dir("runs", **arguments)
    assert not os.listdir()
