"""A model's graph cut between its layers, and the pass that brings out what each matrix is multiplied with."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.program import CpuProgram
from qcandle.backends.interface import Program, Reading, Settings
from qcandle.files.model_file import ModelFile
from qcandle.graph.operations import Embed, ExpertLinear, Given, HeadLinear, Linear, Route
from qcandle.graph.values import Parameter, Value, depth_first, ordered
from qcandle.progress import silent
from qcandle.runtime.adapting import adapted, names_in
from qcandle.runtime.context import CHUNK
from qcandle.tensor.qtensor import QTensor, from_array

Rows = NDArray[np.float32]


class Tap(NamedTuple):
    """The input that some tensors share. Each has so many `matrices`: one, or one for each expert or head."""

    x: Value
    routes: Route | None
    matrices: int


def _tap(value: Value) -> tuple[Tap, str] | None:
    match value:
        case Linear(x, weight):
            return Tap(x, None, 1), weight.name
        case HeadLinear(x, weight):
            return Tap(x, None, weight.shape[0]), weight.name
        case ExpertLinear(x, routes, weight):
            return Tap(x, routes, weight.shape[0]), weight.name
    return None


def _experts_of(tap: Tap, tensors: dict[str, QTensor]) -> Value:
    """A device sorts rows by expert as it likes. A product of zeros, biased by each expert's number, tells how."""
    assert tap.routes
    zeros = Parameter(f"zeros of {tap.matrices} by {tap.x.width}", (tap.matrices, 1, tap.x.width))
    numbers = Parameter(f"numbers to {tap.matrices}", (tap.matrices, 1))
    tensors[zeros.name] = from_array(np.zeros(zeros.shape, np.float32))
    tensors[numbers.name] = from_array(np.arange(tap.matrices, dtype=np.float32)[:, None])
    return ExpertLinear(tap.x, tap.routes, zeros, bias=numbers)


class Part:
    """The embedding, a layer or the head. It reads the ids, and the outputs of the earlier parts in `needs`."""

    def __init__(self, cuts: Sequence[Value], index: int, tensors: Mapping[str, QTensor], threads: int) -> None:
        earlier = {cut: number for number, cut in enumerate(cuts[:index])}
        own = depth_first([cuts[index]], lambda value: () if value in earlier else value.inputs)
        self.index = index
        self.needs = sorted(earlier[value] for value in own if value in earlier)
        new: dict[Value, Value] = {cuts[need]: Given(place, cuts[need].width) for place, need in enumerate(self.needs)}
        for value in own:
            new[value] = new.get(value) or value.with_inputs(new.__getitem__)
        self.output = new[cuts[index]]
        order = ordered([self.output])
        self.tables = list(dict.fromkeys(value.table.name for value in order if isinstance(value, Embed)))
        self.taps: dict[str, Tap] = {name: tap for tap, name in filter(None, map(_tap, order))}
        self._tensors = {name: tensors[name] for name in names_in([self.output])}
        self._threads = threads

    def program(self, outputs: Sequence[Value], changed: Mapping[str, QTensor] | None = None) -> Program:
        """Laying the weights out anew pays only for those that are read often, and a table's are not."""
        settings = Settings(self._threads, mmap=bool(changed or self.tables), progress=silent)
        return CpuProgram({"outputs": outputs}, {**self._tensors, **(changed or {})}, settings)

    def tapped(self, taps: Sequence[Tap], *, has_output: bool) -> Program:
        """Its outputs are the part's own, the taps' inputs, and for experts the number of each row's."""
        numbers = [_experts_of(tap, self._tensors) for tap in taps if tap.routes]
        return self.program([*([self.output] if has_output else []), *(tap.x for tap in taps), *numbers])

    def release(self) -> None:
        for tensor in self._tensors.values():
            tensor._release()


def run(program: Program, ids: Sequence[int], given: Sequence[Rows], *, is_causal: bool) -> Iterator[list[Rows]]:
    """The outputs for one text, a step at a time. An encoder must see all of it at once."""
    cache = program.new_cache()
    step = CHUNK if is_causal else len(ids)
    for start in range(0, len(ids), step):
        some = ids[start : start + step]
        rows = [whole[start : start + step] for whole in given]
        yield program.run([Reading(cache, start, some, len(some), len(ids), given=rows)], "outputs")


class CutModel:
    def __init__(self, file: ModelFile, threads: int) -> None:
        network, self.tensors, _, _ = adapted(file.metadata, file.tensors, [])
        self.config = network.config
        self.vocabulary_size = network.vocabulary_size
        self.predicts = "logits" in network.results
        cuts = [*network.layer_inputs, *network.results["embeddings"], *network.results.get("logits", [])]
        self.parts = [Part(cuts, index, self.tensors, threads) for index in range(len(cuts))]
        self.threads = threads

    def needed_after(self, part: Part) -> set[int]:
        return {need for later in self.parts[part.index + 1 :] for need in later.needs}

    def first_taps(self, part: Part) -> dict[str, Tap]:
        """Where layers share keys, as in Gemma 4, the later parts compute them again."""
        earlier = {name for other in self.parts[: part.index] for name in other.taps}
        return {name: tap for name, tap in part.taps.items() if name not in earlier}
