"""Layers that guess the token after the next. transformers ignores them, and GGUF has them after the model's own."""

import re

from qcandle.convert.translation import Translation
from qcandle.convert.weights import Weights

_DRAFT = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d+)\.)?(.+)")


def with_draft_layers(translation: Translation, stored: Weights) -> tuple[Translation, Weights]:
    """Their tensors are counted, since a fine-tuned checkpoint loses those and keeps the count in its config."""
    first = translation.keys["block_count"]
    renamed = Weights()
    layers = set()
    for key, weight in stored.items():
        if "mtp.fc" in translation.names and (draft := _DRAFT.fullmatch(key)):
            layer = first + int(draft[1] or 0)
            layers.add(layer)
            key = f"layers.{layer}.{draft[2]}" if draft[1] else f"layers.{layer}.mtp.{draft[2]}"
        renamed[key] = weight
    if not layers:
        return translation, stored
    keys = {
        "block_count": first + len(layers),
        "nextn_predict_layers": len(layers),
        "attention.recurrent_layers": translation.keys["attention.recurrent_layers"] + [False] * len(layers),
    }
    return translation.extended(keys), renamed
