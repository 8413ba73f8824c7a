"""A LoRA adapter in PEFT's layout. Its updates go through the edits that the model's own matrices went through."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from qcandle.convert import layout, peft_config
from qcandle.convert.export.families import FAMILIES, describe
from qcandle.convert.export.original import Original
from qcandle.convert.families.granite import with_shared_network
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Translation
from qcandle.convert.weights import Weight, Weights, read_weights
from qcandle.errors import FormatError
from qcandle.files import foreign
from qcandle.files.adapters import HEAD, TOKENS, Factors, side_by_side
from qcandle.tensor.qtensor import QTensor

_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>(embedding_)?[AB])(\.default)?(\.weight)?")
_FOR_TRAINING = re.compile(r"\.lora_(velora|monteclora)_")
_PROJECTION = re.compile(r"blk\.(\d+)\.(attn_(?:q|k|v|qkv))\.weight")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Update(Weight):
    """The matrix `b @ a`. An edit of its rows is one of `b`, and an edit of its columns is one of `a`."""

    factors: Factors

    @classmethod
    def product(cls, a: NDArray[Any], b: NDArray[Any]) -> "Update":
        return cls("F32", (len(b), a.shape[1]), lambda: b @ a, Factors(a, b))

    def transposed(self) -> Weight:
        """PEFT keeps factors as for a Linear, even where the matrix is a Conv1D's."""
        return self

    def scaled(self, factors: NDArray[Any]) -> Weight:
        a, b = self.factors
        return self.product(a, b * factors.astype(np.float32)[:, None])

    def taken(self, indices: Sequence[int] | NDArray[Any], axis: int = 0) -> Weight:
        a, b = self.factors
        return self.product(a, b.take(indices, 0)) if axis % 2 == 0 else self.product(a.take(indices, 1), b)


def _update(module: str, sides: Weights, config: Settings) -> Update:
    if sides.keys() == {"A", "B"}:
        a, b = sides["A"], sides["B"]
    elif sides.keys() == {"embedding_A", "embedding_B"}:  # whose product has a column for each token
        a, b = sides["embedding_B"].transposed(), sides["embedding_A"].transposed()
    else:
        raise FormatError(f"it has only one of the two factors for {module!r}")
    if re.search(r"\.experts\b", module):
        raise FormatError(f"it adapts {module!r}, but experts cannot be adapted")
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[1]:
        raise FormatError(f"the factors of {module!r} are {b.shape} and {a.shape}, which make no matrix")
    strength = np.float32(peft_config.strength(config, module, rank=a.shape[0]))
    return Update.product(a.load().astype(np.float32), b.load().astype(np.float32) * strength)


def _translated(key: str, weight: Weight, translation: Translation) -> Weights:
    """What conversion makes of one tensor: one or several under GGUF's names, or none if it is not used."""
    always_added = translation.weights({})  # such as RoPE's factors
    try:
        found = translation.weights({key: weight})
    except FormatError:
        raise FormatError(f"this model has no place for its {key!r} of shape {weight.shape}") from None
    return {name: found[name] for name in found if name not in always_added}


def _as_the_file_has_it(name: str, factors: Factors, model: Original) -> Iterator[tuple[str, Factors]]:
    """Queries, keys and values may be one matrix on one side, and three on the other."""
    projection = _PROJECTION.fullmatch(name)
    if name in model.tensors or not projection or int(projection[1]) not in model.attention_layers():
        yield name, factors
        return
    layer, part = projection.groups()
    places = model.fused_rows(int(layer))
    height = places["attn_v"].stop
    if part == "attn_qkv" and len(factors.b) == height:
        for separate, rows in places.items():
            yield f"blk.{layer}.{separate}.weight", Factors(factors.a, factors.b[rows.start : rows.stop])
    elif part != "attn_qkv" and len(factors.b) == len(places[part]):
        padding = (places[part].start, height - places[part].stop)
        yield f"blk.{layer}.attn_qkv.weight", Factors(factors.a, np.pad(factors.b, [padding, (0, 0)]))
    else:
        yield name, factors


