"""GGUF of any version and legacy GGML, packed by hand."""

import struct

import gguf
import numpy as np

from support import talker, tiny

U8, I16, U32, F32, BOOL, STRING, ARRAY, U64, F64 = 0, 3, 4, 6, 7, 8, 9, 10, 12
_CODES = {U8: "B", I16: "h", U32: "I", F32: "f", BOOL: "?", U64: "Q", F64: "d"}


def gguf_bytes(keys=(), tensors=(), version=3, alignment=32):
    """keys: (name, type, value), an array's value being (type, values); tensors: (name, shape, type id, bytes)."""
    count = "I" if version == 1 else "Q"

    def value(kind, x):
        if kind == STRING:
            raw = x.encode() if isinstance(x, str) else x
            return struct.pack(f"<{count}", len(raw)) + raw
        if kind == ARRAY:
            return struct.pack(f"<I{count}", x[0], len(x[1])) + b"".join(value(x[0], item) for item in x[1])
        return struct.pack(f"<{_CODES[kind]}", x)

    header, data = b"GGUF" + struct.pack(f"<I2{count}", version, len(tensors), len(keys)), b""
    for name, kind, x in keys:
        header += value(STRING, name) + struct.pack("<I", kind) + value(kind, x)
    for name, shape, type_id, raw in tensors:
        header += value(STRING, name) + struct.pack(
            f"<I{len(shape)}{count}IQ", len(shape), *shape[::-1], type_id, len(data)
        )
        data += raw + bytes(-len(raw) % alignment)
    return header + bytes(-len(header) % alignment) + data


KEYS = [
    ("general.architecture", STRING, "llama"),
    ("a.byte", U8, 7),
    ("a.short", I16, -3),
    ("a.long", U64, 1 << 40),
    ("a.double", F64, 0.1),
    ("a.float", F32, 0.5),
    ("a.flag", BOOL, True),
    ("a.empty", ARRAY, (I16, [])),
    ("a.nested", ARRAY, (ARRAY, [(U8, [1, 2]), (STRING, ["x"]), (F64, [])])),
    ("a.tokens", ARRAY, (STRING, ["é", b"\xff\xfe", ""])),
]
MATRIX = np.arange(192, dtype=np.float32).reshape(3, 64)
TENSORS = [
    ("vector", (5,), 0, MATRIX[0, :5].tobytes()),
    ("blocks", (3, 64), 8, gguf.quantize(MATRIX, gguf.GGMLQuantizationType.Q8_0).tobytes()),
    ("halves", (3, 64), 1, MATRIX.astype(np.float16).tobytes()),
]

_LEGACY_NAMES = {"token_embd": "tok_embeddings", "output_norm": "norm", "blk": "layers", "attn_norm": "attention_norm"}
_LEGACY_NAMES |= {f"attn_{p}": f"attention.w{p[0]}" for p in ("q", "k", "v", "output")}
_LEGACY_NAMES |= {f"ffn_{p}": f"feed_forward.w{n}" for n, p in enumerate(("gate", "down", "up"), 1)}


def legacy_contents(width=96):
    keys = talker.sentence_piece_keys()
    size = {
        "attention.key_length": width // 6,
        "attention.value_length": width // 6,
        "attention.layer_norm_rms_epsilon": 5e-6,
    }
    metadata, tensors = tiny.contents(
        "llama", embedding_length=width, feed_forward_length=width // 3 * 4, vocab_size=269, **size
    )
    return metadata | keys, tensors


def ggml_bytes(magic, version, matrices="F16", width=96):
    metadata, tensors = legacy_contents(width)
    out = (
        magic.encode()[::-1]
        + (struct.pack("<I", version) if version else b"")
        + struct.pack("<7I", 269, width, 256, 6, 2, 16, 7)
    )
    for token, text in enumerate(metadata["tokenizer.ggml.tokens"]):
        raw = b"" if token < 3 else bytes([token - 3]) if token < 259 else text.replace("▁", " ").encode()
        out += struct.pack("<I", len(raw)) + raw + (struct.pack("<f", -token) if version else b"")
    for name, array in tensors.items():
        kind = gguf.GGMLQuantizationType[matrices if array.ndim == 2 else "F32"]
        data, old = (
            gguf.quantize(array, kind).tobytes(),
            ".".join(_LEGACY_NAMES.get(part, part) for part in name.split(".")).encode(),
        )
        if kind.name in ("Q4_0", "Q8_0") and version < 3:  # two more bytes in each block's scale
            data += bytes(array.size // 16)
        out += struct.pack(f"<{3 + array.ndim}I", array.ndim, len(old), kind, *array.shape[::-1]) + old
        out += bytes(-len(out) % 32 if magic == "ggjt" else 0) + data
    return out
