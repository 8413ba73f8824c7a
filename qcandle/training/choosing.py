"""Which of a model's tensors are trained."""

import warnings
from collections.abc import Iterable, Sequence

from qcandle.errors import InputError
from qcandle.files.adapters import TOKENS
from qcandle.graph.backward import CrossEntropy
from qcandle.graph.gradients import gradients
from qcandle.graph.operations import Embed, ExpertLinear, HeadLinear, Linear, Route
from qcandle.graph.values import Value, ordered
from qcandle.models.decoder import Decoder

_ROUTER = ".ffn_gate_inp"


def trainable_logits(network: Decoder, architecture: str) -> Value:
    if "logits" not in network.results:
        kind = "a decoder without its head" if network.config.causal else "an encoder"
        raise InputError(f"cannot train this {architecture!r} model: it is {kind}, and predicts no tokens")
    (logits,) = network.results["logits"]
    try:
        gradients(CrossEntropy(logits), [TOKENS])  # the way back to the first operation leads through all the others
    except InputError as error:
        raise InputError(f"cannot train the architecture {architecture!r}: {error}") from None
    return logits


def tensor_names(logits: Value) -> list[str]:
    """In the order of their use."""
    return list(dict.fromkeys(parameter.name for value in ordered([logits]) for parameter in value.parameters()))


def matrices_to_adapt(logits: Value, targets: Iterable[str] | None) -> list[str]:
    order = ordered([logits])
    multiplied = {value.weight.name for value in order if isinstance(value, Linear)}
    looked_up = {value.table.name for value in order if isinstance(value, Embed)}
    possible = multiplied - looked_up
    if TOKENS not in multiplied:  # an adapter cannot change a table that is the output's matrix too
        possible.add(TOKENS)
    names = tensor_names(logits)
    allowed = [name for name in names if name in possible and _ROUTER not in name]
    if targets is None:
        return [name for name in allowed if name.startswith("blk.")]
    return _named(targets, allowed, names)


def tensors_to_train(logits: Value, targets: Iterable[str] | None) -> list[str]:
    """Without an adapter."""
    stacks = set()
    settings = set()  # a matrix's gain and a router's bias, which no training learns by their gradient
    for value in ordered([logits]):
        match value:
            case ExpertLinear() | HeadLinear():
                stacks |= {parameter.name for parameter in value.parameters()}
            case Linear(gain=setting) | Route(bias=setting) if setting:
                settings.add(setting.name)
    names = tensor_names(logits)
    allowed = [name for name in names if name not in stacks and name not in settings]
    if targets is not None:
        return _named(targets, allowed, names)
    if stacks:
        warnings.warn(f"{_kinds(sorted(stacks))} have no gradient, and stay frozen", stacklevel=3)
    return allowed


def _named(targets: Iterable[str], allowed: Sequence[str], names: Sequence[str]) -> list[str]:
    wanted = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else []
    if not wanted or not all(isinstance(target, str) for target in wanted):
        raise InputError(f'targets is a list of names, such as ["attn_q", "blk.0.ffn_up"], not {targets!r}')
    for target in wanted:
        if not any(_is_called(name, target) for name in allowed):
            exists = any(_is_called(name, target) for name in names)
            problem = "cannot be trained in this way" if exists else "is no tensor of this model"
            raise InputError(f"the target {target!r} {problem}; there are {_kinds(allowed)}")
    return [name for name in allowed if any(_is_called(name, target) for target in wanted)]


def _is_called(name: str, target: str) -> bool:
    """`blk.0.attn_q.weight` is called by any run of its parts: `attn_q`, `blk.0`, `blk.0.attn_q` and so on."""
    return f".{target}." in f".{name}."


def _kinds(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(name.split(".")[-2] for name in names))
