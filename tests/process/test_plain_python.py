"""A script's function does the same in a trial, and from a snapshot, as under plain Python."""

from pathlib import Path

import pytest

from lightning_qdaq import run_sweep
from tests.scripts import by_snapshot, in_a_trial, plainly, run_script

MODULES = {
    "options.py": """
        import dataclasses, enum, functools, sqlite3, threading, torch

        VALUES = {"rate": 0.1, "model": {"depth": 1}}
        UNSET = object()
        LOCK, DATABASE = threading.Lock(), sqlite3.connect(":memory:")
        BUILDERS = {}

        class Tree(dict):
            def __init__(self, **values):
                super().__init__(**values)
                self.__dict__ = self

        TREE = Tree(a=1)

        class Norm(enum.Enum):
            BATCH, LAYER = 1, 2

        norm = Norm.BATCH

        class Block:
            scale, values = 1, VALUES
            def name(self): return "own"

        @dataclasses.dataclass
        class Run:
            values: dict = dataclasses.field(default_factory=lambda: VALUES)

        def read(values=VALUES, fallback=UNSET): return values, fallback is UNSET

        @torch.no_grad()
        def quietly(values=VALUES): return values["rate"], torch.is_grad_enabled()

        def one(): return 1

        def counter(calls=0):
            def count():
                nonlocal calls
                calls += 1
                return calls
            return count

        count = counter()
    """,
    "parts/stem.py": """
        from options import VALUES
        MODEL = VALUES["model"]
    """,
    "main.py": """
        import functools, importlib, options, parts.stem
        from options import TREE, VALUES

        def doubled(function):
            return functools.wraps(function)(lambda: 2 * function())

        VALUES["decay"], TREE.b, options.norm = 5, 2, options.Norm.LAYER
        options.Block.scale, options.Block.name = 3, lambda self: "patched"
        options.one = doubled(options.one)
        options.BUILDERS["wide"] = type("Wide", (options.Block,), {"scale": 4})
        options.count()

        def train(trial):
            VALUES["rate"] = VALUES["model"]["depth"] = TREE.c = 7
            block = options.Block()
            show(options.read(), options.quietly(), options.Run(), dict(options.TREE))
            show(block.scale, block.values, block.name(), options.BUILDERS["wide"].scale)
            show(options.one(), options.count(), options.norm is options.Norm.LAYER)
            show(options.LOCK.acquire(), options.DATABASE.execute("select 1").fetchall())
            show(importlib.import_module("parts.stem").MODEL)

        run(train)
    """,
}

NAMES = {
    "main.py": """
        import abc, argparse, collections, contextlib, functools, inspect, os, pickle, sys, uuid
        import xml.etree.ElementTree
        from random import random, seed

        os.mkdir("made once")
        args = argparse.Namespace(epochs=1)
        config, steps, KINDS = vars(args), 0, []
        Pair = collections.namedtuple("Pair", "a b")

        class Counted(abc.ABCMeta):
            made = []
            def __init__(cls, *arguments, **options):
                super().__init__(*arguments)
                Counted.made.append(cls.__name__)

        class Kind(metaclass=Counted):
            def __init_subclass__(cls, key):
                KINDS.append(key)

        class Small(Kind, key="small"):
            @functools.cached_property
            def width(self): return 8

        @functools.lru_cache(2)
        def square(x): return x * x

        @functools.singledispatch
        def describe(x): return "anything"

        describe.register(int, lambda x: "a number")

        @contextlib.contextmanager
        def stepping():
            global steps
            steps += 1
            yield

        def never_named(): return "found"

        def main(total=0):
            def add():
                nonlocal total
                total += 1

            def train(trial):
                args.epochs = 2
                with stepping():
                    add()
                sys.modules["random"].seed(0)
                show(config, total, sys.modules["__main__"].steps, eval("never" + "_named")())
                show(Small().width, KINDS, Counted.made, square(3), describe(1), describe(""))
                show(pickle.loads(pickle.dumps(Pair(1, 2))), inspect.getsource(Small), random())
                show(xml.etree.ElementTree.fromstring("<a/>").tag, os.path.basename(__file__))

            run(train)

        main()
    """
}

