import contextlib
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies as st

from lightning_qdaq import DataError
from lightning_qdaq.datamodules.catalog import CIFAR10
from lightning_qdaq.datamodules.files.readers import File, decode
from lightning_qdaq.datamodules.files.unpickle import load_record
from tests.datamodules.files import opened


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("dtype", ["u1", "<i8", ">i4"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_arrays_and_plain_values_load_in_every_protocol(protocol, dtype, order):
    array = np.arange(6).reshape(2, 3).astype(dtype, order=order)
    record = load_record(pickle.dumps({b"data": array, "labels": [np.int64(3), 4]}, protocol))
    assert record["data"].tolist() == array.tolist()
    assert record["labels"] == [3, 4]


def test_what_python_2_wrote_loads():
    content = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfftbs."
    )
    assert load_record(content)["data"].tolist() == [[7, 255]]


def test_a_pickle_cannot_run_code(sample, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (sample.python(tmp_path) / "data_batch_1").write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(DataError, match=r"data_batch_1 .*mkdir"):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_array_of_objects_is_refused():
    with pytest.raises(pickle.UnpicklingError, match="not of integers"):
        load_record(pickle.dumps({"data": np.array([None])}))


@given(place=st.integers(0, 150), byte=st.integers(0, 255))
def test_a_damaged_pickle_raises_nothing_but_a_data_error(place, byte):
    content = bytearray(pickle.dumps({"labels": [1], "data": np.zeros((1, 3072), np.uint8)}))
    content[place] = byte
    files = dict.fromkeys(CIFAR10.python.batches, File(bytes(content), "batch", ""))
    with contextlib.suppress(DataError):
        assert decode(CIFAR10, CIFAR10.python, files, verify=False).pixels.shape == (6, 3, 32, 32)


def test_a_damaged_index_does_not_fill_the_memory():
    tracemalloc.start()
    try:
        assert load_record(b"\x80\x02}r\x00\x00\x00\x01.") == {}  # Memo entry 2**24.
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
