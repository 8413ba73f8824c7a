"""Types that files hold for other things than weights. NumPy reads them."""

from qcandle.quant.block import layout
from qcandle.quant.format import GgmlDType


class Plain(GgmlDType):
    block_size = 1


class I8(Plain):
    id, block = 24, layout(value="i1")


class I16(Plain):
    id, block = 25, layout(value="i2")


class I32(Plain):
    id, block = 26, layout(value="i4")


class I64(Plain):
    id, block = 27, layout(value="i8")


class F64(Plain):
    id, block = 28, layout(value="f8")
