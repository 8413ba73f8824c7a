"""A file's tensors in the one form that the graphs ask for. What must be made anew is made when it is placed."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from qcandle.errors import FormatError
from qcandle.files.ollama import VISION_PREFIXES
from qcandle.models.config import Config
from qcandle.quant.formats import named
from qcandle.quant.formats.plain import Plain
from qcandle.tensor.qtensor import Deferred, QTensor, from_array

# llama.cpp writes a matrix of one row as a vector.
_MAY_HAVE_ONE_ROW = ".ffn_gate_inp_shexp.weight", "token_types.weight", "cls.output.weight"
_BY_HEAD = ".attn_k_b.weight", ".attn_v_b.weight"
_FOR_AN_FP8_CACHE = ".attn_k.k_scale", ".attn_v.v_scale"
_ONE_EXPERT = re.compile(r"(?P<matrix>.*\.ffn_(gate|up|down))\.(?P<expert>0|[1-9]\d{0,5})\.weight")


def runnable_tensors(stored: Mapping[str, QTensor], config: Config) -> dict[str, QTensor]:
    needed = (name for name in stored if not (name.startswith(VISION_PREFIXES) or name.endswith(_FOR_AN_FP8_CACHE)))
    tensors = {name: _runnable(stored[name]) for name in needed}
    for name, tensor in list(tensors.items()):
        if name.endswith(_MAY_HAVE_ONE_ROW) and len(tensor.shape) == 1:
            tensors[name] = tensor[None]
        if ".ffn_gate_up_exps." in name and name.replace("gate_up", "gate") not in tensors:
            del tensors[name]
            for index, part in enumerate(("gate", "up")):
                tensors[name.replace("gate_up", part)] = _half(tensor, index) if len(tensor.shape) == 3 else tensor
        if name.endswith(_BY_HEAD) and len(tensor.shape) == 2 and config.heads.query == 1:
            tensors[name] = tensor[None]
        if name.endswith(".exp_probs_b.bias") and len(tensor.shape) > 1:  # ERNIE's is one row
            tensors[name] = _as_vector(tensor)
        if config.scan and name.endswith((".ssm_a", ".ssm_d", ".ssm_norm.weight")):
            tensors[name] = _as_vector(tensor)
        if name.endswith(".attn_kv_b.weight"):
            _split_by_head(tensors, name, config.heads.query)
    return _with_stacked_experts(tensors)


def names_when_run(name: str) -> list[str]:
    """Of a stored matrix whose rows are kept as they are."""
    return [name.replace("gate_up", part) for part in ("gate", "up")] if ".ffn_gate_up_exps." in name else [name]


def _as_vector(tensor: QTensor) -> QTensor:
    return Deferred(named("F32"), (prod(tensor.shape),), lambda: from_array(tensor.dequantize().ravel()))


def _split_by_head(tensors: dict[str, QTensor], name: str, heads: int) -> None:
    """Older files of latent attention have one matrix: each head's rows for its key, and then those for its value."""
    for_keys, for_values, output = (name.replace("kv_b", part) for part in ("k_b", "v_b", "output"))
    both = tensors[name]
    if for_keys in tensors and len(tensors[for_keys].shape) == 3:
        del tensors[name]
    elif output in tensors and len(both.shape) == 2 and len(both) % heads == 0:
        del tensors[name]
        columns = both.shape[1]
        by_head = QTensor(both.data, both.dtype, (heads, len(both) // heads, columns))
        value_size = min(tensors[output].shape[-1] // heads, by_head.shape[1])
        key_size = by_head.shape[1] - value_size

        def transposed() -> QTensor:
            """Blocks cannot be transposed, and new ones would round the weights again."""
            return from_array(np.ascontiguousarray(by_head[:, :key_size].dequantize().swapaxes(1, 2)))

        tensors[for_keys] = Deferred(named("F32"), (heads, columns, key_size), transposed, both._release)
        values_shape = heads, value_size, columns
        tensors[for_values] = Deferred(both.dtype, values_shape, lambda: by_head[:, key_size:], both._release)


def _half(tensor: QTensor, index: int) -> QTensor:
    """Of each expert's rows."""
    experts, rows, columns = tensor.shape
    chosen = slice(None, rows // 2) if index == 0 else slice(rows // 2, None)
    shape = experts, len(range(rows)[chosen]), columns
    return Deferred(tensor.dtype, shape, lambda: tensor[:, chosen], tensor._release)


def _runnable(tensor: QTensor) -> QTensor:
    """Integers and float64 run as float32."""
    if not isinstance(tensor.dtype, Plain):
        return tensor
    return Deferred(named("F32"), tensor.shape, lambda: from_array(tensor.dequantize()), tensor._release)


def _with_stacked_experts(tensors: dict[str, QTensor]) -> dict[str, QTensor]:
    """Old files have `ffn_up.0`, `ffn_up.1` and so on, in place of one `ffn_up_exps`."""
    experts: dict[str, dict[int, str]] = defaultdict(dict)
    for name in tensors:
        if (found := _ONE_EXPERT.fullmatch(name)) and f"{found['matrix']}_exps.weight" not in tensors:
            experts[found["matrix"]][int(found["expert"])] = name
    for matrix, names in experts.items():
        if missing := set(range(len(names))) - names.keys():
            raise FormatError(f"the file has no tensor '{matrix}.{min(missing)}.weight'")
        parts = [tensors.pop(names[expert]) for expert in range(len(names))]
        if any(part.shape != parts[0].shape for part in parts):
            raise FormatError(f"the experts of {matrix!r} differ in shape")
        dtype = parts[0].dtype if all(part.dtype == parts[0].dtype for part in parts) else named("F32")
        shape = len(parts), *parts[0].shape
        tensors[f"{matrix}_exps.weight"] = Deferred(dtype, shape, partial(_stacked, parts, dtype, shape))
    return tensors


def _stacked(parts: list[QTensor], dtype: Any, shape: tuple[int, ...]) -> QTensor:
    data = np.stack([part.data if part.dtype == dtype else from_array(part.dequantize()).data for part in parts])
    for part in parts:
        part._release()
    return QTensor(data, dtype, shape)
