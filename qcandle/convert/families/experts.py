"""Mixtures of experts. A checkpoint has a tensor for each expert or one for all; GGUF has one for all."""

import re
from collections import defaultdict
from typing import Any

from qcandle.convert.layout import CONFIG
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Edit
from qcandle.convert.weights import Weight, Weights
from qcandle.errors import FormatError
from qcandle.models.keys import MAX_EXPERTS

_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d+)\.weight")
_PARTS = ("gate", "up", "down")


def names(module: str) -> dict[str, str]:
    """Of both layouts, in that module of a layer."""
    apart = {f"{module}.{{}}.{part}_proj": f"ffn_{part}.{{}}" for part in _PARTS}
    return apart | {f"{module}.gate_up_proj": "ffn_gate_up_exps.weight", f"{module}.down_proj": "ffn_down_exps.weight"}


def counts(config: Settings, total_key: str, used_key: str = "num_experts_per_tok") -> dict[str, Any]:
    total = config.count(total_key, most=MAX_EXPERTS)
    return {"expert_count": total, "expert_used_count": config.count(used_key, most=total)}


def stack(count: int) -> Edit:
    def stacked(weights: Weights) -> Weights:
        kept = Weights()
        groups: dict[str, dict[int, Weight]] = defaultdict(dict)
        for name, weight in weights.items():
            if expert := _ONE_EXPERT.fullmatch(name):
                groups[f"{expert[1]}_exps.weight"][int(expert[2])] = weight
            else:
                kept[name] = weight
        for name, group in groups.items():
            is_alike = len({(weight.dtype, weight.shape) for weight in group.values()}) == 1
            if name in kept or sorted(group) != list(range(count)) or not is_alike:
                raise FormatError(f"the parts of {name!r} are not the {count} like experts that {CONFIG} describes")
            kept[name] = Weight.stacked([group[index] for index in range(count)])
        return kept

    return Edit(stacked)


def _split(weights: Weights) -> Weights:
    split = Weights()
    for name, weight in weights.items():
        if "ffn_gate_up" not in name:
            split[name] = weight
            continue
        rows = weight.shape[-2]
        split[name.replace("gate_up", "gate")] = weight.taken(range(rows // 2), axis=-2)
        split[name.replace("gate_up", "up")] = weight.taken(range(rows // 2, rows), axis=-2)
    return split


def split_gates(*suffixes: str) -> Edit:
    """Where a gate's rows lie above those of the product that it gates, in the networks whose names end so."""
    gates = tuple(f".ffn_gate{suffix}.weight" for suffix in suffixes)

    def joined(weights: Weights) -> Weights:
        kept = dict(weights)
        for name in weights:
            if name.endswith(gates):
                halves = [kept.pop(name), kept.pop(name.replace("gate", "up"))]
                kept[name.replace("gate", "gate_up")] = Weight.joined(halves, axis=-2)
        return kept

    return Edit(_split, joined)
