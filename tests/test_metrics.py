import copy
import doctest
import io
import itertools
import math
import pickle
import weakref
from collections import defaultdict, namedtuple

import lightning.pytorch
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torchmetrics import MaxMetric, MetricCollection
from torchmetrics.wrappers import Running

from lightning_qdaq import ArgumentError, MeanAccumulator, _means, metrics
from tests.callbacks.sleepers import make_trainer
from tests.fake_cuda import GPU, Copies, fake_cuda
from tests.processes import in_process, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Pair = namedtuple("Pair", "first second")
numbers = st.floats(-1e6, 1e6) | st.integers(-(10**6), 10**6)
weights = st.just(0) | st.floats(1e-3, 1e3)
updates = st.lists(st.tuples(numbers, weights), min_size=1, max_size=20)


def filled(*values, **options):
    mean = MeanAccumulator(**options)
    for value in values:
        mean.update(value)
    return mean


def reference(pairs, update_weight=1):
    mean, total = None, 0
    for value, weight in pairs:
        if weight:
            share = update_weight * weight / (total + update_weight * weight)
            mean = value if mean is None else mean + share * (value - mean)
            total += weight
    return None if mean is None else pytest.approx(mean, rel=1e-9, abs=1e-6)


@pytest.fixture(params=[False, True], ids=["floats", "as on a GPU"])
def on_device(request, monkeypatch):
    """Also sends CPU tensors down the path of GPU tensors, which are never read in an update."""
    monkeypatch.setattr(_means, "_stays_on_device", lambda tensor: request.param)
    return request.param


def test_the_docstring_example_runs():
    failed, attempted = doctest.testmod(metrics)
    assert attempted > failed == 0


@given(updates, st.just(1) | st.floats(0.1, 10))
def test_it_follows_the_formula(pairs, update_weight):
    mean = MeanAccumulator(update_weight)
    for value, weight in pairs:
        mean.add(value, weight)
    assert mean.value() == reference(pairs, update_weight)


@given(updates, st.just(1) | st.floats(0.1, 10))
def test_it_follows_the_formula_with_values_and_weights_that_stay_tensors(pairs, update_weight):
    mean = MeanAccumulator(update_weight)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(_means, "_stays_on_device", lambda tensor: True)
        for pair in pairs:
            mean.update(*torch.tensor(pair, dtype=torch.float64))
    result = mean.value()
    assert (None if result is None else result.item()) == reference(pairs, update_weight)


@given(st.lists(st.tuples(st.dictionaries(st.sampled_from("abc"), numbers), st.floats(0.1, 9))))
def test_each_key_has_its_own_weight(pairs):
    mean = MeanAccumulator()
    for value, weight in pairs:
        mean.update({"inner": [value]}, weight)
    keys = {key for value, _ in pairs for key in value}
    expected = {key: reference((v[key], w) for v, w in pairs if key in v) for key in keys}
    assert mean.value() == ({"inner": [expected]} if keys else None)


@given(
    st.sampled_from([torch.bfloat16, torch.half, torch.float32, torch.uint8, torch.bool]),
    st.lists(st.integers(0, 3), max_size=3),
    st.integers(0, 99),
)
def test_any_dtype_and_shape_equals_a_float64_reference(dtype, shape, seed):
    generator = torch.Generator().manual_seed(seed)
    values = (255 * torch.rand(30, *shape, generator=generator)).to(dtype)
    torch.testing.assert_close(filled(*values).compute(), values.double().mean(0))


def test_the_result_has_the_inputs_structure():
    def nest(x):
        return {"n": x, 0: [torch.full((1,), x), (np.float32(x), {})], "p": Pair(np.full(2, x), x)}

    mean = filled(nest(1), nest(2))
    half = torch.tensor(1.5, dtype=torch.float64)
    expected = {"n": half, 0: [half[None], (half, {})], "p": Pair(half.expand(2), half)}
    torch.testing.assert_close(mean.compute(), expected)
    value = mean.value()
    kinds = [type(part) for part in (value["n"], *value[0], value[0][1][0], value["p"])]
    assert kinds == [float, torch.Tensor, tuple, float, Pair]


