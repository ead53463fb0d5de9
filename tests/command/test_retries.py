"""What a program's retry keeps: its reports, and its checkpoints."""

import json
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from lightning_qdaq import Command
from lightning_qdaq.command.metrics.history import count_kept
from tests.sweeping import TERMINAL, sweep

MONITOR = {"monitor": "acc", "mode": "max", "on_failure": "continue", "devices": ["cpu"]}
# One line of `plan` for each attempt: how it opens its file, and the rows that it writes.
WRITER = """
plan=$(echo "$3" | cut -d'|' -f"$2"); set -- "$1" $plan
file=$1/log.csv; how=$2; shift 2
[ "$how" = w ] && : > "$file"
[ "$how" = n ] && { mkdir "$(dirname "$file")/v$$"; file=$(dirname "$file")/v$$/log.csv; }
[ -s "$file" ] || [ "$how" = - ] || echo epoch,acc > "$file"
for row; do
    case $row in
        die) exit 1 ;;
        kill) kill -KILL $PPID $$ ;;
        *~) printf %s "${row%?}" >> "$file" ;;
        *) echo "$row" >> "$file" ;;
    esac
done
"""


def curve(result):
    return [entry["acc"] for entry in result.history if "acc" in entry]


def reports(epochs, value):
    """As MMEngine logs: a loss by iteration, and an accuracy by epoch, both as "step"."""
    return [
        row
        for epoch in epochs
        for row in ({"step": 10 * epoch, "loss": value}, {"step": epoch, "acc": value})
    ]


@given(st.data())
def test_a_retry_keeps_the_reports_before_its_first_epoch(data):
    reached = data.draw(st.integers(0, 8))
    start = data.draw(st.integers(0, reached))
    earlier, new = reports(range(reached), 1), reports(range(start, 9), 2)
    greeting = data.draw(st.sampled_from([[], [{"step": 0, "parameters": 5}]]))
    kept = count_kept(greeting + earlier, greeting + new, "acc", was_given_checkpoint=False)
    assert (greeting + earlier)[:kept] == (greeting + reports(range(start), 1) if start else [])


def test_a_retry_in_a_later_fold_keeps_the_folds_before():
    rows = [{"epoch": epoch, "fold": fold, "acc": 1} for fold in (0, 1) for epoch in (0, 1)]
    assert count_kept(rows, rows[3:], "acc", was_given_checkpoint=False) == 3


def test_an_epoch_that_is_printed_after_its_metric_takes_the_metric_with_it():
    earlier = [{"acc": 9}, {"epoch": 0}, {"epoch": 0, "acc": 8}, {"epoch": 1}]
    for epoch, kept in [(0, 0), (1, 2), (2, 4)]:
        new = [{"acc": 1}, {"epoch": epoch}]
        assert count_kept(earlier, new, "acc", was_given_checkpoint=False) == kept


def test_a_score_comes_from_the_run_that_finished_and_the_epochs_that_it_resumed_from():
    expected = {
        "a 0,5 1,9 die|a 0,5 1,6 2,7": [5, 6, 7],  # It starts over, and appends.
        "w 0,5 1,9 die|w 0,4 1,6": [4, 6],  # It starts over, and rewrites.
        "w 0,5 1,9 die|w 0,5 1,9 2,7": [5, 9, 7],  # The same again, to the digit.
        "w 0,5 1,9 die|w 2,7 3,6": [5, 9, 7, 6],  # It resumes, and rewrites.
        "a 0,5 1,9 die|a 1,6 2,7": [5, 6, 7],  # It had not saved its last epoch.
        "w 0,5 1,9 kill|w 2,7 kill|w 3,6": [5, 9, 7, 6],  # Nothing could be reported in time.
        "a 0,5 1,9 die|a 2,8 die|a 0,1": [1],
        "a 0,5 1,9~ die|a 1,6 2,7~ die|a 2,4": [5, 6, 4],  # Each left half a line.
        "a 0,5 1,9 die|-": [5, 9],  # It had finished.
        "n 0,9 1,5 die|n 1,6 2,7": [9, 6, 7],  # Each attempt has a folder of its own.
        "n 0,9 1,5 die|n 0,6 1,7": [6, 7],
    }
    Path("job.sh").write_text(WRITER)
    command = Command("sh job.sh {dir} {attempt} {plan}", metrics_file="{dir}/**/log.csv")
    results = sweep(command, {"plan": list(expected)}, retries=2, **MONITOR)
    assert {r.params["plan"]: r.error or curve(r) for r in results} == expected
    assert not any(result.warnings for result in results)


def test_a_retry_that_writes_another_file_is_not_scored_by_the_crashed_attempts():
    Path("job.sh").write_text(WRITER)
    command = Command("sh job.sh {dir} {attempt} 'w 0,9 die|n 0,1'", metrics_file="{dir}/log.csv")
    (result,) = sweep(command, retries=1, **MONITOR)
    assert (result.status, "Give metrics_file a pattern" in result.error) == ("failed", True)


