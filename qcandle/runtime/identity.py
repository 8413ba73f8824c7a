"""What a cache depends on beside its tokens, in a form that is the same on every machine."""

import hashlib
import json
from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Annotated, Any

import numpy as np

from qcandle.backends.cpu.plan import run_once
from qcandle.backends.interface import Settings
from qcandle.kernels.arguments import Array
from qcandle.kernels.control import Variable, loop
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import total
from qcandle.kernels.memory import span
from qcandle.kernels.vector import Vec, constant
from qcandle.tensor.qtensor import Deferred, QTensor

_BLOCK = 8192  # bytes
_BLOCKS_IN_UNIT = 8
_LANES = 16

_Words = Annotated[Any, Array(np.uint32, 2)]


@kernel
def _condense(unit: Vec, /, blocks: _Words, key: _Words, out: Annotated[Any, Array(np.uint64, 1)]) -> None:
    """UMAC's hash NH: add a key to the words, multiply them in pairs, and sum. It keeps up with memory."""
    for block in loop(unit * _BLOCKS_IN_UNIT, (unit + 1) * _BLOCKS_IN_UNIT):
        sums = Variable(constant(0, np.uint64, _LANES // 2))
        for word in loop(0, blocks.shape[1], _LANES):
            blocks[block].prefetch(4 * word + 2048, level=2)
            pairs = (blocks[block, span(word, _LANES)] + key[0, span(word, _LANES)]).view(np.uint64)
            sums.value += (pairs & 0xFFFFFFFF) * (pairs >> 32)
        out[block] = total(sums.value)


@cache
def _key() -> Any:
    return np.frombuffer(hashlib.shake_128().digest(_BLOCK), np.uint32)[None]


def tensor_digest(tensor: QTensor, threads: int) -> str:
    """Of every byte. SHA-256 alone would take longer than the rest of loading, so it sees most of them condensed."""
    data = tensor.data.ravel()
    units = data.size // (_BLOCK * _BLOCKS_IN_UNIT)
    condensed = np.empty(units * _BLOCKS_IN_UNIT, np.uint64)
    whole = len(condensed) * _BLOCK
    if units:
        blocks = data[:whole].view(np.uint32).reshape(len(condensed), -1)
        run_once(_condense(blocks, _key(), condensed), units, threads, cost=whole)
    digest = hashlib.sha256(f"{tensor.dtype} {tensor.shape}".encode())
    digest.update(condensed.data)
    digest.update(data[whole:].data)
    return digest.hexdigest()


class Weights:
    """The digest of some tensors. Each is taken as the device reads it, since the file may change or go afterwards."""

    def __init__(self, tensors: Mapping[str, QTensor], settings: Settings) -> None:
        self._threads = settings.threads
        self._unread = dict(tensors)
        self._digests: dict[str, str] = {}

    def watched(self) -> dict[str, QTensor]:
        """To give to the device. One of an unknown type is left for it to refuse."""
        unread = [(name, tensor) for name, tensor in self._unread.items() if not isinstance(tensor.dtype, int)]
        return {name: Deferred(t.dtype, t.shape, partial(self._read, name, t), t._release) for name, t in unread}

    def _read(self, name: str, tensor: QTensor) -> QTensor:
        present = tensor._present()
        if name in self._unread:
            self._digests[name] = tensor_digest(present, self._threads)
            self._unread.pop(name, None)
        return present

    def digest(self) -> str:
        for name, tensor in list(self._unread.items()):
            self._read(name, tensor)
        return hashlib.sha256(json.dumps(self._digests, sort_keys=True).encode()).hexdigest()


class Identity:
    def __init__(
        self,
        metadata: Mapping[str, Any],
        tensors: Mapping[str, QTensor],
        changes: Mapping[str, QTensor],
        used: Collection[str],
        settings: Settings,
    ) -> None:
        """`changes` are the adapters'. Vectors count even if not `used`, since a graph may hold their values."""
        prefixes = "general.architecture", f"{metadata['general.architecture']}."
        self._keys = {key: value for key, value in metadata.items() if key.startswith(prefixes)}
        counted = {name: tensor for name, tensor in tensors.items() if name in used or len(tensor.shape) == 1}
        self.weights = Weights(counted, settings)
        self._adapters = Weights(changes, settings).digest() if changes else "none"

    def described(self) -> dict[str, str]:
        keys = {key: json.dumps(value, default=str) for key, value in self._keys.items()}
        return {**keys, "weights": self.weights.digest(), "adapters": self._adapters}