def _rounding_error(table: QTensor) -> float:
    """A generous bound on how far its type moves a row, as a part of the row's length."""
    bits = 8 * table.nbytes / prod(table.shape)
    if bits > 8:
        return 0.02
    return 0.15 if bits > 5 else 0.5


def _is_same_table(saved: Weight, table: QTensor) -> bool:
    """Row by row, as far as rounding lets one tell."""
    if saved.shape != table.shape:
        return False
    tolerance = _rounding_error(table)
    table = table._present()
    values = saved.load()
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        ours = table[rows].dequantize()
        lengths = np.linalg.norm(ours, axis=1)
        distances = np.linalg.norm(values[rows].astype(np.float32) - ours, axis=1)
        if not np.all(distances <= tolerance * np.maximum(lengths, lengths.mean()) + 1e-4):
            return False
    return True


def _check_whole_tensor(key: str, weight: Weight, translation: Translation, model: Original) -> None:
    """PEFT saves the tables of tokens beside their factors. That is harmless while they are the model's own."""
    for name, saved in _translated(key.replace(".base_layer.", "."), weight, translation).items():
        if name not in (TOKENS, HEAD):
            kind = "a trained bias" if name.endswith(".bias") else "a whole tensor"
            raise FormatError(f"it has {kind}, {key!r}, which is not supported; merge the adapter with PEFT instead")
        table = model.tensors.get(name, model.tensors.get(TOKENS))
        if table is None or not _is_same_table(saved, table):
            raise FormatError(f"its {key!r} of shape {saved.shape} is not this model's table of tokens")


def _stored(folder: Path) -> Weights:
    path = folder / layout.ADAPTER_WEIGHTS
    try:
        stored = read_weights(path)
    except SafetensorError as error:
        with path.open("rb") as file:
            reason = foreign.describe_stand_in(file.read(256)) or f"is truncated or damaged: {error}"
        raise FormatError(f"{path.name} {reason}") from None
    if not stored:
        raise FormatError(f"{path.name} has no tensors")
    kept = {key.removeprefix(_WRAPPER): weight for key, weight in stored.items() if not _FOR_TRAINING.search(key)}
    for key, weight in kept.items():
        weight.check_unquantized(key)
    return kept


def _translation(model: Original) -> Translation:
    if model.architecture not in FAMILIES:
        advice = "make it a GGUF file with llama.cpp's convert_lora_to_gguf.py"
        raise FormatError(f"PEFT's names are not known for {model.architecture!r}; {advice}")
    translation = describe(model).translation()
    if translation.architecture == "granite":  # a file does not say if it was Granite 3 or 4
        return with_shared_network(translation)
    return translation


def read_peft(folder: Path, model: Original) -> dict[str, Factors]:
    """By the names of the model's tensors."""
    config = Settings.read(folder / layout.ADAPTER_CONFIG)
    peft_config.check_plain(config)
    translation = _translation(model)

    modules: dict[str, Weights] = defaultdict(dict)
    for key, weight in _stored(folder).items():
        if factor := _FACTOR.fullmatch(key):
            modules[factor["module"]][factor["side"]] = weight
        elif not translation.leaves_out(key):
            peft_config.check_not_trained_whole(config, key)
            _check_whole_tensor(key, weight, translation, model)

    found: dict[str, list[Factors]] = defaultdict(list)
    for module, sides in modules.items():
        if translation.leaves_out(f"{module}.weight"):  # such as a vision tower, which has no effect on text
            continue
        for name, update in _translated(f"{module}.weight", _update(module, sides, config), translation).items():
            if not isinstance(update, Update):
                raise FormatError(f"it adapts {module!r}, which is no plain matrix")
            for place, factors in _as_the_file_has_it(name, update.factors, model):
                found[place].append(factors)
    if not found:
        raise FormatError("it adapts no part of the model that reads text")
    try:
        return {name: side_by_side(parts) for name, parts in found.items()}
    except ValueError:
        raise FormatError("its factors for the parts of one matrix differ in shape") from None
