import math
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from lightning_qdaq import Command
from lightning_qdaq.command.metrics.scraping import Scraper, compile_patterns
from tests.processes import strays
from tests.sweeping import sweep

ACC = {"acc": r"Accuracy: ([\d.]+)"}
EPOCH = {"epoch": r"Epoch (\d+)", **ACC}
MONITOR = {"monitor": "acc", "mode": "max"}
OUTPUT = (
    "Epoch 1\r\n\x1b[1mAccuracy: \x1b[32m0.25\x1b[0m.\n"
    "é Accuracy: 1e-05\r| Accuracy: 1e-05\r|| Accuracy: 1e-05\n"
    "Accuracy: 1e-05\nAccuracy: ...\nEpoch 2 Accuracy: 0.5, Accuracy: 75"
).encode()


def scraped(patterns, pieces):
    scraper = Scraper(compile_patterns(patterns))
    rows = [row for piece in pieces for row in scraper.feed(piece)]
    return rows + scraper.feed(b"", is_last=True)


@given(st.lists(st.integers(0, len(OUTPUT))).map(sorted))
def test_the_reports_do_not_depend_on_how_the_output_arrives(cuts):
    pieces = [OUTPUT[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert [(row["epoch"], row.get("acc")) for row in scraped(EPOCH, [b"\xff\n", *pieces])] == [
        *[(1, None), (1, 0.25), (1, 1e-05), (1, 1e-05), (2, 0.5), (2, 75)]
    ]


@pytest.mark.parametrize("pattern", [r"Accuracy: ([\d.]+)", r"([\d.]+)%"])
def test_a_line_without_an_end_loses_and_repeats_nothing(pattern):
    line = b"".join(b"%s Accuracy: %d.125%%" % (b"x" * (n % 97), n) for n in range(5000))
    pieces = [line[start : start + 7001] for start in range(0, len(line), 7001)]
    assert [row["acc"] for row in scraped({"acc": pattern}, pieces)] == [
        n + 0.125 for n in range(5000)
    ]


@pytest.mark.parametrize(
    ("pattern", "line", "values"),
    [
        (r"nll: ([\d.]+)", "nll: 0.9, nll: -0.5. nll: \u22121.5 nll: +2", [0.9, -0.5, -1.5, 2]),
        (r"loss.*? ([\d.]+)", "loss -0.5 lr 0.1", [-0.5]),
        (r"ppl ([\d.]+)", "ppl 1,234.5", [1234.5]),
        (r"ppl ([\d,.]+), acc", "ppl 1,234,567, acc 3", [1234567]),
        (r"acc (\d+)", "acc 0.93", [0.93]),
        (r"acc.*(\d+)", "acc 10.93", [10.93]),
        (r"acc\D*(\d+)", "acc .93\nacc...5", [0.93, 5]),
        (r"reward\D*([\d.]+)", "reward: -3.5", [-3.5]),
        (r"reward (\d+) points", "reward -3 points", [-3]),
        (r"([\d.]+) loss", "1e-05 loss", [1e-05]),
        (r"lr (\d+\.\d+) loss", "lr -2E+3 loss", [-2000.0]),
        (r"loss: ([\d.]+)", "loss: nan\nloss: -inf\nloss: info", [math.nan, -math.inf]),
        (r"acc (\S+)", "acc -1\nacc N/A\nacc 2, 3\nacc 93.5%", [-1, 2, 93.5]),
        (r"acc=([\d.]+)", "acc=0.5,1", [0.5]),
        (r"^\d+,(\d+)", "1,2,3", [2]),
        (r"^\d+,([\d.]+)", "1,234.5", [234.5]),
        (r"top\D(\d+)", "top-5", [5]),
        (r"ll -([\d.]+)", "ll -2.5", [2.5]),
        (r"took ([\d.]+)k", "took 12k", [12]),
    ],
)
def test_a_number_is_read_whole(pattern, line, values):
    scraper = Scraper(compile_patterns({"x": pattern}))
    assert repr([row["x"] for row in scraper.feed(line.encode(), is_last=True)]) == repr(values)
    assert not scraper.unclear


@given(st.floats(allow_nan=False), st.sampled_from(["", "g", ".3e", "+.4f", ",.2f"]))
def test_the_manuals_pattern_reads_what_python_prints(value, style):
    text = format(value, style)
    (row,) = scraped({"x": r"x: ([\d.]+) \|"}, [f"x: {text} | y: -1".encode()])
    assert row["x"] == float(text.replace(",", ""))


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        (r"([\d.]+) points", "1,234 points"),
        (r"([\d.]+) points", "0,93 points"),
        (r"reward (\S+)", "reward 1,234"),
        (r"acc ([\d.]+)", "acc 0,93"),
        (r"acc ([\d.]+)", "acc 1.2.3"),
        (r"size ([\d.]+)", "size 12k"),
        (r"acc (\S+)", "acc 45/50"),
    ],
)
def test_a_number_that_is_ambiguous_is_not_read(pattern, line):
    scraper = Scraper(compile_patterns({"x": pattern}))
    assert not scraper.feed(line.encode(), is_last=True)
    assert "no plain number" in scraper.unclear["x"]


