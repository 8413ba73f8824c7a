"""From a file's keys and tensors to a `Runner`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from qcandle.backends.interface import Device, Settings
from qcandle.errors import FormatError
from qcandle.files.adapters import read_adapters
from qcandle.graph.adapters import with_adapters
from qcandle.graph.values import Value, by_name, flattened, ordered
from qcandle.models.decoder import build
from qcandle.models.families import read_config
from qcandle.runtime.identity import Identity
from qcandle.runtime.runner import Runner
from qcandle.runtime.tensors import runnable_tensors
from qcandle.tensor.qtensor import QTensor


def _names_in(outputs: Sequence[Value]) -> set[str]:
    return {parameter.name for value in ordered(outputs) for parameter in value.parameters()}


def load_runner(
    metadata: Mapping[str, Any],
    stored: Mapping[str, QTensor],
    adapters: Mapping[Any, float],
    device: Device,
    settings: Settings,
) -> Runner:
    config = read_config(metadata)
    tensors = runnable_tensors(stored, config)
    network = build(config, tensors)
    outputs = flattened(network.results)
    if changes := read_adapters(adapters, tensors, metadata["general.architecture"]):
        read = _names_in(outputs)  # a file may have tensors that the model skips, and an adapter their factors
        changes = {name: tensor for name, tensor in changes.items() if re.sub(r"\.lora_[ab]$", "", name) in read}
        outputs = with_adapters(outputs, {name: tensor.shape for name, tensor in changes.items()})
    used = _names_in(outputs)
    if unused := changes.keys() - used:
        raise FormatError(f"an adapter changes {min(unused).removesuffix('.lora_a')!r}, which cannot be adapted")
    identity = Identity(metadata, tensors, changes, used, settings)
    if not settings.mmap:  # or else the file stays in use, and is read whole only if a context is saved or restored
        tensors |= identity.weights.watched()
    program = device(by_name(outputs, network.results), tensors | changes, settings)
    if not settings.mmap:
        identity.weights.digest()  # so that nothing holds on to the file
    return Runner(network, program, settings, identity)
