"""Phi-3, and its successors up to Phi-4-mini."""

from qcandle.convert.families import parts
from qcandle.convert.rotary import translate_long_rope
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation, add

_NAMES = parts.NAMES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}


def phi3(config: Settings) -> Translation:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    config.only("hidden_act", parts.SILUS)
    rope, factors = translate_long_rope(config, parts.head_size(config))
    keys = parts.sizes(config) | rope | parts.windows(config, usual=None)
    return Translation("phi3", keys, _NAMES, [add(factors)])
