"""Spending a budget of bytes where it lowers the divergence most."""

from collections.abc import Mapping
from typing import NamedTuple

from qcandle.quant.format import GgmlDType
from qcandle.quant.formats import named

# Those that llama.cpp runs on all its devices, and that are the best of their size for some matrix.
_OF_256 = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_OF_32 = ("IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_REACH = 2.0  # bits below the mean, past which no tensor is worth trying


class Choice(NamedTuple):
    bytes: int
    cost: float


def candidates(columns: int, bits: float) -> list[GgmlDType]:
    """From the smallest up."""
    names = _OF_256 if columns % 256 == 0 else _OF_32 if columns % 32 == 0 else ()
    near = [
        dtype
        for dtype in map(named, names)
        if dtype.bits_per_weight >= min(bits - _REACH, named("Q6_K").bits_per_weight)
    ]
    return near + ([named("F16")] if not near or bits > named("Q6_K").bits_per_weight else [])


def allocate(choices: Mapping[str, Mapping[GgmlDType, Choice]], budget: int) -> dict[str, GgmlDType]:
    """Begin with the smallest types. Then, again and again, take the step that fits and gains most for each byte."""
    chosen = {name: min(own, key=own.__getitem__) for name, own in choices.items()}
    spare = budget - sum(choices[name][dtype].bytes for name, dtype in chosen.items())

    def best_step(name: str) -> tuple[float, str, GgmlDType]:
        now = choices[name][chosen[name]]
        gains = {
            dtype: (now.cost - other.cost) / (other.bytes - now.bytes)
            for dtype, other in sorted(choices[name].items(), key=lambda item: item[1])
            if 0 < other.bytes - now.bytes <= spare and other.cost < now.cost
        }
        dtype = max(gains, key=gains.__getitem__, default=chosen[name])
        return gains.get(dtype, 0), name, dtype

    steps = {name: best_step(name) for name in choices}
    while steps:
        gain, name, dtype = max(steps.values(), key=lambda step: step[0])
        if not gain:
            break
        if (growth := choices[name][dtype].bytes - choices[name][chosen[name]].bytes) <= spare:
            spare -= growth
            chosen[name] = dtype
        steps[name] = best_step(name)
    return chosen
