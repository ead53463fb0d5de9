import pytest

from lightning_qdaq.store.events import Doubt, Notice, Outcome, Report, Running
from lightning_qdaq.store.exchange import jobs
from lightning_qdaq.store.exchange.jobs import Feed, JobFolder, StopOrder, VerdictOrder


def test_a_line_is_read_once_and_only_when_it_is_whole(tmp_path):
    path = tmp_path / "feed"
    reader = Feed(path, dict)
    path.write_text('{"a": 1}\n{"b"')
    assert reader.read() == [{"a": 1}]
    path.write_text('{"a": 1}\n{"b": 2}\n')
    assert (reader.read(), reader.read()) == ([{"b": 2}], [])


def test_what_could_not_be_written_goes_first_later(tmp_path):
    feed = Feed(tmp_path / "away/feed", dict)
    assert not feed.write([{"a": 1}])
    (tmp_path / "away").mkdir()
    assert feed.write([{"b": 2}])
    assert feed.read() == [{"a": 1}, {"b": 2}]


@pytest.mark.parametrize(
    "line",
    [b"\xff{", b"[]", b"7", b'{"event": "report", "time": 1, "fields": {}}', b"[" * 10**5],
    ids=range(5),
)
def test_a_damaged_line_costs_only_itself_and_leaves_a_doubt_in_its_place(tmp_path, line):
    folder = JobFolder(tmp_path)
    for feed in (folder.news, folder.orders):
        feed.path.write_bytes(line + b"\n")
    folder.tell(Outcome("completed", 1.0))
    folder.orders.write([VerdictOrder(2, prune=True), StopOrder()])
    assert [type(each.fields) for each in folder.news.read()] == [Doubt, Outcome]
    assert [type(fact) for _, fact in folder.story()] == [Doubt, Outcome]
    assert folder.orders.read() == [VerdictOrder(2, prune=True), StopOrder()]


def test_zeros_that_nfs_shows_for_new_content_are_waited_out_but_not_for_ever(
    tmp_path, monkeypatch
):
    path = tmp_path / "feed"
    feed = Feed(path, dict)
    path.write_bytes(b"\0" * 8 + b'\n{"b": 2}\n')
    assert feed.read() == []
    path.write_bytes(b'{"a": 1}\n{"b": 2}\n\0\n{"c": 3}\n')
    assert feed.read() == [{"a": 1}, {"b": 2}]
    monkeypatch.setattr(jobs, "_HOLE_SECONDS", 0)
    assert feed.read() == [{"c": 3}]


def test_the_story_has_the_jobs_progress_and_the_queues_word_on_its_end(tmp_path):
    def story():
        return [fact for _, fact in folder.story()]

    folder = JobFolder(tmp_path)
    folder.note(Running(waits="sbatch"))
    folder.note(Running(job="7", waits="Priority"))
    assert story() == [Running(job="7", waits="Priority")]
    progress = [Running(job="7"), Report(0, {"loss": 1.5})]
    for fact in [*progress, Notice("advice"), Outcome("failed")]:
        folder.tell(fact)
    assert story() == [*progress, Outcome("failed")]
    folder.note(Outcome("interrupted"))
    assert story() == [*progress, Outcome("interrupted")]


def test_each_attempt_at_each_trial_has_a_folder_of_its_own(tmp_path):
    keys = [("lr=1/seed=1", 1), ("lr=2/seed=1", 1), ("lr=2/seed=1", 2)]
    paths = [JobFolder.of(tmp_path, *key).path for key in keys]
    assert len(set(paths)) == 3
    assert JobFolder.of(tmp_path, tmp_path / "lr=1/seed=1", 1).path == paths[0]
