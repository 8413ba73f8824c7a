"""Llama and Mistral."""

from qcandle.convert.families import parts
from qcandle.convert.rotary import translate_rope
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation, add


def plain(architecture: str, config: Settings) -> Translation:
    """A Llama under another name, with its rows as transformers has them."""
    config.only("hidden_act", parts.SILUS)
    sizes = parts.sizes(config)
    rope, factors = translate_rope(config, parts.head_size(config))
    return Translation(architecture, sizes | rope, parts.NAMES, [add(factors)])


def llama(config: Settings) -> Translation:
    config = config.with_defaults(max_position_embeddings=2048)
    return plain("llama", config).extended(edits=[parts.adjacent_pairs(config), parts.no_denied_biases(config)])


def mistral(config: Settings) -> Translation:
    config = config.with_defaults(max_position_embeddings=131072)
    return llama(config).extended(parts.windows(config))