@pytest.mark.parametrize(
    ("output", "counted"),
    [
        ("Accuracy: 9\rAccuracy: 5\nAccuracy: 8\rAccuracy: 6\r\n", [(None, 5), (None, 6)]),
        ("Accuracy: 9\rAccuracy: 5\rdone\nAccuracy: 8\rAccuracy: 6\r", [(None, 5), (None, 6)]),
        ("\rAccuracy: 9\r   \ra message\n\rAccuracy: 5\n", [(None, 5)]),
        ("\n\rAccuracy: 9\x1b[A\n\rAccuracy: 5\x1b[A\n", [(None, 5)]),
        ("Accuracy: 9\r   \rEpoch 0 Accuracy: 5\n", [(0, 5)]),
        (
            "\rEpoch 0 Accuracy: 9\rEpoch 0 Accuracy: 5\rEpoch 1\rEpoch 1 Accuracy: 6",
            [(0, 5), (1, 6)],
        ),
        ("Epoch 0\nAccuracy: 9\rAccuracy: 5\r  \rEpoch 1\nAccuracy: 6\r  \r", [(0, 5), (1, 6)]),
    ],
)
def test_a_progress_bar_counts_when_its_line_ends_or_its_epoch_advances(output, counted):
    for pieces in ([output.encode()], [character.encode() for character in output]):
        rows = scraped(EPOCH, pieces)
        assert [(row.get("epoch"), row["acc"]) for row in rows if "acc" in row] == counted


def shell(text, arguments="", **options):
    Path("job.sh").write_text(text)
    return Command(f"sh job.sh {arguments}", **options)


def test_a_report_prunes_the_program_while_it_runs():
    text = "for e in 1 2 3 4 5 6 7 8 9; do echo Accuracy: $(( $1 > 0 ? 90 + $1 : 0 )).$e; done\n"
    command = shell(text + "[ $1 != 0 ] || exec sleep 600", "{x}", scrape=ACC)
    results = sweep(command, {"x": [*range(1, 9), 0]}, prune=True, devices=["cpu"], **MONITOR)
    assert {r.params["x"]: r.status for r in results}[0] == "pruned"
    assert not strays()


def test_only_the_first_ranks_output_is_scraped():
    command = shell('echo "Accuracy: $RANK"; touch $RANK; until [ -e 1 ]; do :; done', scrape=ACC)
    (result,) = sweep(command, devices=[["cpu", "cpu"]], **MONITOR)
    assert result.history == [{"acc": 0}]