def test_rows_with_no_epoch_are_never_guessed_into_the_score():
    plans = {
        "printf 'acc\\n1\\n9\\n' > m.csv|printf '1\\n2\\n3\\n' >> m.csv": 3,
        "printf 'acc\\n1\\n9\\n' > m.csv|printf '2\\n3\\n' >> m.csv": None,
        "printf 'acc\\n1\\n9\\n' > m.csv|printf 'acc\\n2\\n3\\n' > m.csv": 3,
        'echo \'{"acc": 9, "epoch": 1}\' > m.json|echo \'{"acc": 3, "epoch": 5}\' > m.json': 3,
        "echo '{\"acc\": [9]}' > m.json|echo '{\"acc\": [9, 3]}' > m.json": 9,
    }
    Path("job.sh").write_text('eval "$(printf %s "$2" | cut -d"|" -f$1)"; [ $1 = 2 ]')
    command = Command("sh job.sh {attempt} {plan}", cwd="{dir}", metrics_file="m.*")
    results = sweep(command, {"plan": list(plans)}, retries=1, **MONITOR)
    assert {r.params["plan"]: r.error or r.score for r in results} == plans


# As timm's: it logs, saves, and forgets its best when it resumes. Its weights are their accuracy.
FORGETFUL = """
import json, os, sys
from pathlib import Path

plan, *given = sys.argv[1:]
start, best = int(Path(given[0]).read_text()) + 1 if given else 0, 0
for epoch, acc in enumerate(json.loads(plan), start):
    if acc == "die":
        os._exit(1)
    with open("summary.csv", "a") as file:
        print(f"epoch,acc\\n{epoch},{abs(acc)}", file=file)
    print(f"Epoch {epoch}: acc {abs(acc)}")
    if acc < 0:  # Between its report and its checkpoint.
        os._exit(1)
    Path(f"last-{epoch}.pth").write_text(str(epoch))
    if acc > best:
        Path("best.pth").write_text(str(best := acc))
"""


def forgetful(**options):
    Path("train.py").write_text(FORGETFUL)
    Path("job.sh").write_text('exec python -S "$1" "$(echo "$3" | cut -d"|" -f$2)" $4')
    options = {"last_checkpoint": "last-*.pth", "best_checkpoint": "best.pth", **options}
    return Command("sh job.sh train.py {attempt} {plan} {checkpoint}", cwd="{dir}", **options)


@pytest.mark.parametrize(
    "source",
    [{"metrics_file": "summary.csv"}, {"scrape": {"epoch": r"Epoch (\d+)", "acc": r"acc (\d+)"}}],
    ids=["saved", "printed"],
)
def test_the_checkpoint_holds_the_scored_weights_also_if_a_retry_has_overwritten_them(source):
    plans = {
        ((5, 9, "die"), (7, "die"), (6,)): [5, 9, 7, 6],
        ((5, 6, "die"), (9, "die"), (7,)): [5, 6, 9, 7],
        ((5, 6, "die"), (7, "die"), (9,)): [5, 6, 7, 9],
        ((5, -9), (9, "die"), (6,)): [5, 9, 6],
        ((8, "die"), (5, -9), (6,)): [8, 5, 6],
        ((8, -9), (6, 7)): [8, 6, 7],
    }
    grid = {"plan": ["|".join(map(json.dumps, plan)) for plan in plans]}
    results = sweep(forgetful(**source), grid, retries=2, **MONITOR)
    assert [curve(result) for result in results] == list(plans.values())
    assert [int(r.checkpoint.read_text()) for r in results] == list(map(max, plans.values()))
    assert [len(list(r.dir.glob("checkpoints/*"))) for r in results] == [1, 1, 0, 1, 1, 1]
    assert not any(result.warnings for result in results)


def test_the_last_checkpoint_goes_with_the_last_score_and_keep_deletes_both_kinds():
    command = forgetful(metrics_file="summary.csv")
    worse, better = sweep(command, {"plan": ["[9, 1]", "[3, 2]"]}, score="last", keep=1, **MONITOR)
    assert better.checkpoint == better.dir / "last-1.pth"
    assert [path.name for path in worse.dir.glob("[!.]*") if "pth" in path.name] == []
    assert (worse.dir / "summary.csv").exists()


def test_a_damaged_checkpoint_is_passed_over_and_another_sweeps_is_never_given():
    Path("job.sh").write_text(
        '[ $1 = 2 ] && exec echo "$4"; echo 1 > $2/1.pt; [ $3 = torn ] && : > $2/2.pt; exit 1'
    )
    command = Command("sh job.sh {attempt} {dir} {x} {checkpoint}", last_checkpoint="{dir}/?.pt")
    (result,) = sweep(command, {"x": "torn"}, retries=1)
    assert result.log.read_text().endswith("/1.pt\n")
    assert "2.pt was damaged" in result.warnings[0]

    Path("old-0.pt").write_text("1")
    command = Command(
        "sh -c 'echo [$0]; [ {attempt} = 2 ]' {checkpoint}", last_checkpoint="old-{seed}.pt"
    )
    assert "old-0" not in sweep(command, retries=1, out="other")[0].log.read_text()


def test_a_retry_that_starts_over_beside_a_checkpoint_names_the_remedy():
    command = forgetful(metrics_file="summary.csv", last_checkpoint=None)
    (result,) = sweep(command, {"plan": '[5, "die"]|[6]'}, retries=1, **MONITOR)
    assert result.score == 6
    assert "last_checkpoint='{dir}/last-0.pth'" in result.warnings[0]
    assert "started over" in TERMINAL.read_text()