TENSORS = {
    "main.py": """
        import numpy as np, torch

        torch.manual_seed(0)
        grid = np.zeros((2, 3))
        column, shared = grid[:, 1], torch.from_numpy(grid)
        flat = torch.zeros(4, dtype=torch.float16)
        tail, alias = flat[2:], flat.numpy()
        saved = np.lib.format.open_memmap("saved.npy", "w+", "f4", (2,))
        net = torch.nn.Linear(2, 1)
        net.bias.register_hook(lambda gradient: 10 * gradient)
        net(torch.ones(2)).backward()
        optimizer = torch.optim.SGD(net.parameters(), 1)

        @torch.compile(backend="eager")
        def compiled(x): return x + net.bias

        def train(trial):
            column[:], tail[:], saved[1:] = 1, 2, 3
            saved.flush()
            net(torch.ones(2)).backward()
            optimizer.step()
            show(grid, shared, flat, alias, np.load("saved.npy"), net.weight, compiled(tail[0]))

        run(train)
    """
}

SETTINGS = {
    "main.py": """
        import argparse, functools, logging, multiprocessing, signal, sys, warnings
        import numpy as np, PIL.ImageFile, torch
        from torch.backends import cudnn

        class Both:
            def __init__(self, *streams): self.streams = streams
            def write(self, text): [stream.write(text) for stream in self.streams]
            def flush(self): [stream.flush() for stream in self.streams]

        sys.stdout = Both(sys.stdout, open("printed.txt", "w"))
        print("before")
        logging.basicConfig(filename="log.txt", filemode="w", level="INFO", format="> %(message)s")
        logging.info("before")
        lines = open("main.py")
        lines.readline()
        warnings.filterwarnings("error", "diverged")
        signal.signal(signal.SIGALRM, lambda *_: show("alarm"))
        multiprocessing.set_start_method("spawn", force=True)
        np.seterr(over="raise")
        PIL.ImageFile.LOAD_TRUNCATED_IMAGES = cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cuda.enable_math_sdp(False)
        torch.set_default_dtype(torch.float64)
        torch.set_printoptions(precision=2)
        torch.set_grad_enabled(False)
        torch.serialization.add_safe_globals([argparse.Namespace])
        torch._dynamo.config.cache_size_limit = 3
        torch.load = functools.partial(torch.load, map_location="cpu")
        torch.nn.Linear.extra_repr = lambda self: "patched"

        def train(trial):
            print("within", flush=True)
            logging.info("within")
            signal.raise_signal(signal.SIGALRM)
            try:
                warnings.warn("diverged")
            except UserWarning:
                show("raised")
            show(open("printed.txt").read(), open("log.txt").read(), lines.readline())
            show(multiprocessing.get_start_method(), np.geterr(), torch.tensor(1 / 3))
            show(PIL.ImageFile.LOAD_TRUNCATED_IMAGES, cudnn.benchmark, torch.is_grad_enabled())
            show(torch.backends.cuda.matmul.allow_tf32, torch.backends.cuda.math_sdp_enabled())
            show(argparse.Namespace in torch.serialization.get_safe_globals(), torch.load.keywords)
            show(torch._dynamo.config.cache_size_limit, torch.nn.Linear(1, 1))

        run(train)
    """
}


@pytest.mark.parametrize(
    "files", [MODULES, NAMES, TENSORS, SETTINGS], ids=["modules", "names", "tensors", "settings"]
)
def test_a_function_sees_what_it_would_under_plain_python(files):
    expected = run_script(files, plainly, "plain")
    assert len(expected) > 5
    assert run_script(files, in_a_trial, "fork") == expected
    assert Path("fork/terminal.txt").read_text() in ("", "before\n")
    assert run_script(files, by_snapshot, "snapshot") == expected


