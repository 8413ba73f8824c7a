import math

import numpy as np
import pytest

from qcandle.kernels import maths
from qcandle.kernels.control import loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.memory import span


@kernel
def _apply(_, /, x, out, *, name):
    for start in loop(0, x.shape[0], 16):
        out[span(start, 16)] = getattr(maths, name)(x[span(start, 16)])


def apply(name, x, dtype=np.float32):
    out = np.empty(len(x), dtype)
    task = _apply(x, out, name=name)
    task.function(1)(0)
    return out


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("exp", np.exp),
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("softplus", lambda x: np.logaddexp(0, x)),
        ("gelu", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    ],
)
def test_functions_are_accurate(name, exact, each_target):
    x = np.linspace(-60, 80, 1 << 14, dtype=np.float32)
    np.testing.assert_allclose(apply(name, x), exact(x.astype(np.float64)), rtol=5e-7, atol=2e-7 * (name == "gelu"))


def test_the_encoders_functions_are_accurate(each_target):
    x = np.linspace(-60, 0, 1 << 14, dtype=np.float32)
    np.testing.assert_allclose(apply("small_power_of_two", x), np.exp2(x.astype(np.float64)), rtol=3e-7)
    x = np.float32([*np.linspace(-9, 9, 4092), -1e30, 1e30, np.inf, np.nan])
    expected = [value * math.erfc(-value / 2**0.5) / 2 for value in x.tolist()]
    np.testing.assert_allclose(apply("exact_gelu", x), expected, rtol=1e-7, atol=1e-6)


def test_exp_is_exact_where_attention_relies_on_it(each_target):
    assert apply("exp", np.resize(np.float32([0, -65, -1e30, -np.inf]), 16))[:4].tolist() == [1, 0, 0, 0]


def test_every_half_converts_as_numpy_does(each_target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(apply("from_half", halves), halves.astype(np.float32))
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    midpoints = (finite[:-1] + finite[1:]) / 2
    x = np.resize(
        np.concatenate([finite, midpoints, np.nextafter(midpoints, np.inf), [65520, 1e9, np.inf, np.nan]], dtype="f4"),
        1 << 18,
    )
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(apply("to_half", x, np.float16), x.astype(np.float16))
