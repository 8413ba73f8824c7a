"""The one registry of storage types."""

from qcandle.errors import InputError
from qcandle.quant.format import GgmlDType
from qcandle.quant.formats.floats import BF16, F16, F32
from qcandle.quant.formats.k_quants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from qcandle.quant.formats.linear import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q8_K
from qcandle.quant.formats.tables import IQ4_NL, IQ4_XS

_CLASSES = (F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL, IQ4_XS)
BY_NAME: dict[str, GgmlDType] = {cls.__name__: cls() for cls in _CLASSES}
BY_ID = {dtype.id: dtype for dtype in BY_NAME.values()}


def named(dtype: str | GgmlDType) -> GgmlDType:
    found = BY_NAME.get(str(dtype).upper())
    if found is None:
        raise InputError(f"there is no type {dtype!r}; the types are {', '.join(BY_NAME)}")
    return found
