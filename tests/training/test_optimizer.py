"""Both devices' AdamW, against its definition and against PyTorch's."""

import numpy as np
import pytest

from qcandle.backends.cpu.training.optimizer import Optimizer
from qcandle.backends.learning import Learned, Update
from qcandle.backends.numba.learner import adamw
from qcandle.tensor.qtensor import from_array

SHAPES = {"one": (1,), "odd": (7, 5), "several units": (301, 333), "whole lines": (4, 32)}
STEPS = 5


def arrays(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def update(step):
    return Update(step, 0.5, 0.01 * step, (0.8, 0.95), 1e-3, 0.3)


def new_optimizer(threads=1):
    return Optimizer({name: from_array(array) for name, array in arrays(0).items()}, threads)


def on_cpu(threads):
    optimizer = new_optimizer(threads)
    norms = []
    for step in range(1, STEPS + 1):
        for name, gradient in arrays(step).items():
            optimizer.learned[name].gradient[...] += gradient
        norms.append(optimizer.gradient_norm())
        optimizer.update(update(step))
    return {name: tensor.values for name, tensor in optimizer.learned.items()}, norms


def on_numba():
    learned = {name: Learned(array.astype(float), *np.zeros((3, *array.shape))) for name, array in arrays(0).items()}
    for step in range(1, STEPS + 1):
        for name, gradient in arrays(step).items():
            learned[name].gradient[...] += gradient
            adamw(learned[name], update(step))
    return {name: tensor.values for name, tensor in learned.items()}


def test_the_cpu_agrees_with_the_textbook(each_target):
    values, norms = on_cpu(1)
    for name, expected in on_numba().items():
        np.testing.assert_allclose(values[name], expected, rtol=1e-6, atol=1e-7)
    every_gradient = np.concatenate([array.ravel() for array in arrays(STEPS).values()], dtype=float)
    assert norms[-1] == pytest.approx(np.linalg.norm(every_gradient), rel=1e-12)


def test_threads_change_no_bit():
    np.testing.assert_equal(on_cpu(3), on_cpu(1))


def test_arrays_are_aligned_and_what_lies_in_their_slack_counts_for_nothing():
    optimizer = new_optimizer()
    for tensor in optimizer.learned.values():
        assert [array.ctypes.data % 64 for array in tensor] == [0] * 4
        with_slack = np.lib.stride_tricks.as_strided(tensor.gradient.ravel(), (tensor.gradient.size + 32,), (4,))
        with_slack[-32:] = np.nan
    assert optimizer.gradient_norm() == 0


@pytest.mark.slow
def test_the_textbook_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    tensors = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in arrays(0).items()}
    optimizer = torch.optim.AdamW(tensors.values(), betas=(0.8, 0.95), eps=1e-3, weight_decay=0.3)
    for step in range(1, STEPS + 1):
        for name, gradient in arrays(step).items():
            tensors[name].grad = torch.tensor(gradient, dtype=torch.float64) * 0.5
        optimizer.param_groups[0]["lr"] = 0.01 * step
        optimizer.step()
    for name, values in on_numba().items():
        np.testing.assert_allclose(values, tensors[name].detach().numpy(), rtol=0, atol=1e-13)