def test_what_cannot_be_pickled_is_inherited_also_after_work_that_starts_threads():
    script = """
        import csv, io, itertools, sqlite3, torch, tqdm

        torch.set_num_threads(2)
        total = (torch.ones(2**20) * 2).sum()
        list(tqdm.trange(2, file=io.StringIO()))
        try:
            import pandas
            pandas.DataFrame({"a": [1]}).to_parquet("table")
            pandas.read_parquet("table")
        except ImportError:
            pass
        database, squares = sqlite3.connect(":memory:"), (n * n for n in itertools.count(2))
        table = open("table.csv", "w")
        writer = csv.writer(table, lineterminator=";")
        writer.writerow(["head"])

        def train(trial):
            torch.set_num_threads(2)
            writer.writerow([next(squares), *database.execute("select 1").fetchone()])
            show((torch.ones(2**20) * 2).sum() == total)

        run(train)
        writer.writerow(["foot"])
        table.close()
        show(open("table.csv").read(), torch.get_num_threads())
    """
    shown = run_script({"main.py": script}, in_a_trial)
    assert shown == ["tensor(True)", "'head;4,1;foot;'", "2"]
    assert Path("terminal.txt").read_text() == ""


def test_each_trial_reads_an_open_file_from_where_the_script_left_it():
    script = """
        open("data", "wb").write(b"abcd")
        data = open("data", "rb", buffering=0)
        data.read(1)
        run(lambda trial: show(data.read(2)))
        show(data.read())
    """

    def twice(function):
        run_sweep(function, seeds=[0, 1], devices=["cpu"], progress=False)

    assert run_script({"main.py": script}, twice) == ["b'bc'", "b'bc'", "b'bcd'"]


def test_a_trial_ends_as_a_program_does():
    script = """
        import atexit, gzip, sys, threading

        atexit.register(show, "the script's exit handler")
        sys.excepthook = lambda kind, error, frames: show(error)

        def train(trial):
            global plain, zipped
            plain, zipped = open("plain.txt", "w"), gzip.open("zipped.gz", "wt")
            atexit.register(lambda: [show("exit handler"), plain.write("a"), zipped.write("b")])
            main = threading.main_thread()
            threading.Thread(target=lambda: main.join() or show("thread")).start()
            raise KeyError("crash")

        run(train)
        show(open("plain.txt").read(), gzip.open("zipped.gz").read())
    """

    def failing(function):
        run_sweep(function, devices=["cpu"], on_failure="continue", progress=False)

    shown = run_script({"main.py": script}, failing)
    assert shown[:5] == ["KeyError('crash')", "'thread'", "'exit handler'", "'a'", "b'b'"]


def test_the_scripts_own_handler_gets_the_signal_that_ends_a_trial():
    script = """
        import signal

        signal.signal(signal.SIGTERM, lambda *_: show("saving"))
        run(lambda trial: [signal.raise_signal(signal.SIGTERM), show("goes on")])
    """

    def signalled(function):
        (result,) = run_sweep(function, devices=["cpu"], on_failure="continue", progress=False)
        assert "got SIGTERM" in result.error

    assert run_script({"main.py": script}, signalled) == ["'saving'", "'goes on'"]


def test_spawned_workers_have_the_scripts_names_as_they_were_before_the_function():
    """The script has no main guard, so Python itself would start another sweep in each worker."""
    script = """
        import multiprocessing, sys
        import options

        show("top level")
        options.scale = 2

        def scaled(x): return options.scale * x

        def train(trial):
            options.scale = 100
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                show(pool.map(scaled, [1, 2]))

        run(train)
    """
    files = {"main.py": script, "options.py": "scale = 1"}
    assert run_script(files, in_a_trial) == ["'top level'", "[2, 4]"]
