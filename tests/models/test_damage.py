"""Kernels check nothing, so keys and tensors that do not fit together must be refused as the graph is built."""

import random

import numpy as np
import pytest
from support import tiny

from qcandle import QcandleError
from qcandle.models.decoder import build
from qcandle.models.families import read_config
from qcandle.runtime.tensors import runnable_tensors
from qcandle.tensor.qtensor import from_array

OWN_BLOCKS = [
    *("qwen3next-old", "gemma4", "gemma4-experts", "gpt-oss", "deepseek2", "deepseek2-old", "llama4"),
    *("mamba2", "granitehybrid", "nemotron_h_moe-pruned"),
]
VALUES = [None, 0, 1, 3, 7, -1, 1 << 30, 0.5, "x", True, [], [0] * 4, [1, 0, 3, 5], [True] * 4, [1 << 40] * 4]


def other_shapes(shape):
    changed = [
        (*shape[:axis], size, *shape[axis + 1 :]) for axis in range(len(shape)) for size in (0, 1, shape[axis] + 32)
    ]
    return [None, (1, *shape), (int(np.prod(shape)),), *changed]


def damaged(name):
    """Every change of one key, and of one tensor's shape. None takes it away."""
    metadata, arrays = tiny.contents(name)
    tensors = {key: from_array(array) for key, array in arrays.items()}
    for key in metadata:
        for value in VALUES:
            yield {k: v for k, v in (metadata | {key: value}).items() if v is not None}, tensors
    for key, array in arrays.items():
        for shape in other_shapes(array.shape):
            changed = tensors | {key: shape and from_array(np.zeros(shape, np.float32))}
            yield metadata, {k: v for k, v in changed.items() if v is not None}


@pytest.mark.parametrize("name", OWN_BLOCKS)
@pytest.mark.parametrize("share", [0.15, pytest.param(1, marks=pytest.mark.slow)])
def test_a_graph_is_built_or_the_file_is_refused(name, share):
    choose = random.Random(0)
    refusals = 0
    for metadata, tensors in damaged(name):
        if choose.random() < share:
            try:
                config = read_config(metadata)
                build(config, runnable_tensors(tensors, config))
            except QcandleError:
                refusals += 1
    assert refusals > 100 * share
