"""GPT-2."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qcandle.convert.families import parts
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Edit, Translation, change
from qcandle.convert.weights import Weight
from qcandle.models.keys import MAX_LAYERS

_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def _scale_queries(factor: float, fused: NDArray[np.float32]) -> NDArray[np.float32]:
    fused[: len(fused) // 3] *= factor
    return fused


def _query_factors(config: Settings, layers: int, head_size: int) -> Iterator[Edit]:
    """GGUF has no key for GPT-2's other ways to scale attention, so they go into the queries' weights."""
    common = 1.0 if config.get("scale_attn_weights", bool, True) else head_size**0.5
    is_by_layer = config.get("scale_attn_by_inverse_layer_idx", bool, False)
    for layer in range(layers):
        factor = common / (layer + 1) if is_by_layer else common
        if factor != 1:
            scaled = partial(Weight.mapped, function=partial(_scale_queries, factor))
            yield change(rf"^blk\.{layer}\.attn_qkv\.", scaled)


def gpt2(config: Settings) -> Translation:
    config.only("activation_function", parts.TANH_GELUS)
    config.only("add_cross_attention", [False])
    width = config.count("n_embd")
    heads = config.count("n_head")
    if width % heads:
        raise config.refusal("n_head", f"which does not divide n_embd, {width}")
    layers = config.count("n_layer", most=MAX_LAYERS)
    keys = {
        "block_count": layers,
        "context_length": config.count("n_positions"),
        "embedding_length": width,
        "feed_forward_length": config.count("n_inner", 4 * width),
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
    }
    transpose = change(r"\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", Weight.transposed)
    edits = [transpose, *_query_factors(config, layers, width // heads)]
    return Translation("gpt2", keys, _NAMES, edits, unused=r"\.attn\.(masked_)?bias$", is_tied=True)
