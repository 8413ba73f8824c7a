"""The gradient of a product's input, from the blocks of every type, against gguf-py's weights in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import references
from support.marks import common_first

import qcandle
from qcandle.backends.cpu.training.schedule import TrainingSchedule
from qcandle.backends.cpu.training.weights import LearningWeights
from qcandle.backends.interface import Settings
from qcandle.graph.backward import Given, LinearBack
from qcandle.graph.values import Parameter, ordered
from qcandle.progress import silent
from qcandle.quant.format import Format
from qcandle.quant.formats import BY_NAME


def assert_passes_back(name, tokens, rows, columns):
    data = references.random_blocks(name, rows, columns)
    tensors = {"w": qcandle.QTensor(data, name, (rows, columns))}
    output = LinearBack(Given(rows), Parameter("w", (rows, columns)))
    settings = Settings(2, True, silent)
    step = TrainingSchedule([output], LearningWeights(ordered([output]), tensors, {}, settings), settings).step_for(
        tokens
    )
    step.given[:] = np.random.default_rng(0).standard_normal(step.given.shape)
    step.plan.run()
    expected = step.given.astype(np.float64) @ references.decode(name, data)
    np.testing.assert_allclose(step[output][:, :columns], expected, atol=1e-5 * np.abs(expected).max())
    assert not step[output][:, columns:].any()


@pytest.mark.parametrize("name", common_first(name for name, dtype in BY_NAME.items() if isinstance(dtype, Format)))
def test_every_type(name):
    assert_passes_back(name, 19, 141, 768)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 1100))
def test_any_shape(each_target, tokens, rows, columns):
    assert_passes_back("F32", tokens, rows, columns)
