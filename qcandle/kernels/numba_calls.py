"""Calling a traced kernel from a function that Numba compiles. Its text is linked in, and cached with the caller."""

from collections.abc import Hashable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils

from qcandle.kernels import cache, target
from qcandle.kernels.kernel import kernel


def emit_call(context: Any, builder: Any, callee: kernel, arguments: Sequence[Any], **constants: Hashable) -> None:
    """For an intrinsic's code generator. The kernel's parameters must all be positional-only or constants.

    `arguments` are 64-bit integers and pointers.
    """
    text = callee.source("traced", (), constants)
    symbol = f"qcandle_{cache.digest(f'{target.current()} {text}')}"
    features = ",".join(f"+{feature}" for feature in target.current().features)  # Numba may assume fewer
    text = text.replace("define void @traced(", f"define weak_odr void @{symbol}(")  # two callers may both have it
    if features:
        text = text.replace(" nounwind", f' nounwind "target-features"="{features}"', 1)

    library = context.codegen().create_library(symbol)
    module = llvm.parse_assembly(text)
    module.triple = builder.module.triple
    module.data_layout = builder.module.data_layout
    library.add_llvm_module(module)
    context.active_code_library.add_linking_library(library)

    word = ir.IntType(64)
    integers = [value if value.type == word else builder.ptrtoint(value, word) for value in arguments]
    signature = ir.FunctionType(ir.VoidType(), [word] * (1 + len(integers)))
    builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), [word(0), *integers])
