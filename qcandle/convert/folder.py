"""A model in transformers' layout, presented as a GGUF file would be."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (safetensors hands BF16 to NumPy only once this is imported)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from qcandle.convert import hyperparameters
from qcandle.convert.hub import WEIGHTS, WEIGHTS_INDEX
from qcandle.convert.vocabularies import vocabulary_metadata
from qcandle.errors import FormatError, MissingError, QcandleError, access_error
from qcandle.files.model_file import ModelFile
from qcandle.quant.formats import named
from qcandle.tensor.qtensor import Deferred, QTensor, from_array

_DERIVED = r"rotary_emb\.inv_freq|\.attn\.(masked_)?bias$"  # buffers that old checkpoints saved beside the weights
_TRANSPOSED = r"\.(c_attn|c_proj|c_fc)\.weight"  # GPT-2 stores (columns, rows)

Change = Callable[[NDArray[Any]], NDArray[Any]]


def _json(folder: Path, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads((folder / name).read_bytes())) if (folder / name).exists() else {}
    except ValueError as error:
        raise FormatError(f"{folder / name} is not valid JSON: {error}") from None


def _adjacent_pairs(head_size: int, weights: NDArray[Any]) -> NDArray[Any]:
    """transformers rotates a head's two halves together; a GGUF Llama rotates neighbouring rows."""
    return weights.reshape(-1, 2, head_size // 2, *weights.shape[1:]).swapaxes(1, 2).reshape(weights.shape)


def _load(path: Path, key: str, change: Change) -> QTensor:
    with safe_open(path, "np") as file:
        weights = change(file.get_tensor(key))
    return from_array(weights.astype(np.float32) if weights.ndim == 1 else weights)


def _tensors(folder: Path, metadata: dict[str, Any]) -> dict[str, QTensor]:
    architecture = metadata["general.architecture"]
    tensors = dict[str, QTensor]()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], metadata[f"{architecture}.block_count"])
    for shard in sorted(set(_json(folder, WEIGHTS_INDEX).get("weight_map", {"": WEIGHTS}).values())):
        with safe_open(folder / shard, "np") as file:
            parts = {key: file.get_slice(key) for key in file.keys() if not re.search(_DERIVED, key)}  # noqa: SIM118
            for key, part in parts.items():
                name = names.get_name(key, try_suffixes=(".weight", ".bias"))
                shape = part.get_shape()
                dtype = part.get_dtype()
                if name is None or dtype not in ("F32", "F16", "BF16"):
                    raise FormatError(f"cannot convert the {dtype} tensor {key!r}: only unquantized checkpoints can be")
                change: Change = np.asarray
                if architecture == "llama" and re.search(r"attn_[qk]\.", name):
                    size = metadata["llama.attention.key_length"]
                    if size % 2 or shape[0] % size:
                        raise FormatError(f"tensor {key!r} does not hold whole heads of {size}")
                    change = partial(_adjacent_pairs, size)
                elif re.search(_TRANSPOSED, key):
                    change = np.transpose
                    shape = shape[::-1]
                load = partial(_load, folder / shard, key, change)
                tensors[name] = Deferred(named("F32" if len(shape) == 1 else dtype), tuple(shape), load)
    return tensors


def open_folder(folder: Path) -> ModelFile:
    try:
        config = _json(folder, "config.json")
        if not config:
            raise MissingError(f"{folder} has no config.json")
        metadata, extra_tensors = hyperparameters.translate(config, _json(folder, "generation_config.json"))
        tensors = _tensors(folder, metadata) | {name: from_array(array) for name, array in extra_tensors.items()}
        settings = [_json(folder, name) for name in ("special_tokens_map.json", "tokenizer_config.json")]
        ends = _json(folder, "generation_config.json").get("eos_token_id")
        size = tensors["token_embd.weight"].shape[0]
        return ModelFile(metadata | vocabulary_metadata(folder, size, config, settings[0] | settings[1], ends), tensors)
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("read", folder, error) from None
    except KeyError as error:
        raise FormatError(f"cannot convert {folder}: it has no {error}") from None
    except (SafetensorError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise FormatError(f"cannot convert {folder}: a file is truncated or damaged: {error}") from None
