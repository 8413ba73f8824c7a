"""What `quantize` is about to write, and what its user should know of that."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod

from qcandle.convert.recipes import FILE_TYPES, WANTING_IMPORTANCE, main_type
from qcandle.files.imatrix import Imatrix
from qcandle.quant.format import GgmlDType, Quantized
from qcandle.tensor.qtensor import QTensor

Types = Mapping[str, GgmlDType]
_NOTABLE_SHARE = 0.25
_LOOKED_UP = ("token_embd.weight", "per_layer_token_embd.weight")


def weights_in(tensors: Mapping[str, QTensor]) -> int:
    return sum(prod(tensor.shape) for tensor in tensors.values())


def bits_per_weight(tensors: Mapping[str, QTensor]) -> float:
    return 8 * sum(tensor.nbytes for tensor in tensors.values()) / max(1, weights_in(tensors))


def weights_by_type(types: Types, tensors: Mapping[str, QTensor]) -> Counter[GgmlDType]:
    counts = Counter[GgmlDType]()
    for name, dtype in types.items():
        counts[dtype] += prod(tensors[name].shape)
    return counts


def nearest_recipe(types: Types, tensors: Mapping[str, QTensor]) -> str:
    """For `general.file_type`, which has no value for a mixture of one's own: a recipe of the commonest type."""
    commonest = [dtype for dtype, _ in weights_by_type(types, tensors).most_common(1)]
    recipes = [recipe for recipe in FILE_TYPES if [main_type(recipe)] == commonest]
    return max(recipes, key=lambda recipe: recipe.endswith("_M"), default="F16")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def fallback_notices(recipe: str, wanted: Types, types: Types, tensors: Mapping[str, QTensor]) -> Iterator[str]:
    if recipe == "MXFP4_MOE" and "MXFP4" not in wanted.values():
        yield "warning: MXFP4_MOE is for experts, and this model has none; --tensor-type .=MXFP4 changes every matrix"
    if fallen := {name: dtype for name, dtype in types.items() if dtype != wanted[name]}:
        widths = " or ".join(map(str, sorted({tensors[name].shape[-1] for name in fallen})))
        changes = Counter(f"{wanted[name]} to {dtype}" for name, dtype in fallen.items())
        share = weights_by_type(fallen, tensors).total() / weights_by_type(types, tensors).total()
        listed = ", ".join(f"{count} from {change}" for change, count in changes.most_common())
        kind = "warning" if share > _NOTABLE_SHARE else "note"
        yield f"{kind}: rows of {widths} are not whole blocks, so {share:.0%} of the weights fall back: {listed}"


def importance_warnings(imatrix: Imatrix | None, types: Types) -> Iterator[str]:
    if imatrix is None:
        if wanting := sorted({dtype.name for dtype in types.values() if dtype.name in WANTING_IMPORTANCE}):
            yield f"{' and '.join(wanting)} lose much without --imatrix or --calibrate"
    else:
        yield from coverage_warnings("importance matrix", dict.fromkeys(imatrix.means, 0) | imatrix.unseen, types)


def coverage_warnings(source: str, unseen: Mapping[str, int], types: Types) -> Iterator[str]:
    """`unseen` has every tensor that the source covers."""
    rounded = [name for name, dtype in types.items() if isinstance(dtype, Quantized) and name not in _LOOKED_UP]
    if missing := [name for name in rounded if name not in unseen]:
        yield f"the {source} does not cover {_some(missing)}"
    yield from unseen_warnings({name: unseen.get(name, 0) for name in rounded})


def unseen_warnings(unseen: Mapping[str, int]) -> Iterator[str]:
    if partly := [f"{count} in {name}" for name, count in unseen.items() if count]:
        yield f"the text reached no part of some experts, so all their columns count alike: {_some(partly)}"
