"""Models whose tokens see the whole text. They give embeddings and scores, and cannot generate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qcandle.errors import FormatError
from qcandle.models.config import Config, LayerConfig
from qcandle.models.encoder import Bert, Embedder
from qcandle.models.families.gemma import gemma3
from qcandle.models.keys import Keys

_ACTIVATIONS = {"gelu": "exact_gelu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "silu": "silu", "swiglu": "silu"}
# Keys that would change the result, each with the value that means what these networks do.
_ONLY = {"attention.causal": False, "classifier.activation": "tanh", "classifier.pooling_type": 2}


def _refuse_variants(keys: Keys) -> None:
    for key, supported in _ONLY.items():
        if keys.raw(key) not in (None, supported):
            raise FormatError(f"an encoder whose {key} is {keys.raw(key)!r} is not supported")


def _bert(keys: Keys, usual_activation: str, **changes: Any) -> Config:
    _refuse_variants(keys)
    name = str(keys.raw("hidden_activation") or usual_activation)
    if name not in _ACTIVATIONS:
        raise FormatError(f"an encoder whose hidden_activation is {name!r} is not supported")
    return keys.config(network=Bert, causal=False, layer_norm=True, activation=_ACTIVATIONS[name], **changes)


def bert(keys: Keys) -> Config:
    """RoBERTa and XLM-RoBERTa too: their files leave out the positions that come before the first token's."""
    layers = (LayerConfig(rope=None),) * keys.layer_count
    return _bert(keys, "gelu", layers=layers, learned_positions=True, gated=False)


def nomic_bert(keys: Keys) -> Config:
    """BERT with RoPE and a gated feed-forward network."""
    return _bert(keys, "silu", half_split=True)


def gemma_embedding(keys: Keys) -> Config:
    """Gemma 3, with each window centred on its token."""
    _refuse_variants(keys)
    config = gemma3(keys)
    layers = tuple(replace(layer, window=layer.window and layer.window // 2) for layer in config.layers)
    return replace(config, network=Embedder, causal=False, layers=layers)


ENCODERS: dict[str, Callable[[Keys], Config]] = {
    "bert": bert,
    "nomic-bert": nomic_bert,
    "gemma-embedding": gemma_embedding,
}
