import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import references
from support.marks import common_first

import qcandle
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Forms, new_activations, prepare
from qcandle.backends.cpu.products.matmul import Affine, Runs, Target, project
from qcandle.backends.cpu.products.matrix import expand_rows
from qcandle.kernels.memory import Arena
from qcandle.quant.format import Format, Quantized
from qcandle.quant.formats import BY_NAME

NAMES = [name for name, dtype in BY_NAME.items() if isinstance(dtype, Format)]
QUANTIZED = [name for name in NAMES if isinstance(BY_NAME[name], Quantized)]


def tensor(name, rows, columns, seed=0):
    data = references.random_blocks(name, rows, columns, seed)
    return qcandle.QTensor(data, name, (rows, columns)), references.decode(name, data)


def test_block_sizes_and_ids_are_ggmls():
    import gguf

    known = {kind.name: (kind, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    known |= {"Q8_1": (9, 32, 36), "Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)}  # where gguf-py is wrong or behind
    for name, dtype in BY_NAME.items():
        assert (dtype.id, dtype.block_size, dtype.block_bytes) == known[name]


def test_every_eight_bit_float(each_target):
    ours = qcandle.QTensor(np.arange(256, dtype=np.uint8)[None], "F8_E4M3", (1, 256)).dequantize()[0]
    np.testing.assert_array_equal(ours, references.E4M3)
    assert (ours[0x7E], ours[0x81], np.signbit(ours[0x80])) == (448, -(2**-9), True)


@pytest.mark.parametrize("name", NAMES)
def test_wholly_random_bytes_dequantize_as_the_reference_does(name, each_target):
    dtype = BY_NAME[name]
    data = np.random.default_rng(1).integers(0, 256, (37, 1024 // dtype.block_size * dtype.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = references.decode(name, data)
    ours = qcandle.QTensor(data, name, (37, 1024)).dequantize()
    sane = ~(np.abs(expected) < 1e-30) | (expected == 0)  # products that underflow round in another order
    np.testing.assert_array_equal(ours[sane & np.isfinite(expected)], expected[sane & np.isfinite(expected)])
    assert np.isfinite(expected).mean() > 0.8


@pytest.mark.parametrize("name", common_first(NAMES))
def test_products_agree_with_float64_and_with_each_other(name, each_target):
    w, weights = tensor(name, 45, 1280 if BY_NAME[name].columns > 32 else 800)
    x = np.random.default_rng(2).standard_normal((19, w.shape[1]), np.float32)
    product = w.matmul_t(x)
    seen = references.rounded(x) if name in QUANTIZED else x.astype(np.float64)
    np.testing.assert_allclose(product, seen @ weights.T, atol=2e-5 * np.abs(product).max())
    assert (np.abs(product - x.astype(np.float64) @ weights.T) <= references.rounding_bound(x, weights)).all()
    np.testing.assert_array_equal(w.matmul_t(x[0], threads=1), product[0])
    np.testing.assert_array_equal(w.matmul_t(x[:3], threads=3), product[:3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "F16"])
@pytest.mark.parametrize("tokens", [2, 4, 5, 8])
def test_each_tile_of_a_few_tokens_gives_the_bits_of_panels(name, tokens, each_target):
    w, _ = tensor(name, 45, 512)
    x = np.random.default_rng(2).standard_normal((19, 512), np.float32)
    np.testing.assert_array_equal(w.matmul_t(x[:tokens]), w.matmul_t(x)[:tokens])


@pytest.mark.parametrize("name", common_first(NAMES))
def test_interleaved_weights_give_the_same_bits(name):
    w, _ = tensor(name, 45, 512)
    x = np.random.default_rng(2).standard_normal((1, 512), np.float32)
    matrix, plan = w._matrix().interleaved(Arena(), 2), Plan(2)
    out, rows = np.empty((1, 64), "f4"), np.empty((2, 512), "f4")
    activations = new_activations(1, 512, Forms.read_by(w.dtype))
    prepare(plan, x, activations)
    project(plan, "", activations, Runs.even(1), [Target(Affine(matrix), out)])
    expand_rows(plan, matrix, np.array([44, 3]), rows)
    plan.run()
    np.testing.assert_array_equal(out[:, :45], w.matmul_t(x))
    np.testing.assert_array_equal(rows, w.dequantize()[[44, 3]])


@pytest.mark.parametrize("name", common_first(["Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q6_K", "IQ4_XS", "IQ2_XXS", "F16"]))
def test_exact_products_do_not_round_the_activations(name):
    w, weights = tensor(name, 33, 512)
    x = np.random.default_rng(3).standard_normal((2, 512), np.float32)
    expected = x.astype(np.float64) @ weights.T
    np.testing.assert_allclose(w.matmul_t(x, exact=True), expected, atol=1e-5 * np.abs(expected).max())
    np.testing.assert_array_equal(w.matmul_t(x[0], exact=True), w.matmul_t(x, exact=True)[0])


@given(
    st.sampled_from(["Q4_0", "Q5_1", "Q4_K", "Q2_0", "F16", "BF16", "F8_E4M3"]),
    st.integers(1, 100),
    st.integers(1, 70),
    st.integers(1, 600),
    st.integers(1, 4),
)
def test_any_shape(name, rows, blocks, tokens, threads):
    size = BY_NAME[name].block_size
    w, weights = tensor(name, rows, size * (1 + blocks % 4 if size == 256 else blocks), seed=rows)
    x = np.random.default_rng(tokens).standard_normal((tokens, w.shape[1]), np.float32)
    expected = (references.rounded(x) if name in QUANTIZED else x.astype(np.float64)) @ weights.T
    np.testing.assert_array_equal(w.dequantize(), weights)
    np.testing.assert_allclose(w.matmul_t(x, threads=threads), expected, atol=2e-5 * np.abs(expected).max() + 1e-6)


@pytest.mark.parametrize("name", QUANTIZED)
def test_extreme_codes_and_activations_do_not_overflow(name, each_target):
    dtype, fills = BY_NAME[name], [0x00, 0xFF, 0x80, 0x7F, 0x88, 0x77]
    data = np.repeat(np.uint8(fills), 256 // dtype.block_size * dtype.block_bytes).reshape(len(fills), -1)
    blocks = data.view(dtype.block)
    for field in blocks.dtype.names:
        if blocks[field].dtype.kind == "f":
            blocks[field] = 65504
    if name == "MXFP4":
        blocks["e"] = 140
    if name == "IQ1_M":
        blocks["scales"][..., 1, :] &= 0x7BFFFFFF >> 1
    weights, w = references.decode(name, data), qcandle.QTensor(data, name, (len(fills), 256))
    x = np.resize(np.repeat(np.float32([3000, -3000, 0]), 256), (12, 256))
    for tokens in (1, 3, 12):
        error = np.abs(w.matmul_t(x[:tokens]) - x[:tokens].astype(np.float64) @ weights.T)
        assert (error <= 1e-5 * 3000 * 256 * np.abs(weights).max()).all()
