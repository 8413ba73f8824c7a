"""A model in transformers' layout, presented as a GGUF file would be."""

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

from qcandle.convert import hyperparameters, layout
from qcandle.convert.settings import Settings
from qcandle.convert.vocabularies import vocabulary_metadata
from qcandle.errors import FormatError, MissingError, QcandleError, access_error
from qcandle.files.model_file import ModelFile
from qcandle.quant.formats import named
from qcandle.tensor.qtensor import Deferred, QTensor, from_array

_DERIVED = r"rotary_emb\.inv_freq|\.attn\.(masked_)?bias$"  # buffers that old checkpoints saved beside the weights
_ROTATED = r"\.([qk]_proj|w[qk])\."
_TRANSPOSED = r"\.(c_attn|c_proj|c_fc)\.weight"  # GPT-2 stores (columns, rows)

Change = Callable[[NDArray[Any]], NDArray[Any]]


def _adjacent_pairs(head_size: int, weights: NDArray[Any]) -> NDArray[Any]:
    """transformers rotates a head's two halves together; a GGUF Llama rotates neighbouring rows."""
    return weights.reshape(-1, 2, head_size // 2, *weights.shape[1:]).swapaxes(1, 2).reshape(weights.shape)


def _load(path: Path, key: str, change: Change) -> QTensor:
    with safe_open(path, "np") as file:
        weights = change(file.get_tensor(key))
    return from_array(weights.astype(np.float32) if weights.ndim == 1 else weights)


def _scaled_queries(factor: float, weights: NDArray[Any]) -> NDArray[np.float32]:
    """Of GPT-2's fused queries, keys and values."""
    scaled = weights.T.astype(np.float32)
    scaled[: len(scaled) // 3] *= factor
    return scaled


def _tensor(path: Path, key: str, part: Any, config: Settings, metadata: dict[str, Any]) -> QTensor:
    shape = tuple(part.get_shape())
    dtype = part.get_dtype()
    if dtype not in ("F32", "F16", "BF16"):
        raise FormatError(f"cannot convert the {dtype} tensor {key!r}: only unquantized checkpoints can be")
    change: Change = np.asarray
    if metadata["general.architecture"] == "llama" and re.search(_ROTATED, key):
        size = metadata["llama.attention.key_length"]
        if shape[0] % size:
            raise FormatError(f"tensor {key!r} does not hold whole heads of {size}")
        change = partial(_adjacent_pairs, size)
    elif re.search(_TRANSPOSED, key):
        change = np.transpose
        shape = shape[::-1]
    fused = re.search(r"(\d+)\.attn\.c_attn\.", key)
    if fused and (factor := hyperparameters.gpt2_query_factor(config, int(fused[1]))) != 1:
        change = partial(_scaled_queries, factor)
        dtype = "F32"
    return Deferred(named("F32" if len(shape) == 1 else dtype), shape, partial(_load, path, key, change))


def _tensors(folder: Path, config: Settings, metadata: dict[str, Any]) -> dict[str, QTensor]:
    architecture = metadata["general.architecture"]
    tensors = dict[str, QTensor]()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], metadata[f"{architecture}.block_count"])
    for shard in layout.weight_files(folder):
        if not (folder / shard).exists():
            raise MissingError(f"{folder} has no {shard}")
        with safe_open(folder / shard, "np") as file:
            for key in file.keys():  # noqa: SIM118
                if re.search(_DERIVED, key):
                    continue
                name = names.get_name(key, try_suffixes=(".weight", ".bias"))
                if name is None:
                    raise FormatError(f"tensor {key!r} has no place in the model that {layout.CONFIG} describes")
                tensors[name] = _tensor(folder / shard, key, file.get_slice(key), config, metadata)
    return tensors


def _with_both_ends(tensors: dict[str, QTensor], config: Settings) -> dict[str, QTensor]:
    """GGUF ties the head to the embeddings by leaving it out. A tied checkpoint may have kept either one."""
    if not config.get("tie_word_embeddings", bool, config.values["model_type"] == "gpt2"):
        if "output.weight" not in tensors:
            raise FormatError(
                f"the checkpoint has no lm_head.weight, and {layout.CONFIG} lacks tie_word_embeddings: true"
            )
    elif "token_embd.weight" not in tensors:
        tensors = {"token_embd.weight" if name == "output.weight" else name: t for name, t in tensors.items()}
    if "token_embd.weight" not in tensors:
        raise FormatError("the checkpoint has no token embeddings")
    return tensors


def _check_biases(tensors: dict[str, QTensor], config: Settings) -> None:
    """transformers would leave them out, and qcandle would not."""
    if config.values["model_type"] in ("qwen2", "gpt2"):  # which have no such settings
        return
    for key, name in {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}.items():
        if name in tensors and not config.get(key, bool, True):
            raise config.refusal(key, "but the checkpoint has such biases")


def open_folder(folder: Path) -> ModelFile:
    try:
        if not (folder / layout.CONFIG).exists():
            raise MissingError(f"{folder} has no {layout.CONFIG}")
        config = Settings.read(folder / layout.CONFIG)
        generation = Settings.read(folder / "generation_config.json")
        metadata, extra_tensors = hyperparameters.translate(config)
        tensors = _with_both_ends(_tensors(folder, config, metadata), config)
        _check_biases(tensors, config)
        tensors |= {name: from_array(array) for name, array in extra_tensors.items()}
        metadata |= hyperparameters.sampling_defaults(generation)
        metadata |= vocabulary_metadata(folder, tensors["token_embd.weight"].shape[0], config, generation)
        return ModelFile(metadata, tensors)
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("read", folder, error) from None
    except KeyError as error:
        raise FormatError(f"cannot convert {folder}: it has no {error}") from None
    except (SafetensorError, TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        raise FormatError(f"cannot convert {folder}: a file is truncated or damaged: {error}") from None
