"""The one registry of storage types."""

from qcandle.errors import InputError
from qcandle.quant.format import GgmlDType
from qcandle.quant.formats.floats import BF16, F8_E4M3, F16, F32
from qcandle.quant.formats.grids import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from qcandle.quant.formats.k_quants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from qcandle.quant.formats.linear import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q8_K
from qcandle.quant.formats.plain import F64, I8, I16, I32, I64
from qcandle.quant.formats.tables import IQ4_NL, IQ4_XS, MXFP4, NVFP4
from qcandle.quant.formats.ternary import Q1_0, Q2_0, TQ1_0, TQ2_0

_WRITABLE = (
    *(F32, F16, BF16, F8_E4M3, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, IQ4_NL, IQ4_XS),
    *(IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0, MXFP4),
)
_RUNNABLE = (IQ1_S, IQ1_M, Q1_0, NVFP4)
_READABLE = (F64, I8, I16, I32, I64)

WRITABLE: list[GgmlDType] = [cls() for cls in _WRITABLE]
BY_NAME = {dtype.name: dtype for dtype in (*WRITABLE, *(cls() for cls in _RUNNABLE + _READABLE))}
BY_ID = {dtype.id: dtype for dtype in BY_NAME.values()}


def named(dtype: str | GgmlDType) -> GgmlDType:
    found = BY_NAME.get(str(dtype).upper())
    if found is None:
        raise InputError(f"there is no type {dtype!r}; the types are {', '.join(BY_NAME)}")
    return found


def writable(dtype: str | GgmlDType) -> GgmlDType:
    if (found := named(dtype)) not in WRITABLE:
        raise InputError(f"{found} can be read but not written; qcandle writes {', '.join(map(str, WRITABLE))}")
    return found