def test_a_million_updates_do_not_drift():
    mean, tenth = MeanAccumulator(), torch.tensor(0.1)
    for _ in range(1_000_000):
        mean.update(tenth)
    assert mean.update_count == 1_000_000
    assert mean.compute().item() == pytest.approx(tenth.item(), rel=1e-10)


def test_casting_the_model_loses_nothing():
    model = torch.nn.ModuleDict({"mean": filled(torch.full((2,), 1e5 + 0.25))})
    model.half().to(torch.bfloat16).type(torch.half)
    model["mean"].update(torch.zeros(2, dtype=torch.half))
    assert model["mean"].compute().tolist() == [50000.125] * 2


@pytest.mark.parametrize("update_weight", [1, 2])
def test_nan_and_infinity_show_where_they_were(update_weight):
    odd = torch.tensor([math.nan, math.inf, 1])
    result = filled(torch.ones(3), odd, torch.ones(3), update_weight=update_weight).compute()
    torch.testing.assert_close(result, odd.double(), equal_nan=True)


@pytest.mark.usefixtures("on_device")
def test_an_empty_batch_counts_for_nothing():
    mean = MeanAccumulator()
    mean.update(torch.ones(0).mean(), torch.tensor(0))
    assert mean.value() is None
    assert mean.compute().isnan()
    mean.update(2)
    assert mean.value() == 2


def test_it_is_empty_at_first_and_after_reset():
    used = filled({"a": 1})
    used.reduce()
    used.reset()
    for mean in (MeanAccumulator(), used):
        assert mean.value() is None
        assert mean.compute().isnan()
        mean.update([3])
        assert mean.value() == [3]


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("shape", [(), (2,)])
def test_it_shares_nothing_with_its_inputs_or_results(shape):
    source = torch.ones(shape, dtype=torch.float64, requires_grad=True)
    value, weight = source * 2, torch.tensor(1.0, dtype=torch.float64)
    mean = MeanAccumulator()
    assert not mean(value, weight).requires_grad
    mean.update(value)
    assert (value == 2).all()
    for tensor in (value.detach(), weight, mean.compute(), mean.value()):
        tensor.zero_()
    graph = weakref.ref(source)
    del source, value, tensor
    assert graph() is None
    assert (mean.compute() == 2).all()


def test_state_from_inference_mode_carries_on_outside_it():
    with torch.inference_mode():
        mean = filled(torch.ones(2))
    mean.update(torch.zeros(2))
    assert mean.compute().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("update_weight", [1, 2])
def test_an_update_never_reads_a_devices_tensor(update_weight):
    mean = MeanAccumulator(update_weight)
    unreadable = torch.ones((), device="meta")
    for weight in (1, 2, 0, unreadable, unreadable):
        mean({"loss": unreadable, "count": 1, "host": torch.ones(2)}, weight)
    assert mean.update_count == 5


@pytest.mark.parametrize("update_weight", [1, 2])
def test_a_step_on_cuda_mixes_no_devices_and_never_waits(update_weight):
    host = torch.ones(2)
    with fake_cuda():
        scalar, vector = torch.ones((), device=GPU), torch.ones(2, device=GPU).half()
        given = [{"s": scalar, "v": vector}, {"s": 1.0, "v": host}]
        steps = list(itertools.product(given, [0, 2, scalar]))
        for pair in itertools.product(steps, repeat=2):
            mean = MeanAccumulator(update_weight).to(GPU)
            with Copies() as copies:
                shown = [mean(value, weight) for value, weight in pair]
            assert copies.blocking == []
            assert {each.device for step in shown for each in step.values()} == {GPU}


