"""The backward pass on the `numba` device, against central differences: each operation, and then whole models."""

import numpy as np
import pytest
from support import graphs, references, tiny
from support.cases import CASES
from support.gradients import ATTENTION_VARIANTS, DIFFERENTIABLE, learnable, model_of, with_factors
from support.graphs import Builder

import qcandle
from qcandle.backends.interface import Reading, Settings
from qcandle.devices import device_named
from qcandle.graph import backward
from qcandle.graph.backward import CrossEntropy
from qcandle.graph.gradients import by_tensor, gradients
from qcandle.graph.values import Value
from qcandle.progress import silent
from qcandle.tensor.qtensor import from_array

STEP = 2.0**-20  # its multiples up to 16 are exact in float32
LIMIT = 1e-6
QUICK_VARIANTS = "llama-biases-tied", "gpt2", "gemma4", "gpt-oss", "deepseek2"


def run(outputs, tensors, lengths):
    """Two texts, so that their gradients must be summed. The first two tokens of each have no target."""
    program = device_named("numba")({"all": outputs}, tensors, Settings(1, True, silent))
    readings = []
    for length in lengths:
        *ids, last = np.random.default_rng(length).integers(0, tiny.VOCABULARY, length + 1).tolist()
        readings.append(Reading(program.new_cache(), 0, ids, length, 300, 4, targets=[-1, -1, *ids[3:], last]))
    return program.run(readings, "all")


def worst_error(loss, tensors, names, lengths):
    """Each tensor is moved alone, in a random direction. The error is relative to the usual slope of those."""
    arrays = {name: np.round(np.asarray(tensors[name], np.float64) / (4 * STEP)) * (4 * STEP) for name in names}
    tensors = tensors | {name: from_array(array.astype("f4")) for name, array in arrays.items()}
    parts = gradients(loss, names)
    found = by_tensor(parts, run(parts, tensors, lengths), {name: array.shape for name, array in arrays.items()})
    assert found.keys() == arrays.keys()
    largest = max(np.linalg.norm(gradient) for gradient in found.values())
    errors = {}
    for name, array in arrays.items():
        step = 2 * STEP * np.random.default_rng(0).choice([-1, 1], array.shape)
        up, down = (
            run([loss], tensors | {name: from_array((array + s).astype("f4"))}, lengths)[0] for s in (step, -step)
        )
        size = max(np.linalg.norm(found[name]), largest / 100)  # some are nearly zero: a bias of keys, for one
        errors[name] = abs((up - down).sum() / 2 - (found[name] * step).sum()) / (2 * STEP * size)
    return max(errors.values())


def weighted(case):
    builder = Builder()
    output = CASES[case][1](builder)
    return output * builder.rows(output.width, by="positions"), builder.tensors


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_operation(case):
    loss, tensors = weighted(case)
    assert worst_error(loss, tensors, learnable(loss, tensors), (70 if "chunks" in case else 12, 5)) < LIMIT


def test_every_backward_operation_is_checked():
    made = set()
    for loss, tensors in (weighted(case) for case in DIFFERENTIABLE):
        made |= graphs.operations_in(gradients(loss, learnable(loss, tensors)))
    defined = {kind for kind in vars(backward).values() if isinstance(kind, type) and issubclass(kind, Value)}
    concrete = {kind for kind in defined if kind.__module__ == backward.__name__ and not kind.__subclasses__()}
    assert concrete - made == {CrossEntropy, backward.CrossEntropyBack, backward.Given}  # which whole models have


@pytest.mark.parametrize(
    "name", [n if n in QUICK_VARIANTS else pytest.param(n, marks=pytest.mark.slow) for n in ATTENTION_VARIANTS]
)
def test_every_weight_of_a_whole_model(name):
    (logits,), tensors = model_of(name)
    loss = CrossEntropy(logits)
    assert worst_error(loss, tensors, learnable(loss, tensors), (23, 4)) < LIMIT


@pytest.mark.parametrize("name", ["llama", "phi3", "mixtral"])
def test_adapters_over_quantized_weights(name):
    outputs, tensors = model_of(name, "Q4_0", embedding_length=96, feed_forward_length=128)
    logits, factors = with_factors(outputs, tensors)
    assert worst_error(CrossEntropy(logits), tensors | factors, list(factors), (9, 4)) < LIMIT


def test_the_loss_is_the_surprise_at_each_target():
    (logits,), tensors = model_of("llama")
    losses, scores = run([CrossEntropy(logits), logits], tensors, [9])
    targets = np.random.default_rng(9).integers(0, tiny.VOCABULARY, 10)[3:]
    np.testing.assert_allclose(losses[:, 0], [0, 0, *-references.log_softmax(scores)[np.arange(2, 9), targets]])


def test_nothing_is_computed_below_the_first_tensor_that_learns():
    (logits,), _ = model_of("llama")
    parts = gradients(CrossEntropy(logits), ["blk.1.ffn_down.weight"])
    assert backward.AttendBack not in graphs.operations_in(parts)


@pytest.mark.parametrize(
    ("name", "tensor", "saying"),
    [
        ("mamba2", "token_embd.weight", "Scan has no gradient"),
        ("mixtral", "blk.0.ffn_up_exps.weight", "'blk.0.ffn_up_exps.weight' has no gradient"),
    ],
)
def test_what_has_no_gradient_is_refused_by_name(name, tensor, saying):
    (logits,), _ = model_of(name)
    with pytest.raises(qcandle.QcandleError, match=saying):
        gradients(CrossEntropy(logits), [tensor])
