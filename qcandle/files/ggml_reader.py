"""The Llama files that came before GGUF: `ggml`, `ggmf` and `ggjt`. They are presented with GGUF's names."""

import re
from math import prod
from typing import Any

from qcandle.files.source import Source, StoredTensor, UnreadableTensor
from qcandle.integers import round_up
from qcandle.quant.formats import BY_ID
from qcandle.tensor.qtensor import QTensor

MAGICS = {b"lmgg": "ggml", b"fmgg": "ggmf", b"tjgg": "ggjt"}
_VERSIONS = {"ggml": (0,), "ggmf": (1,), "ggjt": (1, 2, 3)}

# type id: (name, weights in a block, bytes in it, the first ggjt version with today's layout)
_OLD_LAYOUTS = {
    2: ("Q4_0", 32, 20, 3),
    3: ("Q4_1", 32, 24, 3),
    4: ("Q4_2", 16, 10, 4),
    5: ("Q4_3", 16, 12, 4),
    6: ("Q5_0", 32, 22, 2),
    7: ("Q5_1", 32, 24, 2),
    8: ("Q8_0", 32, 36, 3),
}
_NAMES = {
    "tok_embeddings": "token_embd",
    "norm": "output_norm",
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
_UNKNOWN, _CONTROL, _BYTE = 2, 3, 6  # GGUF's token types


def read_ggml(source: Source) -> tuple[dict[str, Any], dict[str, QTensor]]:
    container = MAGICS[source.take(4)]
    version = 0 if container == "ggml" else source.number("I")
    if version not in _VERSIONS[container]:
        raise source.error(f"is {container} version {version}, which qcandle does not know")
    vocabulary_size, width, _, heads, layers, _, file_type = source.unpack("7I")
    if not heads or not width or width % heads:
        raise source.error("is a GGML file, but no Llama: its header has another layout")
    vocabulary = _vocabulary(source, vocabulary_size, has_scores=container != "ggml")
    tensors = _tensors(source, container, version)
    if vocabulary_size and not tensors:
        source.require(source.size + 1)

    def rows(name: str) -> int:
        if name not in tensors:
            raise source.error(f"is truncated, or no Llama: it has no tensor {name!r}")
        return tensors[name].shape[0]

    for name in ("token_embd.weight", "output.weight", "output_norm.weight"):
        rows(name)
    if len(tensors) < 3 + 9 * layers:
        raise source.error(f"is truncated: it should have {3 + 9 * layers} tensors, and has {len(tensors)}")
    return {
        "general.architecture": "llama",
        "general.file_type": file_type,
        "llama.block_count": layers,
        "llama.embedding_length": width,
        "llama.feed_forward_length": rows("blk.0.ffn_up.weight"),
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": rows("blk.0.attn_k.weight") // (width // heads),
        "llama.rope.dimension_count": width // heads,  # some converters wrote a wrong one in the header
        # The file has neither of these two. They are what llama.cpp assumes when it upgrades such a file.
        "llama.context_length": 2048,
        "llama.attention.layer_norm_rms_epsilon": 5e-6,
        **vocabulary,
    }, tensors


def _vocabulary(source: Source, size: int, has_scores: bool) -> dict[str, Any]:
    source.require(source.position + 4 * size)
    tokens = []
    scores = []
    types = []
    for token in range(size):
        (text,) = source.strings(1, "I")
        scores.append(source.number("f") if has_scores else -float(token))
        if token < 3:
            text = ("<unk>", "<s>", "</s>")[token]
            kind = _CONTROL if token else _UNKNOWN
        elif token < 259 and len(text) == 1:
            text = f"<0x{token - 3:02X}>"
            kind = _BYTE
        else:
            text, kind = text.replace(" ", "▁") or f"<unused{token}>", 1 if text else _CONTROL
        tokens.append(text)
        types.append(kind)
    named = {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types}
    named |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # type: ignore[dict-item]
    return {f"tokenizer.ggml.{key}": value for key, value in named.items()}


def _gguf_name(name: str) -> str:
    parts = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*)\.weight", name)
    if not parts:
        return name
    return f"{f'blk.{parts[1]}.' if parts[1] else ''}{_NAMES.get(parts[2], parts[2])}.weight"


def _tensors(source: Source, container: str, version: int) -> dict[str, QTensor]:
    tensors: dict[str, QTensor] = {}
    while source.position < source.size:
        rank, name_length, type_id = source.unpack("3I")
        shape = source.shape(f"number {len(tensors)}", rank, "I")
        name = _gguf_name(source.take(name_length).decode("utf-8", "surrogateescape"))
        if name in tensors:
            raise source.damaged(f"the tensor {name[:80]!r} is there twice")
        start = round_up(source.position, 32) if container == "ggjt" else source.position
        old_name, block_size, block_bytes, current_since = _OLD_LAYOUTS.get(type_id, ("", 1, 0, 0))
        is_outdated = version < current_since
        if not is_outdated and type_id not in BY_ID:  # its size is unknown, so nothing after it can be found
            raise source.error(f"has the tensor {name[:80]!r} of type {type_id}, which qcandle does not know")
        size = prod(shape) // block_size * block_bytes if is_outdated else source.tensor_bytes(name, type_id, shape)
        source.require(start + size)
        source.position = start + size
        if is_outdated:
            problem = f"tensor {name!r} is {old_name} in a layout from before ggjt v3; quantize the F16 model again"
            tensors[name] = UnreadableTensor(problem, type_id, shape, None)
        else:
            tensors[name] = StoredTensor(source, start, size, type_id, shape)
    return tensors
