"""The quantizer of every integer format, derived from where the format keeps its bits. Each lane is one row."""

from typing import Annotated, Any

import numpy as np

from qcandle.backends.cpu.products.tiles import interleave_block, tile_sources
from qcandle.kernels import target
from qcandle.kernels.arguments import Array, Blocks, Indices, Rows, Vector
from qcandle.kernels.control import Variable, loop, when
from qcandle.kernels.kernel import kernel
from qcandle.kernels.maths import any_lane, clip, fma, from_half, maximum, minimum, rounded, sqrt, to_half
from qcandle.kernels.memory import Int, View, local, span, view_at
from qcandle.kernels.vector import Vec, constant, where
from qcandle.quant.block import Bits, BlockWriter, tile_layout
from qcandle.quant.format import GROUP, Floats, Quantized
from qcandle.quant.formats.grids import Signed
from qcandle.quant.formats.k_quants import KQuant
from qcandle.quant.formats.tables import MXFP4, Tabulated
from qcandle.tensor.fitting import Best, Group, carry_error, extremes, fit, ratio, squared_error
from qcandle.tensor.grid_search import GridSearch

_STEP_TRIALS = 6
NOT_FINITE, TOO_LARGE = 0, 1  # indices of flags
FLOAT_RUN = 1 << 14  # weights in a unit of `encode_floats`


def _flag(flags: View, which: int, values: Vec) -> None:
    with when(any_lane(~(abs(values) < np.inf))):
        flags[which] = 1


