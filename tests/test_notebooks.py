import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

from lightning_qdaq import load_results

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


class Run(NotebookClient):
    """A notebook in a real kernel of this interpreter, with each state of its live displays."""

    def __init__(self, name, *more_code, settings=""):
        notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
        next(cell for cell in notebook.cells if cell.cell_type == "code").source += f"\n{settings}"
        notebook.cells += map(nbformat.v4.new_code_cell, more_code)
        # With no folders to search, "python3" cannot be a kernel of another environment.
        specs = KernelSpecManager(kernel_dirs=[])
        manager = AsyncKernelManager(kernel_spec_manager=specs, transport="ipc", ip="kernel")
        super().__init__(notebook, km=manager, startup_timeout=120, timeout=240)
        self.frames = []
        self.execute(cleanup_kc=True)

    def process_message(self, msg, cell, cell_index):
        if msg["content"].get("transient", {}).get("display_id"):
            self.frames.append(msg["content"]["data"]["text/plain"])
        return super().process_message(msg, cell, cell_index)

    def outputs(self, code):
        (cell,) = (c for c in self.nb.cells if c.cell_type == "code" and code in c.source)
        return cell.outputs

    def text(self, code):
        return "".join(o.text if "text" in o else o.data["text/plain"] for o in self.outputs(code))

    def pictures(self, code):
        return [o.data["image/png"] for o in self.outputs(code) if "image/png" in o.get("data", {})]


@pytest.fixture(autouse=True)
def _plain_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Threads that spin crawl on a loaded machine.
    monkeypatch.delenv("MPLBACKEND", raising=False)


def test_every_notebook_is_run_here_and_stored_without_outputs():
    paths = sorted(NOTEBOOKS.glob("*.ipynb"))
    names = ["callbacks-and-metric", "cifar-data", "race", "study", "sweep"]
    assert [path.stem for path in paths] == names
    for path in paths:
        cells = nbformat.read(path, as_version=4).cells
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_the_callbacks_and_the_metric():
    run = Run("callbacks-and-metric")
    assert "{'loss': 2.0, 'recall': tensor([1., 0.]" in run.text("mean.value()")
    log = run.text("Validation accuracy")
    assert log.count("Seed 1,") == 1
    assert float(re.search(r"Validation accuracy: (\S+)", log)[1]) > 0.25
    assert "'seed': 1" in run.text("run.json")
    assert "Largest difference in a weight: 0.0\n" in run.text("Largest difference")
    shares = re.findall(r"^\w+ +[\d.]+ +([\d.]+)%$", run.text("timer.summary()"), re.MULTILINE)
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.5)
    assert "'instances': 4" in run.text("stopwatch.transcript()")


def test_the_cifar_data():
    run = Run("cifar-data")
    assert "synthetic [" in run.text("data.classes)")
    cells = ["test_dataloader", '"none"', '"standard"', '"resnet50"', "RandomRotation"]
    pictures = [picture for code in cells for picture in run.pictures(code)]
    assert len(pictures) == len(set(pictures)) == 5
    assert "[9, 3, 224, 224]" in run.text('"resnet50"')
    assert f"val images per class: {[50] * 10}" in run.text("bincount")


def test_a_sweep_of_a_model_from_a_cell():
    run = Run("sweep", "figure = results.plot(ax=None)")

    # The live view is one display that changes in place, and that leaves nothing stale behind.
    outputs = run.outputs("results = run_sweep(")
    assert [o.data["text/plain"] for o in outputs if o.output_type == "display_data"] == [""]
    assert all(output.get("name") != "stderr" for output in outputs)
    opening, running, not_forked, closing = run.text("results = run_sweep(").splitlines()
    assert "because it is a notebook's kernel" in not_forked
    assert "no GPU is visible" in opening
    assert running.startswith("Running 4 trials")
    assert closing == "Finished: 4 completed."
    assert any(frame.startswith("cpu  lr=0.001 seed=0") for frame in run.frames)
    assert any(frame.startswith("Open: lr=") for frame in run.frames)
    for frame in filter(None, run.frames):
        *lines, totals = frame.splitlines()
        trials = [line for line in lines if line.startswith("cpu ")]
        assert lines == trials or lines[0].startswith(("Open: ", "Decided: "))
        assert re.fullmatch(r"\d of 4 done, 0 failed(, about .* left)?", totals)
        for line in trials:
            assert re.fullmatch(r"cpu  lr=\S+ seed=\d *(epoch \d(  val_acc [\d.]+)?)?", line)

    results = load_results("runs/lr-synthetic")
    best = results.summary()[0]
    assert best.params == {"lr": 0.02}
    (table,) = run.outputs("results.summary()")
    assert f">{best.mean:.4f} ± {best.std:.4f}</td>" in table.data["text/html"]
    for code in ("results.plot()", 'results.plot("train_loss")', "figure = results.plot("):
        assert len(run.pictures(code)) == 1
    assert "backward" in run.outputs("time_report()")[0].data["text/html"]
    assert float(run.text("load_from_checkpoint").split()[-1]) > 0.3
    assert r"\begin{tabular}" in run.text("to_latex")
    assert "Learning curves" in (results.out / "report.html").read_text(encoding="utf-8")


def test_a_race_from_the_sweep_to_the_table():
    grid = {"lr": [0.0, 0.001, 0.01], "batch": 128}
    run = Run("race", settings=f"GRID = {grid}; SEEDS, NEW_SEEDS, IMAGES, EPOCHS = 2, 2, 200, 1")
    assert "Running up to " in run.text("raced = run_sweep(")
    assert "baseline" in run.text("raced.summary()")
    assert "test_acc" in run.text("confirmation.compare")
    assert re.search(r"toprule\n.* & Validation .*\n.midrule\n.*textbf", run.text("to_latex"))
    assert re.search(r"The race: [56] trials.*\nThe full grid: 6 trials", run.text("full = "))
    assert Path("runs/race-synthetic/race.html").is_file()


def test_a_study_from_one_sweep_to_the_table_the_figure_and_the_sentence():
    settings = """
RATES, SEEDS, NEW_SEEDS, IMAGES, EPOCHS = {"sgd": [0.0, 0.1], "adamw": [0.01]}, 2, 2, 400, 1
DATASETS = {"synthetic": {"name": "synthetic", "train_size": IMAGES}}"""
    run = Run("study", settings=settings)
    cell = r"(\\textbf\{)?[\d.]+ \$\\pm\$ [\d.]+\}? \\\\"
    assert re.search(rf"SGD & {cell}\nAdamW & {cell}\n.bottomrule", run.text("to_latex"))
    assert len(run.pictures("study.plot(")) == 1
    assert re.match("synthetic: Mean test_acc .* Welch's t-test, p ", run.text("compare("))
    assert Path("runs/study-synthetic/report.html").is_file()