@pytest.mark.parametrize(
    ("patterns", "arguments", "history"),
    [
        (EPOCH, "{dir}", [9, 2, 3]),
        (ACC, "{dir} {checkpoint}", [9, 1, 2, 3]),
        (ACC, "{dir}", [2, 3]),
    ],
    ids=["by its epoch", "by its checkpoint", "unknown"],
)
def test_a_program_that_resumes_keeps_its_history(patterns, arguments, history):
    text = """
    [ -e "$1/checkpoints" ] && { printf 'Epoch %s Accuracy: %s\\n' 1 2 2 3; exit; }
    mkdir "$1/checkpoints"; echo 1 > "$1/checkpoints/last.ckpt"
    printf 'Epoch %s Accuracy: %s\\n' 0 9 1 1; exit 1
    """
    (result,) = sweep(shell(text, arguments, scrape=patterns), retries=1, **MONITOR)
    assert [entry["acc"] for entry in result.history] == history
    assert any("add a pattern for 'epoch'" in w for w in result.warnings) == (9 not in history)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Epoch 0 step 1 Accuracy: 9; Epoch 1 step 1 Accuracy: 1", "Epoch 1 step 1 Accuracy: 2"),
        ("Epoch 0; step 1 Accuracy: 9; step 2 Accuracy: 1", "Epoch 0; step 2 Accuracy: 2"),
    ],
    ids=["steps within an epoch", "a heading within an epoch"],
)
def test_the_history_goes_on_by_epoch_and_step_together(before, after):
    text = '[ $1 = 1 ] && lines=$2 || lines=$3; echo "$lines" | tr ";" "\\n"; [ $1 = 2 ]'
    patterns = {**EPOCH, "step": r"step (\d+)"}
    command = shell(text, f"{{attempt}} '{before}' '{after}'", scrape=patterns)
    (result,) = sweep(command, retries=1, **MONITOR)
    assert [entry["acc"] for entry in result.history if "acc" in entry] == [9, 2]


def test_an_ambiguous_number_is_a_warning_but_for_the_monitor_it_fails_the_trial_at_once():
    text = 'echo "Accuracy: $1 loss 0,5"; [ $1 = 1 ] || exec sleep 600'
    command = shell(text, "{x}", scrape={**ACC, "loss": r"loss (\d+)"})
    good, bad = sweep(command, {"x": ["1", "0,93"]}, retries=1, on_failure="continue", **MONITOR)
    assert (good.score, "points at '0,5'" in good.warnings[0]) == (1, True)
    assert (bad.status, bad.attempts, "points at '0,93'" in bad.error) == ("failed", 1, True)


def test_printed_and_reported_metrics_share_one_history():
    code = "import lightning_qdaq as q\nfor n in 1, 2: print('Accuracy:', n); q.current_trial().report(n=n)"  # noqa: E501
    (result,) = sweep(Command(["python", "-c", code], scrape=ACC))
    assert result.history == [{"acc": 1}, {"n": 1}, {"acc": 2}, {"n": 2}]


def test_a_pattern_that_never_matches_is_named():
    command = shell('echo "$1"', "{text}", scrape={**ACC, "loss": r"loss=(\S+)"})
    grid = {"text": ["accuracy 1", "Accuracy: ..", "Accuracy: 1"]}
    never, no_number, other = sweep(command, grid, retries=1, on_failure="continue", **MONITOR)
    assert never.error.startswith(r"The pattern for 'acc', Accuracy: ([\d.]+), never matched")
    assert (never.attempts, never.error.endswith("\naccuracy 1")) == (1, True)
    assert "matched '..', which is not a number" in no_number.error
    assert (other.score, "'loss'" in other.warnings[0]) == (1, True)


def test_a_corrected_pattern_runs_a_finished_program_again():
    text = '[ -e "$1/done" ] || echo Accuracy: 1; touch "$1/done"'
    sweep(shell(text, "{dir}", scrape={"acc": "acc (.)"}), on_failure="continue", **MONITOR)
    assert sweep(shell(text, "{dir}", scrape=ACC), **MONITOR)[0].score == 1
