"""llama.cpp's recipes: which type each tensor gets in a file called Q4_K_M, and so on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qcandle.errors import InputError
from qcandle.quant.format import GgmlDType, Quantized
from qcandle.quant.formats import named
from qcandle.tensor.qtensor import QTensor

FILE_TYPES = {  # the value of general.file_type
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q8_0": 7,
    "Q2_K": 10,
    "Q2_K_S": 21,
    "Q3_K_S": 11,
    "Q3_K_M": 12,
    "Q3_K_L": 13,
    "Q4_K_S": 14,
    "Q4_K_M": 15,
    "Q5_K_S": 16,
    "Q5_K_M": 17,
    "Q6_K": 18,
    "IQ4_NL": 25,
    "IQ4_XS": 30,
    "Q2_0": 41,
    "IQ2_XXS": 19,
    "IQ2_XS": 20,
    "IQ2_S": 28,
    "IQ2_M": 29,
    "IQ3_XXS": 23,
    "IQ3_XS": 22,
    "IQ3_S": 26,
    "IQ3_M": 27,
    "TQ1_0": 36,
    "TQ2_0": 37,
    "MXFP4_MOE": 38,
}
WANTING_IMPORTANCE = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")  # types, which llama.cpp does not write without
# A recipe's main type, where its name does not tell.
_BASES = {
    "IQ2_S": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "IQ3_XS": "IQ3_S",
    "IQ3_S": "IQ3_S",
    "IQ3_M": "IQ3_S",
    "MXFP4_MOE": "MXFP4",
}
_FOR_TABLES = {
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS"), "Q2_K"),
    **dict.fromkeys(("IQ2_S", "IQ2_M", "IQ3_XXS"), "IQ3_S"),
    **dict.fromkeys(("Q2_0", "TQ1_0", "TQ2_0"), "Q4_K"),
}
_FALLBACKS = {
    **dict.fromkeys(("Q2_0", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL"),
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
_KEPT = (
    r"_norm\.weight|ffn_gate_inp\.weight|position_embd|token_types|ssm_conv1d|shortconv\.conv\.weight"
    r"|per_layer_model_proj|altup|laurel"
)
_TABLES = ("token_embd.weight", "per_layer_token_embd.weight")
_VALUES = r"attn_(v|qkv|qkv_gate|kv_b)\.weight"


def recipe_named(name: str) -> str:
    recipe = next((name.upper() + ending for ending in ("", "_M", "_MOE") if name.upper() + ending in FILE_TYPES), None)
    if recipe is None:
        raise InputError(f"there is no recipe {name!r}; the recipes are {', '.join(FILE_TYPES)}")
    return recipe


def main_type(recipe: str) -> GgmlDType:
    return named(_BASES.get(recipe) or re.sub("_[SML]$", "", recipe))


def usual_overrides(metadata: Mapping[str, Any]) -> list[tuple[re.Pattern[str], GgmlDType]]:
    """Of Q8_0, when no recipe is named. BERT's few huge activations make rounding costly, above all for values."""
    return [(re.compile(r"attn_v\."), named("F16"))] if metadata["general.architecture"] == "bert" else []


def _layer(name: str) -> int:
    found = re.match(r"blk\.(\d+)\.", name)
    return int(found[1]) if found else 0


