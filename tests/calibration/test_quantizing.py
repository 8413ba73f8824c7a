"""Rounding with feedback, the choice of types, and `qcandle quantize` with a text."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import references, talker, tiny
from support.processes import fails, run

import qcandle
from qcandle.calibration.allocation import Choice, allocate
from qcandle.calibration.effects import measure_costs
from qcandle.calibration.parts import CutModel
from qcandle.progress import silent
from qcandle.quant.formats import named
from qcandle.tensor.feedback import Feedback
from qcandle.tensor.qtensor import from_array

_RANDOM = np.random.default_rng(0)
IDS = _RANDOM.integers(65, 91, 1024).tolist()
WEIGHTS = _RANDOM.standard_normal((70, 512), np.float32)
INPUTS = _RANDOM.standard_normal((2000, 512), np.float32) @ (
    _RANDOM.standard_normal((512, 512), np.float32) / np.arange(1, 513, dtype=np.float32)[:, None] ** 0.8
)
SLOW_TYPES = ("Q4_1", "Q2_K", "Q3_K", "Q6_K", "IQ4_XS", "MXFP4", "IQ2_XS", "IQ3_S")


@pytest.mark.parametrize("name", ["IQ4_NL", "Q4_K", *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_TYPES)])
def test_feedback_halves_the_error_of_the_results(name):
    moments = INPUTS.T @ INPUTS
    moments += 0.01 * np.diag(moments).mean() * np.eye(512, dtype=np.float32)
    feedback = Feedback.from_moments(moments.copy())
    with ThreadPoolExecutor(2) as pool:
        ours = feedback.quantize(from_array(WEIGHTS), named(name), pool, 2)
    plain = qcandle.quantize(WEIGHTS, name, np.diag(moments))
    errors = [references.decode(name, tensor.data) - WEIGHTS for tensor in (ours, plain)]
    assert np.square(errors[0] @ INPUTS.T).sum() < 0.5 * np.square(errors[1] @ INPUTS.T).sum()
    assert feedback.squared_error(errors[0]) == pytest.approx(np.trace(errors[0] @ moments @ errors[0].T), rel=1e-3)


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 100)), min_size=1, max_size=5), st.floats(0, 1))
def test_a_budget_is_kept_and_spent_nearly_as_well_as_it_can_be(tensors, share):
    choices = {
        str(index): {bits: Choice(size * bits, effect * 4.0**-bits) for bits in (2, 3, 4, 6)}
        for index, (size, effect) in enumerate(tensors)
    }
    budget = int(sum(size for size, _ in tensors) * (2 + 4 * share))
    spent, cost = np.sum([choices[name][bits] for name, bits in allocate(choices, budget).items()], axis=0)
    every = [np.sum(some, axis=0) for some in itertools.product(*(own.values() for own in choices.values()))]
    largest_step = 2 * max(size for size, _ in tensors)
    assert spent <= budget
    assert all(cost <= other * 1.000001 for size, other in every if size <= budget - largest_step)


def divergence(source, other, **changes):
    logits = [
        qcandle.load(p, tensors=c).context().feed(IDS[-128:], all_logits=True)
        for p, c in ((source, {}), (other, changes))
    ]
    return references.divergences(*logits).mean()


def test_a_measured_cost_is_the_divergence_that_the_tensor_causes(tmp_path):
    metadata, weights = talker.contents()
    weights["blk.0.ffn_down.weight"] *= 0.1
    source = tiny.write(tmp_path / "m.gguf", metadata, weights)
    names = ("token_embd.weight", "blk.0.ffn_down.weight", "blk.1.ffn_down.weight", "output.weight")
    coarse, fine = named("IQ4_NL"), named("Q8_0")
    windows = [IDS[at : at + 128] for at in range(0, 512, 128)]
    with ThreadPoolExecutor(2) as pool:
        model = CutModel(qcandle.open(source), 2)
        costs = measure_costs(model, windows, dict.fromkeys(names, (coarse, fine)), 4.5, tmp_path, pool, silent)
    for name in names:
        alone = divergence(source, source, **{name: qcandle.quantize(weights[name], coarse).dequantize()})
        assert 0.1 * alone < costs[name][coarse] < 1.5 * alone  # feedback makes it smaller
        assert costs[name][fine] < costs[name][coarse] / 20
    assert costs[names[1]][coarse] < costs[names[2]][coarse] / 5


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(bytes(IDS[:-128]))
    return "--calibrate", tmp_path / "text.txt", "--window", 128


@pytest.mark.parametrize("variant", ["llama", pytest.param("qwen3moe", marks=pytest.mark.slow)])
def test_a_calibrated_file_beats_the_recipe_of_its_size(tmp_path, text, variant):
    source = tiny.write(tmp_path / "m.gguf", *talker.contents(variant))
    run("quantize", source, tmp_path / "plain.gguf", "--type", "Q5_0")
    size = (tmp_path / "plain.gguf").stat().st_size
    pinned = ("--tensor-type", r"0\.attn_k=Q8_0")
    for name, aim in {"rounded": ("--type", "Q5_0"), "chosen": ("--size", size, *pinned)}.items():
        done = run("quantize", source, tmp_path / f"{name}.gguf", *aim, *text)
        assert 0.97 * size < (tmp_path / f"{name}.gguf").stat().st_size <= size, done.stderr
    plain, rounded, chosen = (divergence(source, tmp_path / f"{name}.gguf") for name in ("plain", "rounded", "chosen"))
    assert chosen < 0.8 * plain
    assert rounded < (0.8 if variant == "llama" else 1) * plain  # a few changed routes make most of the other's
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "chosen.gguf").tensors}
    assert (types["blk.0.attn_k.weight"], len(set(types.values())) > 3) == ("Q8_0", True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "chosen.gguf",
        "m.gguf",
        "plain.gguf",
        "rounded.gguf",
        "text.txt",
    ]


def test_a_dry_run_gives_the_plan_and_the_size(tmp_path, text):
    source = tiny.write(tmp_path / "m.gguf", *talker.contents())
    done = run("quantize", source, tmp_path / "q.gguf", "--dry-run")
    assert not (tmp_path / "q.gguf").exists()
    assert "rows of 96 or 128 are not whole blocks" in done.stderr
    assert "from Q4_K to Q5_0" in run("quantize", source, tmp_path / "q.gguf", "--quiet").stderr
    _, *rows, total = (line.split() for line in done.stdout.splitlines())
    written = gguf.GGUFReader(tmp_path / "q.gguf").tensors
    assert [(row[0], row[-3]) for row in rows] == [(tensor.name, tensor.tensor_type.name) for tensor in written]
    assert int(total[0]) == (tmp_path / "q.gguf").stat().st_size
    planned = run("quantize", source, "--dry-run", "--bits", 6, *text, cwd=tmp_path).stdout
    assert 5.8 < float(planned.split()[-4]) <= 6


def test_what_cannot_be_done_is_said(tmp_path, text):
    command = ("quantize", tiny.write(tmp_path / "m.gguf", *talker.contents()), tmp_path / "q.gguf")
    fails(*command, "--bits", 3, *text, saying="the smallest types that fit this model's rows take")
    fails(*command, "--bits", 5, status=2, saying="needs --calibrate")
    fails(*command, "--bits", 5, "--type", "Q4_0", *text, status=2, saying="each decide")
    assert not (tmp_path / "q.gguf").exists()


@pytest.mark.slow
def test_a_quantized_source_keeps_what_fits_and_shards_count(tmp_path, text):
    source = tiny.write(tmp_path / "m.gguf", *talker.contents(), "Q5_0")
    size = source.stat().st_size
    run("quantize", source, tmp_path / "same.gguf", "--size", size + 200, *text)
    assert divergence(source, tmp_path / "same.gguf") == 0
    run("quantize", source, tmp_path / "q.gguf", "--size", size, "--split-size", size // 4, *text)
    assert 0.9 * size < sum(path.stat().st_size for path in tmp_path.glob("q-*")) <= size


@pytest.mark.slow
def test_experts_that_the_text_missed_are_named(tmp_path):
    source = tiny.write(tmp_path / "m.gguf", *talker.contents("qwen3moe"))
    (tmp_path / "text").write_bytes(b"AAAA")
    done = run("quantize", source, tmp_path / "q.gguf", "--calibrate", tmp_path / "text", "--window", 4)
    assert "no part of some experts" in done.stderr
    assert "does not cover" not in done.stderr