class _Encoder:
    def __init__(
        self, format: Quantized, values: View, importance: View | None, carry: View | None, flags: View
    ) -> None:
        self.carry = carry
        self.importance = importance
        self.format = format
        self.values = values
        self.flags = flags
        self.lanes = values.shape[1]
        self.codes = local(np.int32, *values.shape)
        self.costs = local(np.float32, *values.shape)
        self.out = BlockWriter(local(tile_layout(format.block, self.lanes)))

    def store(self, field: str, value: Vec) -> Vec:
        """Return the value as it will be read back."""
        stored = self.out.put_float(field, value)
        _flag(self.flags, TOO_LARGE, stored)
        return stored

    def group(self, index: Int) -> Group:
        size = self.format.group
        return Group(self.values.skip(index * size), self.costs.skip(index * size), size)

    def round_plainly(self) -> None:
        """The arithmetic of ggml's reference quantizers, step for step, so that the bytes are the same."""
        format = self.format
        least, greatest, peak = extremes(self.values, format.columns)
        high = format.code_range[1]
        if format.has_offset:
            d = (greatest - least) / high
        else:
            d = abs(peak) / format.peak_steps if format.peak_steps else peak / -format.zero
        self.store("d", d)
        if format.has_offset:
            self.store("m", least)
        inverse = ratio(1.0, d)
        for column in loop(format.columns):
            scaled = (self.values[column, :] - least if format.has_offset else self.values[column, :]) * inverse
            if format.peak_steps:  # halves round away from zero
                whole = scaled.astype(np.int32)
                away = ((scaled - whole.astype(np.float32)) * 2.0).astype(np.int32)
                self.codes[column, :] = whole + away + format.zero
            else:
                self.codes[column, :] = minimum((scaled + (format.zero + 0.5)).astype(np.int32), high)
        format.put_sums(self.out, self.codes, d)

    def weigh(self) -> None:
        """An error counts for more in an important column, and somewhat more in a large weight."""
        columns = self.format.columns
        squares = self.group(0).zero()
        peak = abs(extremes(self.values, columns)[2])
        for column in loop(columns):
            relative = ratio(self.values[column, :], peak)
            squares.value = fma(relative, relative, squares.value)
        for column in loop(columns):
            relative = ratio(self.values[column, :], peak)
            cost = sqrt(fma(relative, relative, squares.value * ((1 if self.importance is None else 2) / columns)))
            self.costs[column, :] = cost if self.importance is None else cost * self.importance[column]

    def round_group(self, index: Int, scale: Vec, offset: Vec) -> None:
        inverse = ratio(1.0, scale)
        for column in loop(index * self.format.group, (index + 1) * self.format.group):
            steps = (self.values[column, :] + offset) * inverse
            self.codes[column, :] = self.format.code_for(steps)
            if self.carry is not None:
                carry_error(self.values, self.carry, column, fma(self.format.nearest(steps), scale, -offset))

    def search_powers_of_two(self, format: MXFP4) -> None:
        """ggml's scale puts the largest weight between 4 and 8, where the last level is 6. The next may suit better."""
        peak = abs(extremes(self.values, format.columns)[2])
        usual = maximum(peak.view(np.uint32) >> 23, 3) - 2
        no_offset = self.group(0).zero().value
        best = Best(usual)
        for e in (usual, usual + 1, usual - 1):
            best.offer(squared_error(format, self.group(0), format.scale_for(e), no_offset), e)
        (e,) = best.values
        self.out.put_number(e, Bits("e", 0, 0, 8))
        self.round_group(0, format.scale_for(e), no_offset)

    def search(self) -> None:
        """A block with one scale."""
        scale, offset = fit(self.format, self.group(0), any_offset=True)
        offset = -self.store("m", -offset) if self.format.has_offset else offset
        self.round_group(0, self.store("d", scale), offset)

    def _multiples(self, format: KQuant, index: Vec, fits: tuple[View, View], d: Vec, dmin: Vec) -> Best:
        """The best of the multiples of `d` and `dmin` that lie around a group's free fit."""
        low, high = format.scale_range
        near_scale = rounded(ratio(fits[0][index, :], d))
        near_offset = rounded(ratio(fits[1][index, :], dmin))
        best = Best(clip(near_scale, low, high), clip(near_offset, 0, high))
        for trial in loop(9 if format.has_offset else 3):
            scale = clip(near_scale + (trial % 3 - 1).astype(np.float32), low, high)
            offset = clip(near_offset + (trial // 3 - 1).astype(np.float32), 0, high)
            best.offer(squared_error(format, self.group(index), d * scale, dmin * offset), scale, offset)
        return best

    def _refitted(self, step: Vec, fits: View, limits: tuple[int, int]) -> Vec:
        """The step whose multiples come closest to the fits, above all in the groups that count most."""
        products = self.group(0).zero()
        squares = self.group(0).zero()
        for index in loop(fits.shape[0]):
            cost = self.group(0).zero()
            multiple = clip(rounded(ratio(fits[index, :], step)), *limits)
            for column in loop(self.format.group):
                cost.value += self.group(index).costs[column, :]
            products.value += cost.value * multiple * fits[index, :]
            squares.value += cost.value * multiple * multiple
        return ratio(products.value, squares.value)

    def search_groups(self, format: KQuant) -> None:
        """Fit each group freely. Then try a few `d` and `dmin` that put the largest fits near the last multiple."""
        count = format.columns // format.group
        low, high = format.scale_range
        fits = scales, offsets = local(np.float32, count, self.lanes), local(np.float32, count, self.lanes)
        for index in loop(count):
            scales[index, :], offsets[index, :] = fit(format, self.group(index), any_offset=False)
        steps = extremes(scales, count)[2] / (low or high), extremes(offsets, count)[1] / high
        best = Best(*steps)
        for trial in loop(_STEP_TRIALS):
            stretch = 1.0 + (2 - trial).astype(np.float32) * (0.5 / high)
            error = self.group(0).zero()
            d, dmin = (
                from_half(to_half(where(trial > 0, self._refitted(step * stretch, free, format.scale_range), step)))
                for step, free in zip(steps, fits, strict=True)
            )
            for index in loop(count):
                error.value += self._multiples(format, index, fits, d, dmin).error
            best.offer(error.value, d, dmin)
        d, dmin = best.values
        d = self.store("d", d)
        dmin = self.store("dmin", dmin) if format.has_offset else dmin
        for index in loop(count):
            if self.carry is not None:  # the group has changed since
                scales[index, :], offsets[index, :] = fit(format, self.group(index), any_offset=False)
            scales[index, :], offsets[index, :] = scale, offset = self._multiples(format, index, fits, d, dmin).values
            self.round_group(index, d * scale, dmin * offset)
        for group in range(count):
            self.out.put_number(scales[group, :].astype(np.int32) + format.scale_zero, *format.scale_bits(group))
            if format.has_offset:
                self.out.put_number(offsets[group, :].astype(np.int32), *format.offset_bits(group))

    def encoded(self) -> View:
        format = self.format
        is_linear = not isinstance(format, KQuant | Tabulated | Signed)
        if is_linear and (
            self.importance is None or format.peak_steps
        ):  # eight bits need no search, nor do three values
            self.round_plainly()
        else:
            self.weigh()
            if isinstance(format, Signed):
                GridSearch(format, self.values, self.costs, self.carry).write(self.out, self.store)
                return self.out.finish()
            if isinstance(format, KQuant):
                self.search_groups(format)
            elif isinstance(format, MXFP4):
                self.search_powers_of_two(format)
            else:
                self.search()
        format.put_codes(self.out, self.codes)
        return self.out.finish()


def _copy_lane(tile: View, lane: Vec, out: View) -> None:
    for name in out.dtype.names or ():
        source = getattr(tile, name)
        field = getattr(out, name)
        for element in range(field.shape[0]):
            field[element, 0] = source[element, lane]


@kernel
def encode(
    tile: Vec,
    /,
    groups: Blocks,
    importance: Vector | None,
    carry: Rows | None,
    out: Blocks,
    flags: Indices,
    *,
    format: Quantized,
) -> None:
    """groups: (rows, groups in a row) of F32 blocks; importance: (columns,) or None; out: (rows, blocks in a row).

    With a `carry`, as `carry_error` takes it, a row is one block.
    """
    lanes = target.current().tile_rows
    parts = format.columns // GROUP
    sources = tile_sources(groups, tile, lanes)
    scratch = local(tile_layout(groups.dtype, lanes), parts)
    values = view_at(scratch.address, np.float32, (format.columns, lanes))
    for block in loop(out.shape[1]):
        for part in loop(parts):
            interleave_block(sources, block * parts + part, scratch[part])
        zeros = Variable(constant(0, np.float32, lanes))
        for column in loop(format.columns):
            zeros.value = fma(values[column, :], 0.0, zeros.value)
        _flag(flags, NOT_FINITE, zeros.value)
        packed = _Encoder(
            format, values, importance and importance.skip(block * format.columns), carry, flags
        ).encoded()
        for lane in loop(minimum(lanes, out.shape[0] - tile * lanes)):
            _copy_lane(packed, lane, out[tile * lanes + lane, block])


@kernel
def encode_floats(
    unit: Vec, /, values: Vector, out: Annotated[Any, Array(np.number, 1)], flags: Indices, *, format: Floats
) -> None:
    """Both arrays are flat, and whole groups long."""
    for start in loop(unit * FLOAT_RUN, minimum((unit + 1) * FLOAT_RUN, values.shape[0]), GROUP):
        x = values[span(start, GROUP)]
        _flag(flags, NOT_FINITE, x)
        out[span(start, GROUP)] = narrow = format.narrowed(x)
        _flag(flags, TOO_LARGE, format.widened(narrow))
