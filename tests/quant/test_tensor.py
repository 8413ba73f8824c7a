import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.references import random_blocks

import qcandle
from qcandle import QcandleError, QTensor

DATA = random_blocks("Q4_0", 12, 64)
VALUES = gguf.dequantize(DATA, gguf.GGMLQuantizationType.Q4_0)
W = QTensor(DATA, "Q4_0", (12, 64))


def test_it_describes_itself():
    assert (W.dtype.name, W.shape, W.nbytes, len(W), W.data.shape) == ("Q4_0", (12, 64), 432, 12, (12, 36))
    assert W.dtype == "Q4_0" != QTensor(DATA, "IQ4_NL", (12, 64)).dtype
    assert repr(W) == "QTensor(Q4_0, shape=(12, 64))"
    assert (W.data.flags.writeable, DATA.flags.writeable) == (False, True)


@pytest.mark.parametrize(
    "index",
    [3, -1, slice(2, 9, 3), slice(None, None, -1), slice(4, 4), [5, 0, 5], np.arange(12) % 2 == 0, (1, slice(None))],
)
def test_rows_stay_quantized(index):
    assert W[index].dtype == "Q4_0"
    np.testing.assert_array_equal(np.asarray(W[index]), VALUES[index])


def test_an_expert_of_three_dimensions():
    experts, x = QTensor(DATA, "Q4_0", (3, 4, 64)), np.ones(64)
    np.testing.assert_array_equal(experts[2, 1:].dequantize(), VALUES[9:])
    np.testing.assert_array_equal(x @ experts[1].T, (x @ W.T)[4:8])
    assert [expert.shape for expert in experts] == [(4, 64)] * 3


@pytest.mark.parametrize("index", [12, (0, 3), (slice(None), slice(0, 32)), (..., 0), "a"])
def test_anything_but_whole_rows_is_refused(index):
    with pytest.raises(IndexError, match="whole rows"):
        W[index]


def test_pickling_and_numpy(talker_path):
    stored = qcandle.open(talker_path).tensors["output.weight"]
    twin = pickle.loads(pickle.dumps(stored))
    assert (twin.dtype, twin.data.tobytes()) == (stored.dtype, stored.data.tobytes())
    assert np.asarray(W, np.float64).dtype == np.float64
    np.testing.assert_array_equal(np.asarray(W.T), VALUES.T)


def test_the_operator_is_fused_and_keeps_leading_axes():
    x = np.random.default_rng(0).standard_normal((2, 3, 64))
    before = x.copy()
    np.testing.assert_array_equal(x @ W.T, W.matmul_t(x.reshape(6, 64)).reshape(2, 3, 12))
    np.testing.assert_array_equal(x, before)
    assert (np.empty((0, 64)) @ W.T).shape == (0, 12)


def test_read_only_and_misaligned_buffers_work():
    for buffer in (
        DATA.tobytes(),
        memoryview(b"x" + DATA.tobytes())[1:],
        bytearray(DATA.tobytes()),
        np.asfortranarray(DATA),
    ):
        np.testing.assert_array_equal(QTensor(buffer, "Q4_0", (12, 64)).matmul_t(np.ones(64)), W.matmul_t(np.ones(64)))


@pytest.mark.parametrize(
    ("action", "saying"),
    [
        (lambda: QTensor(DATA.tobytes()[:-1], "Q4_0", (12, 64)), "432 bytes, not 431"),
        (lambda: QTensor(DATA, "Q4_0", (16, 48)), "whole Q4_0 blocks"),
        (lambda: QTensor(DATA, "Q9_9", (12, 64)), "no type 'Q9_9'"),
        (lambda: QTensor(DATA, "Q4_0", (-12, -64)), "not the shape"),
        (lambda: W.matmul_t(np.ones(63)), "cannot multiply"),
        (lambda: W.matmul_t(np.ones(64, complex)), "real numbers"),
    ],
)
def test_bad_arguments_are_explained(action, saying):
    with pytest.raises(QcandleError, match=saying) as caught:
        action()
    assert isinstance(caught.value, ValueError)


def test_a_nan_among_the_activations_is_not_lost():
    for position in (0, 17, 63):
        assert np.isnan(W.matmul_t(np.where(np.arange(64) == position, np.nan, 1.0))).all()


def test_a_pickle_from_the_first_release_opens():
    w = pickle.loads(Path(__file__).with_name("qtensor_0.1.pickle").read_bytes())
    assert (type(w), w.dequantize()[0, :16].tolist()) == (QTensor, list(range(-8, 8)))


@pytest.mark.parametrize("shape", [(64,), (64, 5), (3, 64, 2)])
def test_the_tensor_on_the_left_is_fused_too(shape, monkeypatch):
    x = np.random.default_rng(0).standard_normal(shape)
    monkeypatch.delattr(QTensor, "dequantize")
    np.testing.assert_allclose(W @ x, VALUES @ x, atol=0.02 * np.abs(VALUES @ x).max())


def test_other_products_with_the_tensor_on_the_left():
    with pytest.raises(ValueError, match=r"x of shape \(7, 2\)"):
        W @ np.ones((7, 2))
    np.testing.assert_array_equal(W[0] @ np.ones(64), VALUES[0] @ np.ones(64))
    np.testing.assert_array_equal(W @ W.T, W.matmul_t(VALUES))
