"""Writing safetensors one tensor at a time. The library's writer needs them all in memory at once."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path

from qcandle.storage import replacing
from qcandle.tensor.qtensor import QTensor


def save_safetensors(path: Path, tensors: Mapping[str, QTensor], notes: Mapping[str, str]) -> None:
    """The tensors are of unquantized types, whose names the two formats share."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.block_bytes)  # keeps each one aligned
    header: dict[str, object] = {"__metadata__": dict(notes)}
    offset = 0
    for name, tensor in ordered:
        header[name] = {
            "dtype": tensor.dtype.name,
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, tensor in ordered:
            file.write(tensor._bytes())
            tensor._release()
