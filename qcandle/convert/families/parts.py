"""What most families have in common with Llama."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.settings import Settings
from qcandle.convert.translation import Edit, change, change_values
from qcandle.convert.weights import Weight, Weights
from qcandle.errors import FormatError
from qcandle.models.keys import MAX_HEAD_SIZE, MAX_LAYERS

NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
SILUS = ("silu", "swish")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"
_OLDER_NAMES = {"attention": FULL, "mamba": RECURRENT}


def is_classifier(config: Settings) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures", list, []))


def head_size(config: Settings) -> int:
    size: int = config.count("head_dim", 0) or config.count("hidden_size") // config.count("num_attention_heads")
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        key = "head_dim" if config.values.get("head_dim") else "num_attention_heads"
        raise config.refusal(key, f"but a head's size must be even, and from 2 to {MAX_HEAD_SIZE}")
    return size


def layer_count(config: Settings) -> int:
    return int(config.count("num_hidden_layers", most=MAX_LAYERS))


def sizes(config: Settings) -> dict[str, Any]:
    heads = config.count("num_attention_heads")
    key_value_heads = config.count("num_key_value_heads", heads)
    if heads % key_value_heads:
        raise config.refusal("num_key_value_heads", f"which does not divide num_attention_heads, {heads}")
    return {
        "block_count": layer_count(config),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }


def all_but_every(period: int, config: Settings) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layer_count(config))]


def layers_of(kind: str, config: Settings, usual: Sequence[bool]) -> list[bool]:
    """Which layers are of that kind, and not plain attention. `usual` is for a config that does not list them."""
    kinds = config.get("layer_types", list, [kind if flag else FULL for flag in usual])
    kinds = [_OLDER_NAMES.get(str(found), found) for found in kinds]
    if len(kinds) != len(usual) or not all(found in (FULL, kind) for found in kinds):
        raise config.refusal("layer_types", f"but must be {FULL} or {kind} for each of {len(usual)} layers")
    return [found == kind for found in kinds]


def windows(config: Settings, *, first: int = 0, usual: int | None = 4096) -> dict[str, Any]:
    """From the layer `first` on. Here a null means that there is no window."""
    window = config.count("sliding_window", None) if "sliding_window" in config.values else usual
    pattern = layers_of(SLIDING, config, [layer >= first for layer in range(layer_count(config))])
    if window is None or window >= config.count("max_position_embeddings") or not any(pattern):
        return {}
    return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}


def adjacent_pairs(config: Settings) -> Edit:
    """transformers rotates a head's two halves together; a GGUF Llama rotates neighbouring rows."""
    size = head_size(config)

    def order(weight: Weight) -> NDArray[Any]:
        if weight.shape[0] % size:
            raise FormatError(f"it does not hold whole heads of {size}")
        return np.arange(weight.shape[0]).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()

    return change(
        r"\.attn_[qk]\.",
        lambda weight: weight.reordered(order(weight)),
        lambda weight: weight.reordered(np.argsort(order(weight))),
    )


def add_one(pattern: str) -> Edit:
    """To the weights of norms that multiply by 1 + weight."""
    return change_values(pattern, lambda values: 1 + values, lambda values: values - 1)


def _logarithms(rates: NDArray[np.float32]) -> NDArray[np.float32]:
    if (rates > 0).any():
        raise FormatError("an ssm_a is above 0, and transformers keeps only the logarithm of its negative")
    with np.errstate(divide="ignore"):
        return np.log(-rates)


def recurrence(convolution_length: int) -> list[Edit]:
    """GGUF has a convolution's taps as a matrix, and the rates of decay themselves in place of their logarithms."""
    return [
        change(
            r"\.ssm_conv1d\.weight",
            lambda taps: taps.reshaped(taps.shape[0], convolution_length),
            lambda taps: taps.reshaped(taps.shape[0], 1, convolution_length),
        ),
        change_values(r"\.ssm_a$", lambda logarithms: -np.exp(logarithms), _logarithms),
    ]


def no_denied_biases(config: Settings) -> Edit:
    """transformers would leave them out, and qcandle would not."""

    def checked(weights: Weights) -> Weights:
        for key, name in {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}.items():
            if name in weights and not config.get(key, bool, True):
                raise config.refusal(key, "but the checkpoint has such biases")
        return weights

    return Edit(checked)
