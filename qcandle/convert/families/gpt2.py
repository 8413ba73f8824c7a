"""GPT-2."""

from collections.abc import Iterator

import numpy as np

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
USUAL_SCALING = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}


def _transposed(weight: Weight) -> Weight:
    return weight.transposed()


def _scale_queries(layer: int, factor: float) -> Edit:
    def scaled(fused: Weight, by: float) -> Weight:
        rows = fused.shape[0]
        return fused.scaled(np.where(np.arange(rows) < rows // 3, by, 1.0))

    pattern = rf"^blk\.{layer}\.attn_qkv\."
    return change(pattern, lambda fused: scaled(fused, factor), lambda fused: scaled(fused, 1 / factor))


def _query_factors(config: Settings, layers: int, head_size: int) -> Iterator[Edit]:
    """GGUF has no key for GPT-2's other ways to scale attention, so they go into the queries' weights."""
    common = 1.0 if config.get("scale_attn_weights", bool, True) else head_size**0.5
    is_by_layer = config.get("scale_attn_by_inverse_layer_idx", bool, False)
    for layer in range(layers):
        factor = common / (layer + 1) if is_by_layer else common
        if factor != 1:
            yield _scale_queries(layer, factor)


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
    for key, usual in USUAL_SCALING.items():  # an adapter's queries will need the same factors
        if config.get(key, bool, usual) != usual:
            keys[f"folded.{key}"] = not usual
    transpose = change(r"\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", _transposed, _transposed)
    edits = [transpose, *_query_factors(config, layers, width // heads)]
    masks = r"\.attn\.(masked_)?bias$"
    return Translation("gpt2", keys, _NAMES, edits, unused=masks, is_tied=True, root="transformer.", layers="h")
