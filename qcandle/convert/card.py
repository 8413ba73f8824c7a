"""What a repository says of its model, as the `general.` keys that llama.cpp's converter writes."""

import warnings
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from qcandle.convert import layout


def _size_label(shapes: Mapping[str, tuple[int, ...]]) -> str:
    from gguf.utility import size_label

    stacks = [shape for name, shape in shapes.items() if "_exps." in name]
    total = sum(map(prod, shapes.values()))
    shared = total - sum(map(prod, stacks))
    return size_label(total, shared, sum(prod(shape[1:]) for shape in stacks), stacks[0][0] if stacks else 0)


def _keys(card: dict[str, Any], folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    from gguf import GGUFWriter, Metadata

    total = sum(map(prod, shapes.values()))
    found = Metadata.apply_metadata_heuristic(Metadata(), card, None, Path(layout.repository_name(folder)), total)
    found.name = found.name or layout.repository_name(folder)
    found.size_label = found.size_label or _size_label(shapes)
    writer = GGUFWriter(None, "")
    found.set_gguf_meta_model(writer)
    keys = {key: entry.value for key, entry in writer.kv_data[0].items() if key != "general.architecture"}
    # YAML makes a number of `version: 1.0`, and a list of what should be one text.
    return {
        key: list(map(str, value)) if isinstance(value, list) else value if key.endswith(".count") else str(value)
        for key, value in keys.items()
    }


def card_metadata(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    from gguf import Metadata

    try:
        return _keys(Metadata.load_model_card(folder), folder, shapes)
    except Exception as error:  # a card is free-form, and the model does not need it
        reason = str(error).partition("\n")[0]
        warnings.warn(f"{folder / layout.CARD} cannot be read, so the licence is left out: {reason}", stacklevel=2)
        return _keys({}, folder, shapes)
