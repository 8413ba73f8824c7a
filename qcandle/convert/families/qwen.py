"""Qwen 2 and 3."""

from qcandle.convert.families import parts
from qcandle.convert.families.llama import plain
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation


def _qwen(architecture: str, config: Settings, first_sliding: int) -> Translation:
    """The configs state a window that they do not use, unless a flag says so."""
    config = config.with_defaults(max_position_embeddings=32768)
    translation = plain(architecture, config)
    if config.get("use_sliding_window", bool, False):
        return translation.extended(parts.windows(config, first=first_sliding))
    return translation


def qwen2(config: Settings) -> Translation:
    return _qwen("qwen2", config, config.count("max_window_layers", 28, least=0))


def qwen3(config: Settings) -> Translation:
    translation = _qwen("qwen3", config, config.count("max_window_layers", 28, least=0))
    return translation.extended(edits=[parts.no_denied_biases(config)])
