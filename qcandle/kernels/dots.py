"""Dot products of bytes, which are most of a model's arithmetic, in each instruction set."""

from collections.abc import Sequence

import numpy as np

from qcandle.kernels import ir, target
from qcandle.kernels.maths import by_register
from qcandle.kernels.memory import Int, View, span
from qcandle.kernels.packed import x86
from qcandle.kernels.vector import Vec, broadcast, call, concatenate, constant, emit, where


def pinned(x: Vec) -> Vec:
    """`x`, computed by this point. Left alone, LLVM puts off a long unrolled sum and spills its operands."""
    if not target.current().family:
        return x
    kind = "w" if target.current().family == "aarch64" else "v"  # LLVM's letter for a vector register
    return by_register(lambda r: emit(f'call {r.type} asm sideeffect "", "={kind},0"({r})', r.dtype, r.lanes), x)


def dot_needs_unsigned_codes() -> bool:
    return any("vnni" in feature for feature in target.current().features)


def dot_takes_signed_codes() -> bool:
    """At no extra cost."""
    return target.current().family == "aarch64"


def dot_bias(code_range: tuple[int, int]) -> int:
    """What the caller of `Dot` must add to each code, and take back through its `start`."""
    return 128 if code_range[0] < 0 and dot_needs_unsigned_codes() else 0


class Dot:
    """An exact running sum, in each lane, of four codes times four activations in [-127, 127]."""

    def __init__(self, code_range: tuple[int, int], lanes: int, start: Vec | int = 0) -> None:
        self._signed = code_range[0] < 0
        self._sum = broadcast(start, np.int32, lanes)
        self._pairs: list[Vec] = []  # running 16-bit sums that have not reached `_sum` yet
        self._pairs_that_fit = 32767 // (2 * 127 * max(-code_range[0], code_range[1]))

    def add(self, codes: Vec, activations: Vec) -> None:
        """`activations` is one 32-bit word, shared by all lanes."""
        activations = broadcast(activations, np.int32, codes.lanes)
        family = target.current().family
        if dot_needs_unsigned_codes():
            self._sum = x86("dot", np.int32, (self._sum, np.int32), (codes, np.uint8), (activations, np.int8))
        elif family == "x86_64":
            self._add_pairs(codes, activations)
        elif family == "aarch64":
            self._sum = by_register(_sdot, self._sum, codes, activations)
        else:
            self._sum = self._sum + _portable_dot(codes, activations)

    def result(self) -> Vec:
        if self._pairs:
            ones = constant(0x00010001, np.int32, self._sum.lanes)
            widened = x86("multiply shorts", np.int32, (self._pairs[-1], np.int16), (ones, np.int16))
            self._sum = pinned(self._sum + widened)
            self._pairs.clear()
        return self._sum

    def _add_pairs(self, codes: Vec, activations: Vec) -> None:
        if self._signed:  # the instruction wants one side unsigned
            codes, activations = abs(codes.view(np.int8)), _with_sign_of(activations, codes)
        pairs = x86("multiply bytes", np.int16, (codes, np.uint8), (activations, np.int8)).view(np.int16)
        if self._pairs:
            pairs += self._pairs[-1]
        self._pairs.append(pinned(pairs.view(np.int32)).view(np.int16))
        if len(self._pairs) == self._pairs_that_fit:
            self.result()


class Dots:
    """A `Dot` for each of several tokens, of the same codes. A token is its words of activations."""

    def __init__(self, code_range: tuple[int, int], lanes: int, starts: Sequence[Int], tokens: Sequence[View]) -> None:
        self._dots = [Dot(code_range, lanes, start) for start in starts]
        self._tokens = tokens

    def add(self, codes: Vec, word: int) -> None:
        for dot, token in zip(self._dots, self._tokens, strict=True):
            dot.add(codes, token[word])

    def floats(self, lift: int) -> list[Vec]:
        """The sums, if the codes came shifted up by `lift` bits."""
        return [(dot.result() >> lift).astype(np.float32) for dot in self._dots]


class LaneDots:
    """`Dots` on ARM, where `sdot` takes its word from any lane of a register, and shares its pipes with all else.

    Sums start as the bits of a large float, so that a subtraction converts them: on a Neoverse, at half the cost.
    """

    _RAISED = np.float32(1.5 * 2**23)  # the floats within 2**22 of it are the integers

    def __init__(self, lanes: int, starts: Sequence[Int], tokens: Sequence[View]) -> None:
        self._sums = [self._raised(lanes) + start for start in starts]
        self._tokens = tokens
        self._words: list[Vec] = []  # four of each token's

    def _raised(self, lanes: int) -> Vec:
        """Loaded afresh for each register, which unlike a copy takes no arithmetic pipe."""
        raised = constant(self._RAISED.view(np.int32), np.int32, 4)
        stack = ir.function().stack
        if not any("%raised" in line for line in stack):
            stack += [f"%raised = alloca {raised.type}", f"store {raised}, ptr %raised"]
        return concatenate([emit(f"load volatile {raised.type}, ptr %raised", np.int32, 4) for _ in range(lanes // 4)])

    def add(self, codes: Vec, word: int) -> None:
        if word % 4 == 0:
            self._words = [pinned(token[span(word, 4)]) for token in self._tokens]
        for index, words in enumerate(self._words):
            activations = broadcast(words[word % 4], np.int32, codes.lanes)
            self._sums[index] = by_register(_sdot, self._sums[index], codes, activations)

    def floats(self, lift: int) -> list[Vec]:
        assert not lift
        raised = self._raised(4).view(np.float32)
        return [by_register(lambda part: part - raised, pinned(sums).view(np.float32)) for sums in self._sums]


def dots_for(code_range: tuple[int, int], lanes: int, starts: Sequence[Int], tokens: Sequence[View]) -> Dots | LaneDots:
    if target.current().family == "aarch64":
        return LaneDots(lanes, starts, tokens)
    return Dots(code_range, lanes, starts, tokens)


def _with_sign_of(values: Vec, signs: Vec) -> Vec:
    if target.current().lanes == 8:  # AVX-512 has no such instruction
        return x86("copy sign", np.int8, (values, np.int8), (signs, np.int8))
    return where(signs.view(np.int8) < 0, -values.view(np.int8), values.view(np.int8))


def _sdot(total: Vec, codes: Vec, activations: Vec) -> Vec:
    return call("llvm.aarch64.neon.sdot", np.int32, 4, total, codes.view(np.int8), activations.view(np.int8))


def _portable_dot(codes: Vec, activations: Vec) -> Vec:
    x, y = codes.view(np.int16), activations.view(np.int16)
    pairs = (((x << 8) >> 8) * ((y << 8) >> 8) + (x >> 8) * (y >> 8)).view(np.int32)
    return ((pairs << 16) >> 16) + (pairs >> 16)
