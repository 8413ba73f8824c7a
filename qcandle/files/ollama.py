"""Ollama's Gemma 3 files, which rely on what its own engine knows about the models."""

from collections.abc import Mapping
from typing import Any

VISION_PREFIXES = ("v.", "mm.")  # of tensors that other converters put in a file of their own

_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_LOGIT_CAP = "gemma3.final_logit_softcapping"
_GLOBAL_BASE = "gemma3.rope.global.freq_base"
_LOCAL_BASE = "gemma3.rope.local.freq_base"
_SIGNS = (_GLOBAL_BASE, _LOCAL_BASE, "gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token")
_LAYERS_OF_1B = 26
_LAYERS_OF_LARGER = (34, 48, 62)
_TEMPLATE = (
    "{{ bos_token }}"
    "{% set system = messages[0].content ~ '\\n\\n' if messages and messages[0].role == 'system' else '' %}"
    "{% for message in (messages[1:] if system else messages) %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
    "{{ system if loop.first else '' }}{{ message.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def with_usual_keys(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """What llama.cpp's converter would have written. Any other file's metadata comes back as it is."""
    has_sign = _EPSILON not in metadata or any(key in metadata for key in _SIGNS)
    if metadata.get("general.architecture") != "gemma3" or not has_sign:
        return metadata
    keys = {
        _EPSILON: 1e-6,
        "gemma3.rope.freq_base": metadata.get(_GLOBAL_BASE, 1e6),
        "gemma3.rope.freq_base_swa": metadata.get(_LOCAL_BASE, 1e4),
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": _TEMPLATE,
        **metadata,
    }
    layers = metadata.get("gemma3.block_count")
    if layers in _LAYERS_OF_LARGER:
        keys.setdefault("gemma3.rope.scaling.factor", 8.0)
    if layers == _LAYERS_OF_1B and keys.get(_LOGIT_CAP) == 30:  # Gemma 2's, which the converter wrote by default
        del keys[_LOGIT_CAP]
    return keys
