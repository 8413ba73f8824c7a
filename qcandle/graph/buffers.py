"""The passes that put values in an order, and let them share memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

from qcandle.graph.values import Value, depth_first, ordered

Stage: TypeAlias = tuple[Value, ...]  # values that do not depend on one another, and are computed at once


def in_stages(outputs: Sequence[Value], companions: Callable[[Value], Hashable] = lambda value: value) -> list[Stage]:
    """An order to compute in. Values for which `companions` gives the same key share a stage."""
    members = defaultdict(list)
    for value in ordered(outputs):
        members[companions(value)].append(value)
    stage_of = {value: stage for stage in map(tuple, members.values()) for value in stage}

    def earlier(stage: Stage) -> list[Stage]:
        return [stage_of[read] for value in stage for read in value.inputs]

    return depth_first([stage_of[output] for output in outputs], earlier)


def last_reads(stages: Sequence[Stage], outputs: Iterable[Value]) -> list[list[Value]]:
    """For each stage, the values that are not needed after it."""
    needed = set(outputs)
    dying: list[list[Value]] = []
    for stage in reversed(stages):
        reads = dict.fromkeys(read for value in stage for read in value.inputs)
        dying.append([read for read in reads if read not in needed])
        needed.update(reads)
    return dying[::-1]


def shared_buffers(
    stages: Sequence[Stage],
    outputs: Iterable[Value],
    kind: Callable[[Value], Hashable],
    overwritable: Callable[[Value], Value | None],
) -> dict[Value, Value]:
    """For each value, the first value to use its buffer. Only values of one `kind` share one.

    A buffer is free after its last read, or during it if the reader names that input as `overwritable`.
    """
    owner: dict[Value, Value] = {}
    free: dict[Hashable, list[Value]] = defaultdict(list)  # the last to be freed is the likeliest to be in cache
    for stage, dying in zip(stages, last_reads(stages, outputs), strict=True):
        reads = [read for value in stage for read in value.inputs]
        for value in stage:
            old = overwritable(value)
            if old is not None and old in dying and reads.count(old) == 1 and kind(old) == kind(value):
                dying.remove(old)
                owner[value] = owner[old]
            else:
                spare = free[kind(value)]
                owner[value] = spare.pop() if spare else value
        for value in dying:
            free[kind(value)].append(owner[value])
    return owner
