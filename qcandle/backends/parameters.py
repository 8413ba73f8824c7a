"""Handing a graph's parameters to a device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from qcandle.backends.interface import Settings
from qcandle.graph.values import Parameter

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor


def each_parameter(
    parameters: Iterable[Parameter], tensors: Mapping[str, QTensor], settings: Settings
) -> Iterator[tuple[Parameter, Any]]:
    """Each with its rows: a `QTensor`, or for a vector a float32 array.

    Unless the settings say `mmap`, the caller must copy a `QTensor`, since the file's pages then go back.
    """
    by_name = defaultdict(list)
    for parameter in dict.fromkeys(parameters):
        by_name[parameter.name].append(parameter)
    done = 0
    total = sum(tensors[name].nbytes for name in by_name)
    for name, parts in by_name.items():
        tensor = tensors[name]._present()
        whole = tensor.dequantize(threads=1) if len(tensor.shape) == 1 else tensor
        for part in parts:
            yield part, whole if part.rows is None else whole[part.rows]
        if not settings.mmap:
            tensors[name]._release()
        done += tensor.nbytes
        settings.progress("load", done, total)
