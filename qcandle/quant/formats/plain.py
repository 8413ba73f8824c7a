"""Types that files hold for other things than weights. NumPy reads them."""

from qcandle.quant.block import layout
from qcandle.quant.format import GgmlDType


class Plain(GgmlDType):
    block_size = 1


class I8(Plain):
    id = 24
    block = layout(value="i1")


class I16(Plain):
    id = 25
    block = layout(value="i2")


class I32(Plain):
    id = 26
    block = layout(value="i4")


class I64(Plain):
    id = 27
    block = layout(value="i8")


class F64(Plain):
    id = 28
    block = layout(value="f8")
