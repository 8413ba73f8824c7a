"""The graphs and models whose gradients are tested."""

import numpy as np

import qcandle
from qcandle.graph.adapters import with_adapters
from qcandle.graph.operations import (
    AttendBothWays,
    Convolve,
    DeltaRule,
    ExpertLinear,
    Given,
    HeadLinear,
    Linear,
    Route,
    Scan,
)
from qcandle.graph.values import ordered
from qcandle.models.decoder import build
from qcandle.models.families import read_config
from qcandle.runtime.tensors import runnable_tensors
from qcandle.tensor.qtensor import from_array
from support import graphs, tiny, variants
from support.cases import CASES
from support.graphs import Builder

WITHOUT_GRADIENT = {AttendBothWays, Convolve, DeltaRule, Given, Scan}
DIFFERENTIABLE = [
    name for name, (_, make) in CASES.items() if not graphs.operations_in([make(Builder())]) & WITHOUT_GRADIENT
]
ATTENTION_VARIANTS = [
    name
    for name, (_, _, has) in variants.VARIANTS.items()
    if not {"delta", "convolution", "scan"} & set(has.split()) and not name.endswith(("27b", "32b"))
]


def learnable(loss, tensors):
    frozen = set()
    for value in ordered([loss]):
        match value:
            case ExpertLinear() | HeadLinear() | Route():
                frozen |= {parameter.name for parameter in value.parameters()}
            case Linear(gain=gain) if gain:
                frozen.add(gain.name)
    used = {parameter.name for value in ordered([loss]) for parameter in value.parameters()}
    return sorted(name for name in used - frozen if tensors[name].dtype == "F32")


def model_of(name, matrices="F32", **changes):
    metadata, arrays = tiny.contents(name, **changes)
    stored = {
        key: qcandle.quantize(a, matrices if a.ndim > 1 and a.shape[-1] % 32 == 0 else "F32")
        for key, a in arrays.items()
    }
    config = read_config(metadata)
    tensors = runnable_tensors(stored, config)
    return build(config, tensors).results["logits"], {key: tensor._present() for key, tensor in tensors.items()}


def with_factors(outputs, tensors):
    factors = {}
    for key, tensor in tensors.items():
        if key.startswith("blk") and len(tensor.shape) == 2 and "gate_inp" not in key:
            random = np.random.default_rng(len(factors))
            factors[f"{key}.lora_a"] = from_array(random.normal(0, 0.1, (3, tensor.shape[1])).astype("f4"))
            factors[f"{key}.lora_b"] = from_array(random.normal(0, 0.1, (tensor.shape[0], 3)).astype("f4"))
    (logits,) = with_adapters(outputs, {key: factor.shape for key, factor in factors.items()})
    return logits, factors
