import math
import re

import pytest
from hypothesis import given, strategies as st

from lightning_qdaq.analysis.report.axes import number_axis
from lightning_qdaq.analysis.report.charts import STATUS_COLOURS
from lightning_qdaq.outcomes import Origin
from tests.analysis.markup import Page
from tests.analysis.samples import epochs, large_sweep, results, span, trial


def saved(sweep):
    return Page(sweep.save_html("report.html").read_text(encoding="utf-8"))


def test_a_page_of_500_trials_has_every_part_and_stays_small():
    sweep = large_sweep()
    page = saved(sweep)
    headings = ["Ranking", "Learning curves", "val_acc against each parameter", "Timeline"]
    assert {*headings, "Where the time went", "Failures", "GPU 3", "backward"} <= set(page.text)
    assert len(page.marks("bar")) == 500
    assert len(page.marks("dot")) == 3 * (500 - len(sweep.failed))
    assert len(page.marks("line")) == len(page.marks("band")) == 2 * 7
    assert "32 trials" in page.text
    assert all(failure.error in page.text for failure in sweep.failed)
    assert sweep.save_html("report.html").stat().st_size < 1_000_000


def test_text_stays_text_and_nothing_is_fetched(tmp_path):
    text = '"></title></pre><script src="x">{{ 7 * 7 }}</script>'
    log = tmp_path / "<img src=x>.log"
    log.write_text(f"{text}\x1b[31m")
    common = {"spans": (span([0], 0, 1),), "phases": {text: 1.0}}
    sweep = results(
        trial({text: text}, 0, 1.0, history=epochs(text, [1.0, 2.0]), **common),
        trial({text: 2}, 0, status="failed", error=text, log=log, **common),
        monitor=text,
        out=tmp_path / "<script>",
    )
    page = saved(sweep)
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert [a for _, a in page.elements if {"src", "href"} & set(a)] == [
        {"class": "alarm", "href": "#failures"}
    ]
    assert text in page.text
    assert "\x1b" not in "".join(page.text)


def test_a_better_score_is_drawn_higher_and_a_larger_value_further_right():
    page = saved(results(trial({"x": 10}, 0, 0.9), trial({"x": 9}, 0, 0.1), mode="max"))
    (x9, y9), (x10, y10) = (
        map(float, re.findall(r"[\d.]+", m["d"])[:2]) for m in page.marks("dot")
    )
    assert x10 > x9
    assert y10 < y9


def test_only_the_end_of_a_long_log_is_shown(tmp_path):
    log = tmp_path / "output.log"
    log.write_bytes(b"early\n" + b"\xff noise\n" * 100_000 + b"the cause\n")
    text = "".join(saved(results(trial({}, status="failed", error="SIGKILL", log=log))).text)
    assert "the cause" in text
    assert "early" not in text


def test_neither_a_deep_stack_nor_a_progress_bar_hides_where_a_trial_crashed(tmp_path):
    log = tmp_path / "output.log"
    bar = "".join(f"\r{percent}%" for percent in range(90))
    frames = "".join(f'  File "depth{depth}.py", line 1 in call\n' for depth in range(80))
    dump = f"Current thread 0x1 (most recent call first):\n{frames}"
    log.write_bytes(f"loading\r\n{bar}\n{dump}\nExtension modules: {'x, ' * 3000}\n".encode())
    text = "".join(saved(results(trial({}, status="failed", error="SIGSEGV", log=log))).text)
    assert "loading\n89%\n" in text
    assert "depth0.py" in text


@pytest.mark.parametrize(
    "trials",
    [
        [],
        [trial({"x": 1}, status="pending"), trial({"y": [1]}, status="pending")],
        [trial({"x": x}, 0, x, history=epochs("m", [x, x])) for x in (math.nan, math.inf, 1e308)],
        [
            trial({"x": 10**400}, 0, 0.0, history=epochs("m", [None, "a", {}])),
            trial({"x": 0}, 0, 0),
        ],
        [trial({}, status="timeout", spans=(span(["cpu"], 5, 5), span([0], 5, 4, call=1)))],
        [trial({"x": f"model-{x}"}, 0, 10.0**-x) for x in range(40)],
    ],
    ids=["empty", "pending", "diverged", "odd values", "no time", "many names"],
)
def test_any_sweep_makes_a_page_with_sound_coordinates(trials):
    page = saved(results(*trials))
    assert "Ranking" in page.text
    for _, attributes in page.elements:
        assert re.fullmatch(r"[MLHVh\d. ]*", attributes.get("d", ""))


@given(st.lists(st.floats(-1e149, 1e149), min_size=1, max_size=4), st.booleans())
def test_an_axis_holds_its_values_and_has_a_few_different_labels(values, log):
    axis = number_axis("", values, log=log and min(values) > 1e-150)
    assert all(0 < axis.fraction(value) < 1 for value in values)
    labels = [label for _, label in axis.ticks]
    assert len(set(labels)) == len(labels) <= 9


def test_a_cancelled_trial_has_its_own_colour_even_on_an_unknown_slot():
    stays = (span([0], 0, 1, status="failed"), span(["?"], 1, 2, status="interrupted"))
    page = saved(results(trial({}, status="cancelled", spans=stays)))
    colours = [STATUS_COLOURS["failed"], STATUS_COLOURS["cancelled"]]
    assert [mark["color"] for mark in page.marks("bar")] == colours
    assert {"cancelled", "?"} <= set(page.text)


def test_the_origin_names_the_commit_and_what_differs_between_the_trials():
    def origin(numpy):
        return Origin(commit="abc123", packages={"torch": "2.9", "numpy": numpy, "six": "1"})

    trials = [trial({}, seed, attempts=1, origin=origin(v)) for seed, v in enumerate("112")]
    text = saved(results(*trials)).text
    assert {"abc123", "2.9", "1 (2 trials); 2 (1 trial)"} <= set(text)
    assert "six" not in text
    assert "numpy 1, 2\nsix 1\ntorch 2.9" in text