def test_tensors_on_cuda_are_summed_there_with_no_copy():
    with fake_cuda():
        mean, loss = MeanAccumulator().to(GPU), torch.ones((), device=GPU)
        with Copies() as copies:
            for weight in (1, 16):
                mean(loss, weight)
            result = mean.compute()
    assert (copies.all, result.device, result.dtype) == ([], GPU, torch.float64)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": torch.ones(1)}, r"value\['x'\]: it was a tensor of shape \(2,\) and is now .*\(1,"),
        ({"x": 1}, "is now a scalar"),
        ({"y": [1, 2]}, "was a sequence of length 1 and is now a sequence of length 2"),
        ({"y": {0: 1}}, "is now a dict"),
        ({"y": [None]}, r"value\['y'\]\[0\], which is of type NoneType"),
        ({"z": "1"}, "of type str"),
        ({"z": torch.tensor(1j)}, "of type torch.complex64"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(bad, message):
    mean = filled({"first": 1, "x": torch.ones(2), "y": [1]})
    before = mean.compute()
    with pytest.raises(ArgumentError, match=message):
        mean.update({"first": 9} | bad)
    torch.testing.assert_close(mean.compute(), before)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, "1", None, torch.ones(2)], ids=str)
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(ArgumentError, match="weight must be"):
        MeanAccumulator().update(1, weight)
    with pytest.raises(ArgumentError, match="update_weight must be"):
        MeanAccumulator(weight)


