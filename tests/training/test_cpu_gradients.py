"""The `cpu` device's losses and gradients, against `numba`'s."""

import weakref

import numpy as np
import pytest
from support import blocks, references, tiny
from support.cases import CASES
from support.gradients import ATTENTION_VARIANTS, DIFFERENTIABLE, learnable, model_of, with_factors
from support.graphs import TOKENS, Builder

from qcandle.backends.cpu import learner as cpu_learner
from qcandle.backends.cpu.training import schedule
from qcandle.backends.cpu.training.slopes import SLOPES
from qcandle.backends.interface import Reading, Settings
from qcandle.backends.learning import Update
from qcandle.devices import training_device_named
from qcandle.graph.operations import Apply, Embed, Linear
from qcandle.progress import silent
from qcandle.tensor.qtensor import from_array

EXACT, ROUNDED = 1e-4, 0.1  # as shares of a gradient's length. Random weights magnify the rounding of activations.
QUICK_CASES = "linear", "gated and updated", "layer norm"
QUICK_VARIANTS = "llama-biases-tied", "gpt2", "mixtral"


def slow_but(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def texts(*lengths):
    """The first two tokens of each have no target."""
    readings = []
    for length in lengths:
        *ids, last = np.random.default_rng(length).integers(0, tiny.VOCABULARY, length + 1).tolist()
        readings.append(Reading(None, 0, ids, length, 300, 4, targets=[-1, -1, *ids[3:], last]))
    return readings


def learner_of(device, logits, tensors, names, threads=2):
    frozen = {name: tensor for name, tensor in tensors.items() if name not in names}
    initial = {name: tensors[name] for name in names}
    return training_device_named(device)(logits, frozen, initial, Settings(threads, True, silent))


def gradients_of(learner, readings):
    for learned in learner.learned.values():
        learned.gradient[:] = 0
    loss = learner.add_gradients(readings)
    return loss, {name: learned.gradient.copy() for name, learned in learner.learned.items()}


def assert_agrees(logits, tensors, names, readings, tolerance):
    """The values change after the learners are made, so that a stale copy shows."""
    learners = [learner_of(device, logits, tensors, names) for device in ("cpu", "numba")]
    for learner in learners:
        for learned in learner.learned.values():
            learned.values[:] *= 0.75
    (loss, found), (true_loss, expected) = (gradients_of(learner, readings) for learner in learners)
    assert loss == pytest.approx(true_loss, rel=tolerance / 10)
    assert learners[0].loss(readings) == pytest.approx(loss, rel=1e-6)
    largest = max(np.linalg.norm(gradient) for gradient in expected.values())
    assert largest > 0
    for name, gradient in expected.items():
        size = max(np.linalg.norm(gradient), largest / 100)  # some are nearly zero: a bias of keys, for one
        assert np.linalg.norm(found[name] - gradient) <= tolerance * size, name


def with_head(builder, x):
    return builder.linear(builder.norm(builder.linear(x, 24)), tiny.VOCABULARY)


@pytest.mark.parametrize("case", slow_but(QUICK_CASES, DIFFERENTIABLE))
def test_operation(case):
    builder = Builder()
    logits = with_head(builder, CASES[case][1](builder))
    is_rounded = any(tensor.dtype != "F32" for tensor in builder.tensors.values())
    names = learnable(logits, builder.tensors)
    assert_agrees(logits, builder.tensors, names, texts(141, 5, 30), ROUNDED if is_rounded else EXACT)


@pytest.mark.parametrize("name", slow_but(QUICK_VARIANTS, ATTENTION_VARIANTS))
def test_every_weight_of_a_whole_model(name):
    (logits,), tensors = model_of(name)
    assert_agrees(logits, tensors, learnable(logits, tensors), texts(23, 4), EXACT)


def test_a_vocabulary_that_ends_within_a_group():
    """Its largest logit is the last, far above the rest, and all are far below the zeros that pad them."""
    builder = Builder()
    bias = builder.vector(tiny.VOCABULARY + 3)
    builder.tensors[bias.name] = from_array(np.float32([-200] * (tiny.VOCABULARY + 2) + [-100]))
    x = builder.rows(96)
    logits = Linear(builder.norm(x), builder.parameter(*bias.shape, x.width, type="Q4_0"), bias)
    assert_agrees(logits, builder.tensors, [x.table.name], texts(9), ROUNDED)


@pytest.mark.slow
@pytest.mark.parametrize("function", SLOPES)
def test_slopes_at_zero_and_far_from_it(function):
    builder = Builder()
    x = builder.rows(8)
    builder.tensors[x.table.name] = from_array(np.tile(np.float32([0, 1e-9, -1, 1, -12, 12, -130, 130]), (TOKENS, 1)))
    logits = with_head(builder, Apply(x, function) + builder.rows(8))
    assert_agrees(logits, builder.tensors, [x.table.name], texts(9), EXACT)


def test_scattered_rows_of_whole_groups():
    """Latent attention takes such rows. They are copied to be gathered, and not again to be padded."""
    builder = Builder()
    logits = with_head(builder, Linear(builder.rows(64), builder.parameter(9, 64).part(np.array([7, 1, 4]))))
    assert_agrees(logits, builder.tensors, list(builder.tensors), texts(9), EXACT)


def adapted(name, matrices):
    every_expert = {"expert_used_count": blocks.EXPERTS} if name == "mixtral" else {}  # or rounding changes a choice
    outputs, tensors = model_of(name, matrices, embedding_length=96, feed_forward_length=128, **every_expert)
    logits, factors = with_factors(outputs, tensors)
    return logits, tensors | factors, list(factors)


@pytest.mark.parametrize("name", slow_but(["llama"], ["llama", "phi3", "mixtral"]))
def test_adapters_over_quantized_weights(name):
    assert_agrees(*adapted(name, "Q4_0"), texts(40, 9), ROUNDED)


def test_an_adapter_against_plain_numpy():
    """With no Numba to compile, it is quick enough for emulated platforms."""
    sizes = {"embedding_length": 96, "feed_forward_length": 128}
    metadata, _ = tiny.contents("llama", **sizes)
    logits, tensors, names = adapted("llama", "Q4_0")
    (text,) = texts(21)

    def true_loss(factors):
        weights = {name: np.asarray(tensor, np.float64) for name, tensor in tensors.items()}
        for matrix in {name.rpartition(".")[0] for name in names}:
            weights[matrix] += factors[f"{matrix}.lora_b"] @ factors[f"{matrix}.lora_a"]
        scores = references.log_softmax(references.llama_states(metadata, weights, text.ids)[1])
        return -sum(scores[row, target] for row, target in enumerate(text.targets) if target >= 0)

    learner = learner_of("cpu", logits, tensors, names)
    factors = {name: learned.values.astype(np.float64) for name, learned in learner.learned.items()}
    loss, gradients = gradients_of(learner, [text])
    assert loss == pytest.approx(true_loss(factors), rel=ROUNDED / 10)
    for name, gradient in gradients.items():
        length = np.linalg.norm(gradient)
        up, down = (true_loss(factors | {name: factors[name] + step * gradient / length}) for step in (1e-5, -1e-5))
        assert (up - down) / 2e-5 == pytest.approx(length, rel=ROUNDED / 2), name

    learner.update(Update(1, 1 / learner.gradient_norm(), 1e-3, (0.9, 0.999), 1e-8, 0.0))
    assert true_loss({name: learned.values for name, learned in learner.learned.items()}) < 0.99 * loss


@pytest.mark.slow
def test_other_targets(each_target):
    test_an_adapter_against_plain_numpy()


def test_no_bit_depends_on_the_threads_or_on_earlier_steps():
    model = adapted("llama", "Q4_0")
    loss, expected = gradients_of(learner_of("cpu", *model, threads=1), texts(70, 9))
    other = learner_of("cpu", *model, threads=3)
    for earlier in (texts(5), texts(190, 33), texts(78)):
        other.add_gradients(earlier)
    other_loss, found = gradients_of(other, texts(70, 9))
    assert other_loss == loss
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("name", slow_but(["llama"], ["llama", "gemma4", "gpt-oss", "olmo2"]))
def test_a_long_text_has_its_layers_computed_twice_to_the_same_bits(name, monkeypatch):
    (logits,), tensors = model_of(name)
    learner = learner_of("cpu", logits, tensors, learnable(logits, tensors))
    expected = gradients_of(learner, texts(50))
    assert not learner._parts["body twice and back"]._steps
    monkeypatch.setattr(cpu_learner, "_MOST_KEPT_BYTES", 0)
    np.testing.assert_equal(gradients_of(learner, texts(50)), expected)
    assert learner._parts["body twice and back"]._steps


def test_a_large_batch_is_read_in_steps_and_slices(monkeypatch):
    monkeypatch.setattr(cpu_learner, "_MOST_TOKENS", 100)
    monkeypatch.setattr(cpu_learner, "_LOGITS_BYTES", 0)
    (logits,), tensors = model_of("llama")
    assert_agrees(logits, tensors, learnable(logits, tensors), texts(60, 30, 150, 5), EXACT)


def test_padding_stays_within_a_short_table_of_positions():
    builder = Builder()
    logits = with_head(builder, Embed(builder.parameter(5, 24), "positions"))
    learner = learner_of("cpu", logits, builder.tensors, list(builder.tensors))
    learner.add_gradients(texts(5))
    (step,) = learner._parts["body and back"]._steps.values()
    assert step.inputs.tokens > 10
    assert step.inputs.positions.max() == 4  # no kernel checks its bounds


def test_memory_does_not_grow_with_the_number_of_lengths(monkeypatch):
    monkeypatch.setattr(schedule, "_STEPS_KEPT", 2)
    builder = Builder()
    learner = learner_of("cpu", with_head(builder, builder.rows(24)), builder.tensors, list(builder.tensors))
    body = learner._parts["body and back"]
    steps = [weakref.ref(body.step_for(tokens)) for tokens in (16, 64)]
    assert [step() is not None for step in steps] == [False, True]  # the first had smaller buffers
    steps = [weakref.ref(body.step_for(tokens)) for tokens in (16, 32, 15, 48)]
    assert [step() is not None for step in steps] == [True, False, True, True]


def test_a_step_that_is_not_finite_leaves_nothing_behind():
    outputs, tensors = model_of("mixtral")
    logits, factors = with_factors(outputs, tensors)
    learner = learner_of("cpu", logits, tensors | factors, list(factors))
    expected = gradients_of(learner, texts(21))
    factor = learner.learned["blk.0.attn_q.weight.lora_a"].values
    kept = factor.copy()
    factor[0, 0] = np.nan
    assert np.isnan([learner.add_gradients(texts(30)), learner.gradient_norm()]).all()
    factor[:] = kept
    np.testing.assert_equal(gradients_of(learner, texts(21)), expected)
