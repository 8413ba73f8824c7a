"""Check a backward pass against central differences, on the block x + down(silu(gate(rms_norm(x)))).

A check is worth something only if it can fail, so it is also shown two wrong gradients.
"""

import numpy as np

import qcandle
from qcandle.backends.interface import Reading, Settings
from qcandle.devices import device_named
from qcandle.graph.gradients import by_tensor, gradients
from qcandle.graph.operations import Apply, Embed, Linear, Norm
from qcandle.graph.values import Parameter
from qcandle.progress import silent

TOKENS, WIDTH, HIDDEN = 3, 8, 12
SHAPES = {"x": (TOKENS, WIDTH), "norm": (WIDTH,), "gate": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
STEP = 2.0**-17
LIMIT = 1e-6

# The input is a table with a row for each position, so that it gets a gradient as the weights do.
parameters = {name: Parameter(name, shape) for name, shape in SHAPES.items()}
x = Embed(parameters["x"], "positions")
normalized = Norm(x, parameters["norm"], bias=None, epsilon=1e-5, centered=False)
branch = Linear(Apply(Linear(normalized, parameters["gate"]), "silu"), parameters["down"])
block = x + branch

# A gradient is of one number. Here that is the sum of the outputs, each times a factor of its own.
factors = Embed(Parameter("factors", (TOKENS, WIDTH)), "positions")


def run(outputs, arrays):
    """On the `numba` device, which computes in float64."""
    tensors = {name: qcandle.QTensor(array.astype(np.float32), "F32", array.shape) for name, array in arrays.items()}
    program = device_named("numba")({"all": outputs}, tensors, Settings(threads=1, mmap=True, progress=silent))
    return program.run([Reading(program.new_cache(), 0, [0] * TOKENS, TOKENS, TOKENS)], "all")


def backward(output, arrays):
    parts = gradients(output * factors, SHAPES)
    return by_tensor(parts, run(parts, arrays), SHAPES)


def central_differences(name, arrays):
    """Move each number of one tensor a little up and down, and see how the sum changes."""
    slopes = np.zeros(SHAPES[name])
    for index in np.ndindex(slopes.shape):
        step = np.zeros_like(slopes)
        step[index] = STEP
        up, down = (run([block * factors], arrays | {name: arrays[name] + move})[0].sum() for move in (step, -step))
        slopes[index] = (up - down) / (2 * STEP)
    return slopes


def relative_error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


# Tensors are stored as float32. Multiples of the step stay exact there, and so does each move.
random = np.random.default_rng(0)
arrays = {name: np.round(random.normal(0, 0.5, shape) / STEP) * STEP for name, shape in SHAPES.items()}
arrays["factors"] = random.normal(0, 1, (TOKENS, WIDTH))

found = backward(block, arrays)
truth = {name: central_differences(name, arrays) for name in SHAPES}
for name in SHAPES:
    error = relative_error(found[name], truth[name])
    print(f"{name}: relative error {error:.1e}")
    assert error < LIMIT

for fault, wrong in {"doubled": 2 * found["x"], "without the residual path": backward(branch, arrays)["x"]}.items():
    error = relative_error(wrong, truth["x"])
    print(f"{fault}: relative error {error:.1e}, rejected")
    assert error > LIMIT

# With zero weights the branch adds nothing. Picking out one output at a time gives the whole Jacobian.
arrays |= {name: np.zeros(SHAPES[name]) for name in ("gate", "down")}
assert np.array_equal(run([block], arrays)[0], arrays["x"])
identity = np.eye(TOKENS * WIDTH)
jacobian = [backward(block, arrays | {"factors": row.reshape(TOKENS, WIDTH)})["x"].ravel() for row in identity]
assert np.array_equal(jacobian, identity)
print("with zero weights, the output is exactly the input, and the gradient exactly the identity")
