import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.marks import common_first
from support.references import E4M3, decode

import qcandle
from qcandle.quant.formats import WRITABLE

NAMES = [dtype.name for dtype in WRITABLE]
COARSE = ("Q2_0", "TQ1_0", "TQ2_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_RANDOM = np.random.RandomState(0)
WEIGHTS = (_RANDOM.standard_t(5, (70, 512)) * _RANDOM.lognormal(-3, 0.3, (70, 1))).astype(np.float32)
IMPORTANCE = _RANDOM.lognormal(0, 1, 512).astype(np.float32)

# The RMS error of ggml_quantize_chunk on WEIGHTS, and its weighted RMS error when given IMPORTANCE.
GGML_ERRORS = {
    "Q4_0": (0.0072901, 0.0067288),
    "Q4_1": (0.0060378, 0.0050147),
    "Q5_0": (0.0036333, 0.003386),
    "Q5_1": (0.0029155, 0.0024372),
    "Q2_K": (0.022393, 0.017801),
    "Q3_K": (0.011787, 0.010665),
    "Q4_K": (0.0055658, 0.0051401),
    "Q5_K": (0.0028228, 0.002621),
    "Q6_K": (0.0014377, 0.0013391),
    "IQ4_NL": (0.0059819, 0.0056193),
    "IQ4_XS": (0.0060343, 0.0056878),
    # ggml needs an importance for some of these, so in place of none it had ones.
    "IQ2_XXS": (0.025863, 0.022487),
    "IQ2_XS": (0.021803, 0.01936),
    "IQ2_S": (0.01929, 0.017615),
    "IQ3_XXS": (0.013213, 0.01127),
    "IQ3_S": (0.010256, 0.0092081),
    "MXFP4": (0.0084957, 0.0082143),
}


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "F16", "BF16"])
def test_the_bytes_are_gguf_pys(name, each_target):
    ties = np.float32([np.arange(512) % 255 - 127, (np.arange(512) % 32 - 16) / 2, np.zeros(512), np.full(512, -2.5)])
    x = np.concatenate([WEIGHTS, ties])
    np.testing.assert_array_equal(
        qcandle.quantize(x, name).data, gguf.quantize(x, gguf.GGMLQuantizationType[name]).view(np.uint8)
    )


def test_eight_bit_floats_round_to_the_nearest_and_ties_to_even(each_target):
    codes = np.arange(127)
    middles = (E4M3[codes[:-1]] + E4M3[codes[1:]]) / 2
    x = np.concatenate([E4M3[codes], np.nextafter(middles, 0), np.nextafter(middles, 448), middles], dtype=np.float32)
    expected = np.concatenate([codes, codes[:-1], codes[1:], codes[1:] & ~1])
    np.testing.assert_array_equal(qcandle.quantize([x, -x], "F8_E4M3").data, [expected, expected | 0x80])


@pytest.mark.parametrize("importance", [None, IMPORTANCE])
def test_q2_0_rounds_to_the_largest_magnitude_or_zero(importance):
    x = np.clip(np.round(WEIGHTS * 64), -4, 4).reshape(-1, 64)  # with ties, which go away from zero
    peaks = np.abs(x).max(axis=1, keepdims=True)
    expected = np.where(np.abs(x) >= peaks / 2, np.sign(x) * peaks, 0).reshape(WEIGHTS.shape)
    ours = qcandle.quantize(x.reshape(WEIGHTS.shape), "Q2_0", importance)
    np.testing.assert_array_equal(decode("Q2_0", ours.data), expected)


@pytest.mark.parametrize("name", common_first(GGML_ERRORS))
def test_errors_are_no_worse_than_ggmls(name, each_target):
    for importance, theirs in zip((None, IMPORTANCE), GGML_ERRORS[name], strict=True):
        squares = (decode(name, qcandle.quantize(WEIGHTS, name, importance).data) - WEIGHTS) ** 2
        assert np.average(squares.mean(axis=0), weights=importance) ** 0.5 <= 1.005 * theirs


