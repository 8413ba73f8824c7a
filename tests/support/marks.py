"""Which cases wait for `pytest -m slow`."""

import pytest

_COMMON_TYPES = {"F32", "F16", "BF16", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL", "MXFP4"}


def common_first(types):
    """Each type's kernels take seconds to compile."""
    return [pytest.param(name, marks=() if name in _COMMON_TYPES else pytest.mark.slow) for name in types]