def test_a_negative_tensor_weight_is_refused_at_the_latest_when_the_mean_is_read(on_device):
    mean = filled(1, 1)
    if on_device:
        mean.update(1, torch.tensor(-1))
    with pytest.raises(ArgumentError, match="0 or more"):
        mean.compute() if on_device else mean.update(1, torch.tensor(-1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_its_own_way(duplicate):
    original = filled({"a": 1})
    twin = duplicate(original)
    twin.add({"a": 3})
    assert (original.value(), twin.value()) == ({"a": 1}, {"a": 2})
    original.merge_state(twin)
    assert original.value() == {"a": 5 / 3}


def test_a_persistent_mean_survives_a_checkpoint():
    def model(*values):
        return torch.nn.ModuleDict({"mean": filled(*values), "empty": MeanAccumulator()})

    saved = model({"a": 1, "b": [torch.ones(1)]}, {"a": 3})
    assert not saved.state_dict()
    for mean in saved.values():
        mean.persistent(True)
    torch.save(saved.state_dict(), buffer := io.BytesIO())
    restored = model(7)
    restored.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    restored["mean"].update({"a": 5})
    assert restored["mean"].value() == {"a": 3, "b": [torch.ones(1)]}


def test_the_first_releases_state_still_loads():
    mean = MeanAccumulator()
    mean.load_state_dict({"means": {"totals": {"a": 6.0, "b": [1.0]}, "weights": [3.0, 2.0]}})
    assert mean.value() == {"a": 2, "b": [0.5]}


def test_members_of_a_metric_collection_stay_apart():
    members = {"plain": MeanAccumulator(), "recent": MeanAccumulator(3), "max": MaxMetric()}
    collection = MetricCollection(members)
    collection.update(torch.tensor(0.0), weight=1)
    assert collection(torch.tensor(4.0), weight=1) == {"plain": 4, "recent": 4, "max": 4}
    assert collection.compute() == {"plain": 2, "recent": 3, "max": 4}
    collection.reset()
    assert members["recent"].value() is None


def test_a_compiled_step_is_not_compiled_again_as_the_sum_grows():
    mean, graphs = MeanAccumulator(), []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(x):
        mean.update(x * 2)
        return x + 1

    for x in torch.arange(12.0):
        step(x)
    assert len(graphs) <= 2
    assert mean.value() == 11


def logging_model(package):
    class Model(package.LightningModule):
        def __init__(self, mean: torch.nn.Module):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.mean, self.parts = mean, MeanAccumulator()
            self.both = MetricCollection({"collected": MeanAccumulator()})

        def training_step(self, batch):
            self.mean(batch.mean() + self.current_epoch, len(batch))
            self.log("mean", self.mean, on_step=True, on_epoch=True)
            self.both.update(batch.mean(), len(batch))
            self.log_dict(self.both, on_step=False, on_epoch=True)
            self.parts.update({"top": batch.max()})
            return self.layer(batch[:, None]).sum()

        def on_train_epoch_end(self):
            self.log_dict(self.parts.compute())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Model


def logged(trainer, model):
    trainer.fit(model, torch.utils.data.DataLoader(torch.arange(5.0), batch_size=4))
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


LOGGED = {"mean": 3, "mean_step": 5, "mean_epoch": 3, "collected": 2, "top": 3.5}


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_lightning_logs_it_and_resets_it_each_epoch(precision):
    model = logging_model(lightning.pytorch)(MeanAccumulator())
    assert logged(make_trainer(max_epochs=2, precision=precision), model) == LOGGED


def test_it_works_from_a_config_under_the_other_import_name():
    def run():
        import pytorch_lightning.cli

        trainer = {"accelerator": "cpu", "max_epochs": 2, "logger": False}
        mean = {"class_path": "lightning_qdaq.MeanAccumulator", "init_args": {"update_weight": 1}}
        cli = pytorch_lightning.cli.LightningCLI(
            logging_model(pytorch_lightning),
            args={"trainer": trainer, "model": {"mean": mean}},
            run=False,
        )
        return logged(cli.trainer, cli.model)

    assert in_process(run) == LOGGED


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_that_are_uneven_empty_or_hold_other_keys_merge_by_weight(world_size, tmp_path):
    given_to = [
        [{"a": 1, "t": torch.ones(2)}] * 5,
        [{"t": torch.zeros(2), "b": 7, "a": 10}] * 4,
        [],
    ]

    def run(rank):
        seen = {"nothing": MeanAccumulator().compute().isnan().item()}
        seen["only last"] = filled(*[3] * (rank == world_size - 1)).compute().item()
        seen["unsynced"] = filled(rank, sync_on_compute=False).compute().item() == rank
        mean = filled(*given_to[rank])
        with torch.inference_mode():
            seen["all"] = {key: value.tolist() for key, value in mean.compute().items()}
        seen["own"] = (mean.value() or {}).get("a") == [1, 10, None][rank]
        mean.reduce()
        mean.reduce()
        seen["reduced"] = mean.value()["a"], mean.compute()["a"].item()
        if rank == 0:
            mean.update({"a": 15})
        seen["updated"] = mean.value()["a"] == (6 if rank == 0 else 5)
        mean.reduce()
        seen["reduced again"] = mean.value()["a"]
        with pytest.raises(ArgumentError, match="on every rank"):
            filled(torch.ones(rank + 1)).compute()
        return seen

    expected = {
        "nothing": True,
        "only last": 3,
        "unsynced": True,
        "all": {"a": 5, "t": [5 / 9, 5 / 9], "b": 7},
        "own": True,
        "reduced": (5, 5),
        "updated": True,
        "reduced again": 6,
    }
    assert on_ranks(world_size, run, tmp_path / "store") == [expected] * world_size


def test_ranks_never_mix_two_quantities_or_a_share_that_was_loaded(tmp_path):
    def outcome(mean):
        try:
            return mean.compute().item()
        except ArgumentError as error:
            return "mixed" if "same order" in str(error) else "share"

    def loaded(state, value):
        mean = MeanAccumulator()
        mean.load_state_dict(state)
        mean.update(value)
        return outcome(mean)

    def of_rank_zero(state):
        torch.distributed.broadcast_object_list(states := [state])
        return states[0]

    def run(rank):
        seen = {}
        pair = [filled(0), filled(1)]
        seen["list"] = outcome(pair[rank])
        copies = [copy.deepcopy(pair[0]) for _ in range(2)]
        seen["copies"] = outcome(copies[rank]), outcome(copies[0])
        by_class = defaultdict(MeanAccumulator)
        for name in ["cat", "dog"] if rank == 0 else ["dog", "cat"]:
            by_class[name].update(float(name == "cat"))
        seen["as they came"] = [outcome(mean) for mean in by_class.values()]
        seen["sorted"] = [outcome(by_class[name]) for name in sorted(by_class)]
        named = filled(2, name="loss") if rank == 0 else MeanAccumulator(name="loss")
        seen["named"] = outcome(named)

        mean = filled(3 * rank)
        mean.persistent(True)
        seen["own share"] = loaded(mean.state_dict(), 6)
        seen["one share"] = loaded(of_rank_zero(mean.state_dict()), 6)
        mean.reduce()
        seen["whole"] = loaded(of_rank_zero(mean.state_dict()), 6)
        return seen

    expected = {
        "list": "mixed",
        "copies": ("mixed", 0),
        "as they came": ["mixed", "mixed"],
        "sorted": [1, 0],
        "named": 2,
        "own share": 15 / 4,
        "one share": "share",
        "whole": 15 / 4,
    }
    assert on_ranks(2, run, tmp_path / "store") == [expected] * 2


def test_running_is_refused():
    running = Running(MeanAccumulator(), window=2)
    running.update(1.0)
    with pytest.raises(ArgumentError, match="RunningMean"):
        running.compute()


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_a_weight_for_each_sample_averages_the_first_dimension_away(kind):
    values = torch.tensor([[1.0, 2.0], [math.nan, 0.0], [3.0, 6.0], [7.0, 0.0]])
    given = [1, 0, 3, 4]
    mean = MeanAccumulator()
    for batch in (slice(0, 3), slice(3, 4)):
        value = {"rows": values[batch], "numbers": values[batch, 1].tolist()}
        shown = mean(value, kind(given[batch]))
    assert shown["rows"].tolist() == [7, 0]
    assert {key: value.tolist() for key, value in mean.compute().items()} == {
        "rows": [38 / 8, 20 / 8],
        "numbers": 20 / 8,
    }


@pytest.mark.parametrize("weight", [[1, -1], [1, math.inf], [1, 2, 3], [[1], [2]], ["a", "b"]])
def test_bad_weights_for_the_samples_are_refused(weight):
    with pytest.raises(ArgumentError, match="weight must be"):
        MeanAccumulator().update(torch.ones(2), weight)


def test_self_log_is_exact_on_uneven_ranks(tmp_path):
    def run(rank):
        class Model(lightning.pytorch.LightningModule):
            def __init__(self):
                super().__init__()
                self.mean = MeanAccumulator()

            def test_step(self, batch):
                self.mean.update(batch)
                self.log("mean", self.mean)

        batches = iter([torch.tensor(1.0)] * 5 if rank == 0 else [torch.tensor(10.0)] * 4)
        return make_trainer(devices=2, strategy="ddp").test(Model(), batches)

    assert on_ranks(2, run, tmp_path / "store") == [[{"mean": 5}]] * 2


@pytest.mark.gpu
def test_an_update_does_not_wait_for_a_real_gpu():
    def run():
        mean, values = MeanAccumulator().cuda(), torch.arange(4, device="cuda").bfloat16()
        torch.cuda.set_sync_debug_mode("error")
        for value in values:
            mean({"plain": value, "number": 1.0})
            mean({"weighted": value}, value)
        torch.cuda.set_sync_debug_mode("default")
        return {key: (value.device.type, value.item()) for key, value in mean.compute().items()}

    assert in_process(run) == {
        "plain": ("cuda", 1.5),
        "number": ("cuda", 1),
        "weighted": ("cuda", pytest.approx(14 / 6)),
    }