@pytest.mark.parametrize(("name", "size", "scale"), [("Q8_1", 32, "f2"), ("Q8_K", 256, "f4")])
def test_the_eight_bit_types_with_sums(name, size, scale):
    x = WEIGHTS.reshape(-1, size)
    d = np.abs(x).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.trunc((x * (1 / d)).astype(np.float64) + np.copysign(0.5, x)).astype(np.int8)
    sums = (
        (d * codes.sum(1, keepdims=True, dtype="f4")).astype("f2")
        if size == 32
        else codes.reshape(-1, 16, 16).sum(-1).astype("i2")
    )
    fields = (d.astype(scale), sums, codes) if size == 32 else (d, codes, sums)
    assert (
        qcandle.quantize(WEIGHTS, name).data.tobytes()
        == np.hstack([field.view(np.uint8) for field in fields]).tobytes()
    )


@given(
    st.sampled_from([name for name in NAMES if name not in (*COARSE, "F8_E4M3")]),  # the last is too narrow
    st.integers(1, 40),
    st.sampled_from([0, 1e-30, 1e-3, 1, 300]),
    st.sampled_from([0, 5, -5]),
    st.booleans(),
)
def test_any_scale_and_shift_come_back_near(name, rows, scale, shift, is_sparse):
    x = np.random.default_rng(rows).standard_normal((rows, 256), np.float32)
    x = (x * (np.abs(x) > 2 * is_sparse) + np.float32(shift * (name not in ("Q8_1", "Q2_K")))) * np.float32(
        min(scale, 30 if name == "Q8_1" else 300)
    )
    ours = qcandle.quantize(x, name, threads=3)
    assert np.abs(decode(name, ours.data) - x).max() <= 0.5 * np.abs(x).max() + 1e-7
    np.testing.assert_array_equal(qcandle.quantize(x, name, threads=1).data, ours.data)


@pytest.mark.parametrize("name", ["IQ2_XS", *common_first(["IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S"])])
@pytest.mark.parametrize("scale", [0, 1e-30, 1, 300])
def test_a_grid_takes_any_scale_and_blocks_with_zeros(name, scale):
    x = WEIGHTS * np.float32(20 * scale) * (np.arange(512) % 256 < 100)
    ours = qcandle.quantize(x, name, threads=3)
    assert np.linalg.norm(decode(name, ours.data) - x) <= 0.5 * np.linalg.norm(x) + 1e-7
    np.testing.assert_array_equal(qcandle.quantize(x, name, threads=1).data, ours.data)


def test_weights_that_were_mxfp4_stay_the_same():
    stored = gguf.quantize(WEIGHTS, gguf.GGMLQuantizationType.MXFP4)
    values = decode("MXFP4", stored)
    np.testing.assert_array_equal(decode("MXFP4", qcandle.quantize(values, "MXFP4").data), values)


@pytest.mark.parametrize("name", [*(name for name in NAMES if name not in COARSE), *common_first(COARSE)])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_refused(name, bad):
    x = WEIGHTS.copy()
    x[69, 300] = bad
    with pytest.raises(qcandle.QcandleError, match="NaN or infinity"):
        qcandle.quantize(x, name)


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        ((WEIGHTS * 1e9, "Q4_K"), "too large for Q4_K"),
        ((WEIGHTS * 1e9, "F16"), "too large for F16"),
        ((np.float32([465]), "F8_E4M3"), "too large for F8_E4M3"),
        ((WEIGHTS[:, :96], "Q4_K"), "whole Q4_K blocks"),
        ((WEIGHTS, "IQ1_S"), "read but not written"),
        ((WEIGHTS, "Q4_K", IMPORTANCE[:5]), "each of the 512 columns"),
        ((WEIGHTS, "Q4_K", -IMPORTANCE), "not negative"),
    ],
)
def test_bad_arguments_are_explained(arguments, saying):
    with pytest.raises(qcandle.QcandleError, match=saying):
        qcandle.quantize(*arguments)


def test_experts_take_their_own_importance_and_tensors_can_be_requantized():
    importances = np.stack([IMPORTANCE, IMPORTANCE[::-1]])
    both = qcandle.quantize(WEIGHTS.reshape(2, 35, 512), "Q4_K", importances)
    np.testing.assert_array_equal(both[1].data, qcandle.quantize(WEIGHTS[35:], "Q4_K", importances[1]).data)
    np.testing.assert_array_equal(qcandle.quantize(both, "Q8_0").data, qcandle.quantize(both.dequantize(), "Q8_0").data)