def _is_sensitive(index: int, count: int) -> bool:
    """The first and last eighth, and every third between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


@dataclass(frozen=True)
class _Chooser:
    recipe: str
    layers: int
    value_tensors: list[str]  # in order of layer
    down_tensors: list[str]  # likewise
    gate_tensors: list[str]
    up_tensors: list[str]
    query_group: int
    experts: int
    is_70b: bool  # whose values are small enough to spend more on
    is_tied: bool
    has_importance: bool

    def choose(self, name: str, columns: int) -> str:
        base = main_type(self.recipe).name
        if self.recipe == "MXFP4_MOE":
            return base if "_exps" in name else "Q8_0"
        if name == "output.weight" or (name in _TABLES and self.is_tied):
            if base == "Q8_0" or columns % named(base).block_size:
                return "Q8_0"
            return "Q5_K" if base in WANTING_IMPORTANCE else "Q6_K"
        if name in _TABLES:
            return _FOR_TABLES.get(self.recipe, base)
        if self.recipe.startswith("IQ2"):
            return self._in_two_bits(name) or base
        if self.experts == 8 and (name in self.value_tensors or "attn_k.weight" in name):
            return "Q8_0"
        if name in self.value_tensors:
            chosen = self._for_values(self.value_tensors.index(name)) or base
            return "Q5_K" if self.is_70b and chosen in ("Q3_K", "Q4_K") else chosen
        if "attn_output.weight" in name:
            return self._for_attention_output() or base
        if name in self.down_tensors:  # without experts they are counted, which differs where some layers have none
            return self._for_down(_layer(name) if self.experts > 1 else self.down_tensors.index(name)) or base
        if re.search(r"attn_[qk]\.weight", name):
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(self.recipe, base)
        if self.recipe == "IQ3_XS" and (kind := re.search("ffn_(gate|up)", name)):
            alike = self.gate_tensors if kind[1] == "gate" else self.up_tensors
            index = _layer(name) if self.experts > 1 else alike.index(name)
            return "IQ3_XXS" if self.layers // 8 <= index < 7 * self.layers // 8 else base
        return base

    def _in_two_bits(self, name: str) -> str | None:
        is_larger = self.recipe in ("IQ2_S", "IQ2_M")
        raised = "IQ3_S" if is_larger else "Q2_K"
        if name in self.value_tensors:
            return "Q4_K" if self.query_group >= 4 or self.experts >= 4 else raised
        if "attn_k.weight" in name and self.experts == 8:
            return "Q4_K"
        if name in self.down_tensors and self.down_tensors.index(name) < self.layers // 8:
            return raised
        if "attn_output.weight" in name:
            return "Q5_K" if self.experts == 8 else "IQ3_S" if is_larger else None
        return None

    def _for_values(self, index: int) -> str | None:
        is_shared = self.query_group >= 4
        match self.recipe:
            case "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if is_shared:
                return "Q4_K"
            case "IQ3_XXS" if not self.has_importance:
                return "IQ3_S"
            case "IQ3_M":
                return "Q4_K"
            case "Q2_K":
                return "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if index < 2 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "IQ4_NL" | "IQ4_XS" if is_shared:
                return "Q5_K"
            case "Q4_K_S" if index < 4:
                return "Q5_K"
            case "Q4_K_M" | "Q5_K_M" if _is_sensitive(index, len(self.value_tensors)):
                return "Q6_K"
        return None

    def _for_attention_output(self) -> str | None:
        if self.experts == 8:
            raised = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
            return "Q5_K" if self.recipe in raised or self.recipe.startswith("IQ3") else None
        return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K"}.get(
            self.recipe
        )

    def _for_down(self, layer: int) -> str | None:
        match self.recipe:
            case "Q2_K":
                return "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if layer < self.layers // 16 else "Q4_K"
            case "Q3_K_L":
                return "Q5_K"
            case "Q4_K_M" | "Q5_K_M" if _is_sensitive(layer, self.layers):
                return "Q6_K"
            case "IQ3_XXS" if not self.has_importance:
                return "Q4_K" if layer < self.layers // 8 else "Q3_K"
            case "IQ3_M" if layer < self.layers // 8 or (self.experts == 8 and _is_sensitive(layer, self.layers)):
                return "Q4_K"
        early = {"Q4_0": "Q4_1", "Q5_0": "Q5_1"} if self.has_importance else {"IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
        return {"Q2_K_S": "Q4_K", "Q4_K_S": "Q5_K", **early}.get(self.recipe) if layer < self.layers // 8 else None


def is_weight_matrix(name: str, tensor: QTensor) -> bool:
    has_rows = any(length > 1 for length in tensor.shape[:-1])
    return has_rows and name.endswith("weight") and not re.search(_KEPT, name)


def fitting(dtype: GgmlDType, columns: int) -> GgmlDType:
    choices = (dtype, named(_FALLBACKS.get(dtype.name, "F16")), named("F16"))
    return next(choice for choice in choices if columns % choice.block_size == 0)


def wanted_types(
    recipe: str,
    tensors: Mapping[str, QTensor],
    metadata: Mapping[str, Any],
    *,
    overrides: Sequence[tuple[re.Pattern[str], GgmlDType]] = (),
    has_importance: bool = False,
) -> dict[str, GgmlDType]:
    """A type for each weight matrix, whether its rows fit or not. The first matching override beats the recipe."""
    architecture = metadata.get("general.architecture")

    def count(key: str, default: int) -> int:
        value = metadata.get(f"{architecture}.{key}")
        value = value[0] if isinstance(value, list) and value else value
        return value if isinstance(value, int) else default

    def by_layer(pattern: str) -> list[str]:
        return sorted((name for name in tensors if re.search(pattern, name)), key=_layer)

    heads = count("attention.head_count", 1)
    key_value_heads = count("attention.head_count_kv", heads)
    layers = count("block_count", 0)
    chooser = _Chooser(
        recipe,
        layers=layers,
        value_tensors=by_layer(_VALUES),
        down_tensors=by_layer(r"ffn_down.*\.weight"),
        gate_tensors=by_layer(r"ffn_gate.*\.weight"),
        up_tensors=by_layer(r"ffn_up.*\.weight"),
        query_group=heads // key_value_heads if key_value_heads else 0,
        experts=count("expert_count", 0),
        is_70b=layers == 80 and (architecture == "qwen2" or (architecture == "llama" and key_value_heads < heads)),
        is_tied="output.weight" not in tensors,
        has_importance=has_importance,
    )
    is_mixed = isinstance(main_type(recipe), Quantized)
    types = {}
    for name, tensor in tensors.items():
        if is_weight_matrix(name, tensor):
            usual = named(chooser.choose(name, tensor.shape[-1]) if is_mixed else recipe)
            types[name] = next((dtype for pattern, dtype in overrides if pattern.search(name)), usual)
    return types


def choose_types(
    recipe: str, tensors: Mapping[str, QTensor], metadata: Mapping[str, Any], **settings: Any
) -> dict[str, GgmlDType]:
    """The wanted types, or their fallbacks where a row is not whole blocks."""
    wanted = wanted_types(recipe, tensors, metadata, **settings)
    return {name: fitting(dtype, tensors[name].shape[-1]) for name, dtype in wanted.items()}
