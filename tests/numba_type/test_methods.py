"""A QTensor in a user's own Numba functions."""

import shutil
import sys

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from support import references
from support.marks import common_first
from support.processes import run_python

import qcandle
from qcandle import QcandleError
from qcandle.quant.format import Format
from qcandle.quant.formats import BY_NAME

NAMES = [name for name, dtype in BY_NAME.items() if isinstance(dtype, Format)]


def tensor(name, rows=37, columns=512):
    data = references.random_blocks(name, rows, columns)
    return qcandle.QTensor(data, name, (rows, columns)), references.decode(name, data)


def numbers(*shape, dtype="f4"):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


@numba.njit
def each_row(w, x, products, expanded):
    for row in range(w.shape[0]):
        products[row] = w.dot(row, x)
        w.dequantize_row(row, expanded[row])


@numba.njit(parallel=True)
def in_parallel(w, rows, x):
    out = np.empty(len(rows))
    for index in numba.prange(len(rows)):
        out[index] = w.dot(rows[index], x)
    return out


dot = numba.njit(lambda w, row, x: w.dot(row, x))
dequantize_row = numba.njit(lambda w, row, out: w.dequantize_row(row, out))
matmul_t = numba.njit(lambda w, x: w.matmul_t(x))


def check_rows(name, dtype, columns=512):
    w, weights = tensor(name, columns=columns)
    x, products, expanded = numbers(columns, dtype=dtype), np.empty(len(w), dtype), np.empty(w.shape, dtype)
    each_row(w, x, products, expanded)
    np.testing.assert_array_equal(expanded, weights)
    expected = weights.astype("f8") @ x
    np.testing.assert_allclose(products, expected, rtol=0, atol=100 * np.finfo(dtype).eps * np.abs(expected).max())


@pytest.mark.parametrize("name", common_first(NAMES))
def test_rows_of_every_type_in_float64(name):
    check_rows(name, "f8")


@pytest.mark.parametrize(("name", "columns"), [("Q6_K", 256), ("IQ4_NL", 96), ("F16", 77), ("BF16", 5)])
def test_rows_in_float32_on_each_target(name, columns, each_target):
    check_rows(name, "f4", columns)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ("Q4_0", "F16") else pytest.mark.slow) for n in NAMES]
)
def test_the_product_is_the_tuned_one_bit_for_bit(name):
    w, _ = tensor(name, columns=77 if name == "F16" else 512)
    for tokens in (0, 1, 3, 20, 265):
        x = numbers(tokens, w.shape[1])
        np.testing.assert_array_equal(matmul_t(w, x), w.matmul_t(x), strict=True)


def test_arrays_of_any_layout():
    w, weights = tensor("Q4_0", columns=64)
    strided, out = numbers(64, 2, dtype="f8")[:, 1], np.zeros((64, 2))
    strided.flags.writeable = False
    assert dot(w, np.uint8(3), strided) == pytest.approx(weights[3] @ strided, rel=1e-12)
    dequantize_row(w, 3, out[:, 1])
    np.testing.assert_array_equal(out.T, [np.zeros(64), weights[3]])
    for x in (strided, numbers(64, 2, 3).T):
        np.testing.assert_array_equal(matmul_t(w, x), w.matmul_t(x), strict=True)


def test_a_wrong_row_or_length_raises():
    w, _ = tensor("Q4_0", columns=64)
    for method in (dot, dequantize_row, dot.py_func, dequantize_row.py_func):
        for row in (-1, len(w)):
            with pytest.raises(IndexError, match="no such row"):
                method(w, row, numbers(64))
        with pytest.raises(ValueError, match="not as long"):
            method(w, 0, numbers(63))
    with pytest.raises(QcandleError, match="not as long"):
        matmul_t(w, numbers(2, 32))
    with pytest.raises(TypingError, match="float32 or float64"):
        dot(w, 0, np.ones(64, int))
    with pytest.raises(TypingError, match="not computed with"):
        dot(qcandle.QTensor(bytes(64), "I8", (1, 64)), 0, numbers(64))


def test_prange_gives_the_same_and_loses_no_error():
    (w, _), x = tensor("Q4_0", columns=64), numbers(64)
    for place in (0, 20, 36):
        with pytest.raises(IndexError, match="no such row"):
            in_parallel(w, np.where(np.arange(37) == place, 99, 0), x)
    assert in_parallel(w, np.arange(37), x).tolist() == [dot(w, row, x) for row in range(37)]


def test_a_tensor_as_a_global_and_as_a_result():
    (w, weights), x = tensor("Q4_0", columns=64), numbers(64)
    assert numba.njit(lambda x: w.dot(5, x))(x) == dot(w, 5, x)
    same, references_before = numba.njit(lambda w: w), sys.getrefcount(w.data)
    np.testing.assert_array_equal(same(w).dequantize(), weights)
    dot(w, 0, x)
    references_after = sys.getrefcount(w.data)
    assert references_after == references_before


def test_a_global_may_be_the_first_tensor_that_numba_meets():
    script = "import numba, numpy as np, qcandle; w = qcandle.QTensor(np.ones((3, 32), 'f4'), 'F32', (3, 32))\n"
    assert run_python("-c", script + "print(numba.njit(lambda: w.dot(len(w) - 1, np.ones(32)))())").stdout == "32.0\n"


CACHED = """
import numba, numpy as np, qcandle

@numba.njit(cache=True, parallel=True)
def sums(w):
    out = np.empty(w.shape[0])
    for row in numba.prange(w.shape[0]):
        out[row] = w.dot(row, np.ones(w.shape[1]))
    return out

for name in ("Q4_0", "IQ4_NL"):  # of one layout
    w = qcandle.QTensor(np.resize(np.uint8([0, 60, *range(16)]), (8, 18)), name, (8, 32))
    assert sums(w).tolist() == w.dequantize().sum(axis=1).tolist()
print(sum(sums.stats.cache_hits.values()))
"""


def test_numbas_cache_keeps_each_format_until_qcandle_changes(project, tmp_path):
    (tmp_path / "mine.py").write_text(CACHED)
    assert [run_python(tmp_path / "mine.py").stdout for _ in range(2)] == ["0\n", "2\n"]

    shutil.copytree(project / "qcandle", tmp_path / "qcandle", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "qcandle/tensor/__init__.py").open("a") as file:  # as a new release might change a format
        file.write("from qcandle.quant.formats import Q4_0\nQ4_0.zero = 4\n")
    assert run_python(tmp_path / "mine.py").stdout == "0\n"
