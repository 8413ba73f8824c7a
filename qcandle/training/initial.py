"""The random weights that training starts from. Each tensor's depend only on the seed and its name."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from qcandle.quant.formats import named
from qcandle.tensor.qtensor import Deferred, QTensor, from_array

_DEVIATION = 0.02
_INTO_THE_RESIDUAL = (".attn_output.weight", ".ffn_down.weight")


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, *name.encode()])


def first_factors(shapes: Mapping[str, tuple[int, ...]], seed: int) -> dict[str, QTensor]:
    """As PEFT's. Since `b` is zero, the model is at first unchanged."""
    factors = {}
    for name, shape in shapes.items():
        bound = shape[1] ** -0.5
        values = _generator(seed, name).uniform(-bound, bound, shape) if name.endswith(".lora_a") else np.zeros(shape)
        factors[name] = from_array(values.astype(np.float32))
    return factors


def random_weights(shapes: Mapping[str, tuple[int, ...]], layers: int, seed: int) -> dict[str, QTensor]:
    """As GPT-2's. Each is made when the device asks for it."""
    return {
        name: Deferred(named("F32"), shape, partial(_random_weight, name, shape, layers, seed))
        for name, shape in shapes.items()
    }


def _random_weight(name: str, shape: tuple[int, ...], layers: int, seed: int) -> QTensor:
    if len(shape) == 1:
        is_norm = "norm" in name and name.endswith(".weight")
        return from_array(np.full(shape, 1 if is_norm else 0, np.float32))
    deviation = _DEVIATION
    if name.endswith(_INTO_THE_RESIDUAL):  # each layer adds two such branches, whose sum should not grow with depth
        deviation /= (2 * layers) ** 0.5
    values = _generator(seed, name).standard_normal(shape, np.float32)
    values *= deviation
    return from_array(values)
