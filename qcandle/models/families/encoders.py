"""Models whose tokens see the whole text. They give embeddings and scores, and cannot generate."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qcandle.errors import FormatError
from qcandle.models.config import Config, LayerConfig
from qcandle.models.decoder import Decoder
from qcandle.models.encoder import Bert, Embedder, ModernBert
from qcandle.models.families.gemma import gemma3
from qcandle.models.keys import Keys

_CLS_POOLING = 2
_ACTIVATIONS = {"gelu": "exact_gelu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "silu": "silu", "swiglu": "silu"}


def _refuse_other(keys: Keys, key: str, supported: object) -> None:
    if keys.raw(key) not in (None, supported):
        raise FormatError(f"an encoder whose {key} is {keys.raw(key)!r} is not supported")


def _encoder(keys: Keys, network: type[Decoder], usual_activation: str, **changes: Any) -> Config:
    _refuse_other(keys, "attention.causal", False)
    name = str(keys.raw("hidden_activation") or usual_activation)
    if name not in _ACTIVATIONS:
        raise FormatError(f"an encoder whose hidden_activation is {name!r} is not supported")
    return keys.config(network=network, causal=False, activation=_ACTIVATIONS[name], **changes)


def _bert(keys: Keys, usual_activation: str, **changes: Any) -> Config:
    _refuse_other(keys, "classifier.activation", "tanh")
    _refuse_other(keys, "classifier.pooling_type", _CLS_POOLING)
    return _encoder(keys, Bert, usual_activation, layer_norm=True, **changes)


def bert(keys: Keys) -> Config:
    """RoBERTa and XLM-RoBERTa too: their files leave out the positions that come before the first token's."""
    layers = (LayerConfig(rope=None),) * keys.layer_count
    return _bert(keys, "gelu", layers=layers, learned_positions=True, gated=False)


def jina_bert_v3(keys: Keys) -> Config:
    """BERT with RoPE."""
    return _bert(keys, "gelu", half_split=True, gated=False)


def nomic_bert(keys: Keys) -> Config:
    """BERT with RoPE and a gated feed-forward network."""
    return _bert(keys, "silu", half_split=True)


def modern_bert(keys: Keys) -> Config:
    """A period of layers begins with the one that sees the whole text."""
    config = _encoder(keys, ModernBert, "gelu", half_split=True, layer_norm=True)
    if not (window := keys.count("attention.sliding_window", None)):
        return config
    rope = keys.rope(half_split=True)
    local = LayerConfig(replace(rope, base=keys.local_base(10000.0)), window // 2)
    is_local = keys.local_layers(3)
    if not isinstance(keys.raw("attention.sliding_window_pattern"), list):
        is_local = [False, *is_local[:-1]]
    return replace(config, layers=tuple(local if flag else LayerConfig(rope) for flag in is_local))


def eurobert(keys: Keys) -> Config:
    """Llama's blocks."""
    return _encoder(keys, Embedder, "silu", half_split=True)


def gemma_embedding(keys: Keys) -> Config:
    """Gemma 3, with each window centred on its token."""
    _refuse_other(keys, "attention.causal", False)
    config = gemma3(keys)
    layers = tuple(replace(layer, window=layer.window and layer.window // 2) for layer in config.layers)
    return replace(config, network=Embedder, causal=False, layers=layers)


ENCODERS: dict[str, Callable[[Keys], Config]] = {
    "bert": bert,
    "jina-bert-v3": jina_bert_v3,
    "nomic-bert": nomic_bert,
    "modern-bert": modern_bert,
    "eurobert": eurobert,
    "gemma-embedding": gemma_embedding,
}
