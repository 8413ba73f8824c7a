"""A GGUF model's tensors in the form that its conversion would have given them, from which its edits can be undone."""

import re
from collections.abc import Collection
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.export.original import Original
from qcandle.convert.merge import gain_names
from qcandle.convert.weights import Weight, Weights
from qcandle.errors import FormatError
from qcandle.models.decoder import Decoder
from qcandle.tensor.qtensor import QTensor

_FUSED_ATTENTION = ("phi3", "gpt2", "nomic-bert")
_FUSED_GATES = ("phi3",)
_MODULE = re.compile(r"(?:blk\.\d+\.)?(.+)\.(weight|bias)")
_NO_MODULES_BIAS = ".ssm_dt.bias"


def _expanded(tensor: QTensor, threads: int | None) -> NDArray[np.float32]:
    values = tensor._present().dequantize(threads=threads)
    tensor._release()
    return values


def _without_drafts(weights: Weights, layers: int) -> Weights:
    """transformers has no use for those layers."""
    blocks = {name: re.match(r"blk\.(\d+)\.", name) for name in weights}
    return {name: weights[name] for name, block in blocks.items() if not block or int(block[1]) < layers}


def _fold_gains(weights: Weights, model: Original, network: Decoder) -> None:
    for matrix, gain in gain_names(network).items():
        if model.architecture == "gemma4" and gain.endswith(".ffn_down_exps.scale"):  # it has a place of its own
            continue
        weights[matrix] = weights[matrix].scaled(weights.pop(gain).load())
    for name in [name for name in weights if name.endswith(".input_scale")]:
        del weights[name]


def _split(weights: Weights, layer: int, whole: str, places: dict[str, range]) -> None:
    for kind in ("weight", "bias"):
        if fused := weights.pop(f"blk.{layer}.{whole}.{kind}", None):
            weights |= {f"blk.{layer}.{part}.{kind}": fused.taken(rows) for part, rows in places.items()}


def _join(weights: Weights, layer: int, whole: str, parts: Collection[str]) -> None:
    for kind in ("weight", "bias"):
        names = [f"blk.{layer}.{part}.{kind}" for part in parts]
        if all(name in weights for name in names):
            weights[f"blk.{layer}.{whole}.{kind}"] = Weight.joined([weights.pop(name) for name in names])


def _regroup(weights: Weights, model: Original) -> None:
    """Any file may have queries, keys and values in one matrix or in three, and a gate with its product or apart."""
    for layer in model.attention_layers():
        if model.architecture in _FUSED_ATTENTION:
            _join(weights, layer, "attn_qkv", model.fused_rows(layer))
        else:
            _split(weights, layer, "attn_qkv", model.fused_rows(layer))
    for layer in range(len(model.config.layers)):
        if model.architecture in _FUSED_GATES:
            _join(weights, layer, "ffn_up", ["ffn_gate", "ffn_up"])
        elif model.config.gated and not model.columns("ffn_gate", layer):
            rows = model.columns("ffn_down", layer)
            _split(weights, layer, "ffn_up", {"ffn_gate": range(rows), "ffn_up": range(rows, 2 * rows)})


def _settle_biases(weights: Weights, biased: Collection[str]) -> None:
    """transformers would make up a bias that is missing, and pass over one that it does not expect."""
    for name, weight in list(weights.items()):
        if not (parts := _MODULE.fullmatch(name)) or name.endswith(_NO_MODULES_BIAS):
            continue
        module, kind = parts.groups()
        if kind == "weight" and module in biased:
            weights.setdefault(name.removesuffix("weight") + "bias", Weight.of(np.zeros(weight.shape[0])))
        if kind == "bias" and module not in biased:
            raise FormatError(f"transformers has no place for the tensor {name!r}")


def usual_weights(model: Original, network: Decoder, biased: Collection[str], threads: int | None) -> Weights:
    weights = {name: Weight("F32", t.shape, partial(_expanded, t, threads)) for name, t in model.tensors.items()}
    weights = _without_drafts(weights, len(model.config.layers))
    _fold_gains(weights, model, network)
    _regroup(weights, model)
    _settle_biases(weights, biased)
    if model.architecture in ("bert", "nomic-bert"):
        weights.setdefault("token_types.weight", Weight.of(np.zeros((1, model.config.width))))
    return weights
