import http.server
import os
import threading

import pytest

from lightning_qdaq import CIFARDataModule, DataError
from lightning_qdaq.datamodules.files import archive, download
from tests.datamodules.files import Sample, make_official, opened, packed
from tests.processes import Call, wait_until

ARCHIVE = "cifar-10-python.tar.gz"


class Mirror(http.server.ThreadingHTTPServer):
    """Answers with each of ``faults`` in turn, and with ``content`` from then on."""

    def __init__(self, content, faults):
        super().__init__(("127.0.0.1", 0), Handler)
        self.content, self.faults, self.requests = content, list(faults), []
        self.release = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/files"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        mirror.requests.append(self.path)
        fault = mirror.faults.pop(0) if mirror.faults else None
        if isinstance(fault, int):
            self.send_error(fault)
            return
        content = fault if isinstance(fault, bytes) else mirror.content
        self.send_response(200)
        if fault != "no length":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        half = len(content) // 2
        self.wfile.write(content[:half])
        if fault == "stall":
            mirror.release.wait()
        if fault != "cut":
            self.wfile.write(content[half:])

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(sample, tmp_path_factory, monkeypatch):
    folder = sample.python(tmp_path_factory.mktemp("official"))
    make_official(folder, monkeypatch)
    monkeypatch.setattr(download, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(Mirror, "handle_error", lambda *_: None)  # Clients hang up on purpose.
    os.environ["no_proxy"] = "127.0.0.1"
    mirrors = []

    def start(*faults):
        mirrors.append(Mirror(packed(folder), faults))
        return mirrors[-1]

    yield start
    for mirror in mirrors:
        mirror.release.set()
        mirror.shutdown()
        mirror.server_close()


def fetch(root, *mirrors, verify=True):
    return opened(root, download=True, verify=verify, mirrors=[mirror.url for mirror in mirrors])


def files(root):
    return [path.name for path in root.iterdir() if path.suffix != ".lock"]


def test_it_downloads_once_with_a_progress_bar(serve, sample, tmp_path, capsys):
    mirror, root = serve(), tmp_path / "new" / "data"
    sample.assert_read_from(root, download=True, verify=True, mirrors=mirror.url + "/")
    assert mirror.requests == [f"/files/{ARCHIVE}"]
    assert f"{ARCHIVE}: 100%" in capsys.readouterr().err
    assert files(root) == [ARCHIVE]


def test_construction_and_its_attributes_download_nothing(serve, sample, tmp_path):
    mirror = serve()
    data = CIFARDataModule(tmp_path / "data", mirrors=[mirror.url])
    assert data.classes == list(sample.spec.classes)
    assert not mirror.requests
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", [503, 429, "cut"])
def test_a_passing_fault_is_retried(fault, serve, sample, tmp_path):
    mirror = serve(fault, fault)
    fetch(tmp_path, mirror)
    assert len(mirror.requests) == 3
    sample.assert_read_from(tmp_path, verify=True)


def test_a_silent_server_times_out(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT", 0.1)
    with pytest.raises(DataError, match="timed out"):
        fetch(tmp_path, serve("stall", "stall", "stall"))


def test_mirrors_are_tried_in_turn_until_one_has_the_right_files(
    serve, sample, tmp_path, tmp_path_factory
):
    other = packed(Sample(seed=1).python(tmp_path_factory.mktemp("other")))
    mirrors = [
        serve(404),
        serve(b"<html>Sign in</html>"),
        serve(other),
        serve("no length"),
        serve(),
    ]
    fetch(tmp_path, *mirrors)
    assert [len(mirror.requests) for mirror in mirrors] == [1, 1, 1, 1, 0]
    sample.assert_read_from(tmp_path, verify=True)


def test_a_failure_names_each_mirror_and_leaves_nothing(serve, tmp_path):
    missing, broken = serve(404), serve(500, 500, "cut")
    with pytest.raises(DataError, match=f"put {ARCHIVE} into") as caught:
        fetch(tmp_path, missing, broken)
    assert f"{missing.url}/{ARCHIVE}: HTTP Error 404" in str(caught.value)
    assert f"{broken.url}/{ARCHIVE}: the connection closed" in str(caught.value)
    assert len(missing.requests) == 1
    assert not files(tmp_path)


@pytest.mark.parametrize("fault", [None, "no length"])
def test_a_download_cannot_grow_past_the_stated_size(fault, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 2**18)
    with pytest.raises(DataError, match=r"larger than 0\.25 MiB"):
        fetch(tmp_path, serve(fault))


def test_a_root_that_cannot_be_written_is_named(serve, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="root that you can write to"):
        fetch(tmp_path / "file" / "data", serve())


def test_the_advice_for_a_damaged_file_works(serve, sample, tmp_path):
    path = sample.python(tmp_path) / "data_batch_2"
    path.write_bytes(b"damaged")
    mirror = serve()
    with pytest.raises(DataError, match="delete it and pass download=True"):
        fetch(tmp_path, mirror)
    path.unlink()
    fetch(tmp_path, mirror)
    sample.assert_read_from(tmp_path, verify=True)


def start_fetching(root, url, mark):
    def trial():
        mark.touch()
        data = opened(root, download=True, mirrors=[url])
        return len(data.test_dataloader().dataset)

    return Call(trial)


def test_trials_that_start_together_download_once(serve, tmp_path):
    mirror, marks = serve("stall"), [tmp_path / str(number) for number in range(3)]
    calls = [start_fetching(tmp_path / "data", mirror.url, mark) for mark in marks]
    wait_until(lambda: mirror.requests and all(mark.exists() for mark in marks))
    mirror.release.set()
    assert [call.result() for call in calls] == [20] * 3
    assert len(mirror.requests) == 1


def test_a_killed_download_does_not_break_the_next(serve, sample, tmp_path):
    mirror, root = serve("stall"), tmp_path / "data"
    call = start_fetching(root, mirror.url, tmp_path / "mark")
    wait_until(lambda: any(path.stat().st_size for path in root.glob(".*.draft")))
    call.process.kill()
    call.process.join()
    fetch(root, mirror)
    sample.assert_read_from(root, verify=True)
    assert files(root) == [ARCHIVE]


def test_a_changed_copy_one_folder_down_does_not_stop_a_download(serve, sample, tmp_path):
    Sample(seed=1).python(tmp_path / "poisoned")
    with pytest.raises(DataError, match=r"poisoned.* altered"):
        opened(tmp_path, verify=True)
    with pytest.warns(UserWarning, match=r"passed over: .*poisoned"):
        fetch(tmp_path, serve())
    sample.assert_read_from(tmp_path, verify=True)
