"""BERT, RoBERTa and Nomic's BERT: encoders, alone or under a head that scores a text."""

from typing import Any

import numpy as np

from qcandle.convert.families import parts
from qcandle.convert.rotary import translate_rope
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Pooling, Translation, change
from qcandle.convert.weights import Weight
from qcandle.text.vocabulary import PREFIX

_EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
_BERT = {
    "embeddings.position_embeddings": "position_embd",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_NOMIC = {
    "emb_ln": "token_embd_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_NOMIC_IN_TRANSFORMERS = {"post_attention_layernorm": "attn_output_norm", "post_mlp_layernorm": "layer_output_norm"}
_NOMICS_OWN_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "max_position_embeddings": "max_trained_positions",  # beyond which its rotation would depend on the text's length
}
_FOR_TRAINING = r"embeddings\.(position|token_type)_ids|rotary_emb\.inv_freq|^cls\.|^lm_head\."
_POOLER = r"pooler\.dense"


def _encoder(architecture: str, config: Settings, names: dict[str, str]) -> Translation:
    config.only("is_decoder", [False])
    config.only("add_cross_attention", [False])
    width = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    if width % heads:
        raise config.refusal("num_attention_heads", f"which does not divide hidden_size, {width}")
    keys = {
        "block_count": parts.layer_count(config),
        "context_length": config.count("max_position_embeddings", 512),
        "embedding_length": width,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
    }
    return Translation(
        architecture,
        keys,
        _EMBEDDINGS | names,
        unused=f"{_FOR_TRAINING}|{_POOLER}",
        is_tied=True,
        other_keys={PREFIX + "token_type_count": config.count("type_vocab_size", 2)},
        root="bert.",
        layers="encoder.layer",
    )


def _labels(config: Settings) -> list[Any]:
    labels = config.section("id2label")
    if not labels.values:
        return [f"LABEL_{index}" for index in range(config.count("num_labels", 2, most=1 << 16))]
    return [labels.get(str(index), str) for index in range(len(labels.values))]


def _bert(config: Settings, head: dict[str, str]) -> Translation:
    config.only("position_embedding_type", ["absolute"])
    config.only("hidden_act", ["gelu", *parts.TANH_GELUS])
    translation = _encoder("bert", config, _BERT)
    if config.values.get("hidden_act") in parts.TANH_GELUS:
        translation = translation.extended({"hidden_activation": "gelu_pytorch_tanh"})
    if not parts.is_classifier(config):
        return translation
    keys = {"pooling_type": Pooling.RANK.value, "classifier.output_labels": _labels(config)}
    unused = _FOR_TRAINING if "pooler.dense" in head else translation.unused
    return translation.extended(keys, head, unused=unused)


def bert(config: Settings) -> Translation:
    """A classifier reads the pooler's output. llama.cpp's converter drops the pooler, but llama.cpp can run it."""
    return _bert(config, {"pooler.dense": "cls", "classifier": "cls.output"})


def roberta(config: Settings) -> Translation:
    """Its positions count from just after the id of its padding token."""
    first = config.count("pad_token_id", 1, least=0) + 1
    positions = range(first, config.count("max_position_embeddings", 512, least=first + 1))

    def with_unused_rows(table: Weight) -> Weight:
        return Weight.joined([Weight.of(np.zeros((first, table.shape[1]))), table])

    from_first = change("^position_embd", lambda table: table.taken(positions), with_unused_rows)
    translation = _bert(config, {"classifier.dense": "cls", "classifier.out_proj": "cls.output"})
    return translation.extended({"context_length": len(positions)}, edits=[from_first], root="roberta.")


def nomic_bert(config: Settings) -> Translation:
    """Under the names of Nomic's own code, or those of transformers."""
    required = {
        "activation_function": "swiglu",
        "hidden_act": "silu",
        "rotary_emb_fraction": 1,
        "rotary_emb_scale_base": 0,
    }
    for key, value in required.items():
        config.only(key, [value])
    for key in ("moe_every_n_layers", "prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"):
        config.only(key, [False])
    config = config.with_defaults(**{ours: config.values.get(own) for ours, own in _NOMICS_OWN_KEYS.items()})
    config = config.with_defaults(max_position_embeddings=2048, rope_theta=1000.0)
    names = {name: ours for name, ours in parts.NAMES.items() if "_proj" in name} | _NOMIC_IN_TRANSFORMERS | _NOMIC
    rope, _ = translate_rope(config, parts.head_size(config), kinds=["default", "dynamic"])
    return _encoder("nomic-bert", config, names).extended(rope, root="", layers="encoder.layers")
