"""From a file's keys and tensors to a `Runner`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from qcandle.backends.interface import Device, Settings
from qcandle.errors import FormatError
from qcandle.files.adapters import read_adapters
from qcandle.files.ollama import VISION_PREFIXES
from qcandle.graph.adapters import with_adapters
from qcandle.graph.values import ordered
from qcandle.models.decoder import Decoder
from qcandle.models.families import read_config
from qcandle.quant.formats import named
from qcandle.quant.formats.plain import Plain
from qcandle.runtime.runner import Runner
from qcandle.tensor.qtensor import Deferred, QTensor, from_array

_ONE_EXPERT = re.compile(r"(?P<matrix>.*\.ffn_(gate|up|down))\.(?P<expert>0|[1-9]\d{0,5})\.weight")


def load_runner(
    metadata: Mapping[str, Any],
    stored: Mapping[str, QTensor],
    adapters: Mapping[Any, float],
    device: Device,
    settings: Settings,
) -> Runner:
    config = read_config(metadata)
    stored = {name: tensor for name, tensor in stored.items() if not name.startswith(VISION_PREFIXES)}
    tensors = _with_stacked_experts({name: _runnable(tensor) for name, tensor in stored.items()})
    decoder = Decoder(config, tensors)
    outputs = [decoder.logits, *decoder.states]
    if changes := read_adapters(adapters, tensors, metadata["general.architecture"]):
        outputs = with_adapters(outputs, {name: tensor.shape for name, tensor in changes.items()})
        used = {parameter.name for value in ordered(outputs) for parameter in value.parameters()}
        if unused := changes.keys() - used:
            raise FormatError(f"an adapter changes {min(unused).removesuffix('.lora_a')!r}, which cannot be adapted")
    results = {"logits": outputs[:1], "embeddings": outputs[-1:], "hidden states": outputs[1:]}
    return Runner(config, decoder.vocabulary_size, device(results, tensors | changes, settings), settings)


def _runnable(tensor: QTensor) -> QTensor:
    """Integers and float64 run as float32."""
    if not isinstance(tensor.dtype, Plain):
        return tensor
    return Deferred(named("F32"), tensor.shape, lambda: from_array(tensor.dequantize()), tensor._release)


def _with_stacked_experts(tensors: dict[str, QTensor]) -> dict[str, QTensor]:
    """Old files have `ffn_up.0`, `ffn_up.1` and so on, in place of one `ffn_up_exps`."""
    experts: dict[str, dict[int, str]] = defaultdict(dict)
    for name in tensors:
        if (found := _ONE_EXPERT.fullmatch(name)) and f"{found['matrix']}_exps.weight" not in tensors:
            experts[found["matrix"]][int(found["expert"])] = name
    for matrix, names in experts.items():
        if missing := set(range(len(names))) - names.keys():
            raise FormatError(f"the file has no tensor '{matrix}.{min(missing)}.weight'")
        parts = [tensors.pop(names[expert]) for expert in range(len(names))]
        if any(part.shape != parts[0].shape for part in parts):
            raise FormatError(f"the experts of {matrix!r} differ in shape")
        dtype = parts[0].dtype if all(part.dtype == parts[0].dtype for part in parts) else named("F32")
        shape = len(parts), *parts[0].shape
        tensors[f"{matrix}_exps.weight"] = Deferred(dtype, shape, partial(_stacked, parts, dtype, shape))
    return tensors


def _stacked(parts: list[QTensor], dtype: Any, shape: tuple[int, ...]) -> QTensor:
    data = np.stack([part.data if part.dtype == dtype else from_array(part.dequantize()).data for part in parts])
    for part in parts:
        part._release()
    return QTensor(data, dtype, shape)
