"""The gradient of a product's input, from the blocks of every type, against gguf-py's weights in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import references
from support.marks import common_first

import qcandle
from qcandle.backends.cpu.training.lowering import Paired
from qcandle.backends.cpu.training.schedule import TrainingSchedule
from qcandle.backends.cpu.training.weights import LearningWeights
from qcandle.backends.interface import Settings
from qcandle.graph.backward import Given, LinearBack
from qcandle.graph.values import Parameter, ordered
from qcandle.progress import silent
from qcandle.quant.format import Format
from qcandle.quant.formats import BY_NAME


def passed_back(name, data, g, columns, by_pairs):
    tokens, rows = g.shape
    tensors = {"w": qcandle.QTensor(data, name, (rows, columns))}
    output = LinearBack(Paired(Given(rows)) if by_pairs else Given(rows), Parameter("w", (rows, columns)))
    settings = Settings(2, True, silent)
    step = TrainingSchedule([output], LearningWeights(ordered([output]), tensors, {}, settings), settings).step_for(
        tokens
    )
    step.given[:tokens] = g
    step.plan.run()
    assert not step[output][:, columns:].any()
    return step[output][:tokens, :columns]


def assert_passes_back(name, tokens, rows, columns):
    data = references.random_blocks(name, rows, columns)
    g = np.random.default_rng(0).standard_normal((tokens, rows))
    expected = g @ references.decode(name, data)
    for by_pairs, tolerance in ((False, 1e-5), (True, 1e-3)):
        found = passed_back(name, data, g, columns, by_pairs)
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", common_first(name for name, dtype in BY_NAME.items() if isinstance(dtype, Format)))
def test_every_type(name):
    assert_passes_back(name, 19, 141, 768)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 1100))
def test_any_shape(each_target, tokens, rows, columns):
    assert_passes_back("F32", tokens, rows, columns)


def test_the_largest_codes_do_not_overflow_and_a_nan_stays_one(each_target):
    g = np.array([[1.0], [-1e-20], [0.0], [1.0]]).repeat(256, axis=1)
    g[3, 200] = np.nan
    found = passed_back("F32", np.full((256, 32), 3, np.float32), g, 32, by_pairs=True)
    np.testing.assert_allclose(found[:, 0], [768, -768e-20, 0, np.nan], rtol=1e-5)
