import importlib
import inspect
import pkgutil
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pytest

import qcandle.backends.cpu
from qcandle.kernels.arguments import Real, Rows, Vector
from qcandle.kernels.kernel import kernel


class Scaled(NamedTuple):
    values: Vector
    factor: Real | None


@kernel
def _first(_, /, x: Scaled, out: Rows):
    out[0, 0] = x.values[0] if x.factor is None else x.values[0] * x.factor


VALUES, OUT = np.float32([3]), np.zeros((1, 1), "f4")


@pytest.mark.parametrize(("factor", "expected"), [(None, 3), (0.5, 1.5), (np.float32(0.25), 0.75)])
def test_numbers_arrive(factor, expected):
    task = _first(Scaled(VALUES, factor), OUT)
    task.function(1)(0)
    assert OUT[0, 0] == expected


@pytest.mark.parametrize(
    ("x", "out", "saying"),
    [
        (Scaled(VALUES, 0.5), np.zeros((1, 1)), "out must be a 2-D array of float32, not a 2-D array of float64"),
        (Scaled(VALUES, 0.5), VALUES, "out must be a 2-D array of float32, not a 1-D"),
        (Scaled(VALUES, 2), OUT, "x.factor must be float or floating or None, not int"),
        ((VALUES, 0.5), OUT, "x must be Scaled, not tuple"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_runs(x, out, saying):
    with pytest.raises(TypeError, match=saying):
        _first(x, out)


def test_all_of_our_kernels_say_what_they_take():
    names = [found.name for found in pkgutil.walk_packages(qcandle.__path__, "qcandle.")]
    if not find_spec("mlx"):
        names = [name for name in names if not name.startswith("qcandle.backends.metal")]
    modules = [
        importlib.import_module(name) for name in names if name.split(".")[1] in ("backends", "tensor", "generation")
    ]
    bodies = {item._body for module in modules for item in vars(module).values() if isinstance(item, kernel)}
    parameters = [(body.__name__, p) for body in bodies for p in inspect.signature(body).parameters.values()]
    assert len(bodies) > 20
    assert [(name, p.name) for name, p in parameters if p.annotation in (Any, p.empty)] == []
