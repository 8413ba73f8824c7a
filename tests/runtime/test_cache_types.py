"""The 8-bit cache: small, near to plain float64, and the same bits however a text is cut."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import Builder
from support.reading import cache_bytes
from typer.testing import CliRunner

import qcandle
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.program import CpuProgram
from qcandle.backends.interface import Reading, Settings
from qcandle.cli.main import app
from qcandle.errors import InputError
from qcandle.generation.perplexity import cut_into_windows, perplexity, scored_rows
from qcandle.graph.operations import Attend, Heads, MemorySlot, Remember
from qcandle.kernels import compiler, target
from qcandle.kernels.kernel import kernel
from qcandle.progress import silent
from qcandle.tensor.qtensor import from_array

IDS = np.random.default_rng(0).integers(0, 200, 600).tolist()


def attention(heads, cache_type, change=lambda q, k, v: None):
    """(what the cpu device gives for 150 tokens, the last one read alone; what plain NumPy gives)"""
    b = Builder()
    q, k, v = b.rows(heads.query * heads.size), *(b.rows(heads.key_value * n) for n in (heads.size, heads.value_size))
    memory = Remember(k, v, MemorySlot(heads.key_value, heads.size, heads.key_only))
    arrays = [np.array(tensor) for tensor in b.tensors.values()]
    change(*arrays)
    tensors = dict(zip(b.tensors, map(from_array, arrays), strict=True))
    output = Attend(q, memory, heads, heads.size**-0.5)
    program = CpuProgram({"all": [output]}, tensors, Settings(2, False, silent, cache_type))
    cache = program.new_cache()
    found = [program.run([Reading(cache, a, range(a, z), z - a, 150)], "all")[0] for a, z in ((0, 149), (149, 150))]

    queries = arrays[0][:150].astype(float).reshape(150, heads.key_value, heads.group, -1)
    keys, values = (array[:150].astype(float).reshape(150, heads.key_value, -1) for array in arrays[1:])
    scores = np.einsum("thgd,phd->hgtp", queries, keys, optimize=True) * heads.size**-0.5
    scores[..., ~np.tri(150, dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = np.einsum("hgtp,phd->thgd", weights / weights.sum(-1, keepdims=True), values, optimize=True)
    return np.vstack(found), expected.reshape(150, -1)


@pytest.mark.parametrize(
    "heads",
    [
        Heads(4, 2, 10, 3),
        *(pytest.param(heads, marks=pytest.mark.slow) for heads in (Heads(2, 1, 2), Heads(3, 1, 80, 10))),
    ],
    ids=str,
)
def test_it_is_near_to_float64(heads, each_target):
    np.testing.assert_allclose(*attention(heads, "Q8_0"), atol=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("cache_type", ["F16", "Q8_0"])
def test_latent_heads_whose_sums_are_as_large_as_can_be(cache_type):
    def change(q, k, v):
        q[5] = k[5] = 0
        q[5, ::64] = k[5, ::64] = 9  # which the transform spreads evenly

    np.testing.assert_allclose(*attention(Heads(7, 1, 576, 64), cache_type, change), atol=0.04)


def test_zeros_and_a_wide_range_of_sizes():
    def change(q, k, v):
        q[3] = k[4] = v[0] = 0
        k[7] *= 1e-20
        v[9] *= 1e-20
        v[100:] *= 1e4

    found, expected = attention(Heads(4, 2, 10, 3), "Q8_0", change)
    np.testing.assert_allclose(found[:100], expected[:100], atol=0.025)
    np.testing.assert_allclose(found[100:], expected[100:], atol=250)


@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_nan_reaches_the_tokens_that_see_it_and_no_other(part):
    def change(*arrays):
        arrays[part][141, 0] = np.nan

    is_nan = np.isnan(attention(Heads(4, 2, 10, 3), "Q8_0", change)[0][:, 0])
    assert np.flatnonzero(is_nan).tolist() == list(range(141, 150 if part else 142))


@settings(max_examples=10)
@given(st.lists(st.sampled_from([1, 2, 3, 7, 64, 129]), min_size=1, max_size=8), st.integers(1, 3))
def test_any_chunks_threads_and_stale_keys_give_the_same_bits(model_of, sizes, threads):
    whole = model_of("gemma3-keys", cache_type="Q8_0").context().feed(IDS, all_logits=True)
    context = model_of("gemma3-keys", cache_type="Q8_0", threads=threads).context()
    for size in sizes:
        if (start := len(context)) + size <= len(IDS):
            context.feed([201] * 5)
            context.rewind(start)
            np.testing.assert_array_equal(context.feed(IDS[start : start + size]), whole[start + size - 1])


def test_a_batch_gives_the_same_bits(model_of):
    model, prompts = model_of("gemma3-keys", cache_type="Q8_0"), [IDS[:3], IDS[:140], IDS[9:300]]
    options = {"max_tokens": 9, "seed": 0, "logprobs": 2}
    assert model.generate_many(prompts, **options) == [model.generate(prompt, **options) for prompt in prompts]


def test_what_cannot_be_honoured_is_refused(talker_path):
    with pytest.raises(InputError, match="no cache type 'Q4_0'; it has F16, Q8_0"):
        qcandle.load("nobody/nothing", cache_type="Q4_0")
    with pytest.raises(InputError, match="the numba device has no cache type 'Q8_0'"):
        qcandle.load(talker_path, device="numba", cache_type="Q8_0")
    with pytest.raises(InputError, match="even size, and this model's have 7"):
        attention(Heads(1, 1, 7), "Q8_0")


def test_batch_notices_the_flag_but_not_its_default(talker_path, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "hello"}\n')

    def batch(out, *flags):
        arguments = ["batch", talker_path, tmp_path / "in", tmp_path / out, "-n", 2, *flags]
        return CliRunner().invoke(app, list(map(str, arguments)))

    assert batch("plain").exit_code == batch("plain", "--cache-type", "f16").exit_code == 0
    assert "--cache-type" not in json.loads((tmp_path / "plain").read_text())["settings"]
    assert "--cache-type" in str(batch("plain", "--cache-type", "Q8_0").exception)
    assert batch("small", "--cache-type", "q8_0").exit_code == batch("small", "--cache-type", "Q8_0").exit_code == 0
    assert "no cache type 'Q3'" in str(batch("bad", "--cache-type", "Q3").exception)


@pytest.mark.slow
def test_a_real_model_has_half_the_cache_and_hardly_changes(smol, project):
    models = [qcandle.load(f"{smol}:F32", cache_type=name) for name in ("Q8_0", "F16")]
    ids = models[0].tokenizer.encode((project / "docs/architecture.md").read_text(encoding="utf-8"))[:512]
    windows = cut_into_windows(ids, [], 512)
    rounded, exact = (scored_rows(model.context, windows, "logits", silent) for model in models)
    assert 0 < perplexity(rounded, windows, exact).kl_divergence < 0.001
    contexts = [model.context() for model in models]
    for context in contexts:
        context.feed(ids[:9])
    assert cache_bytes(contexts[0]) / cache_bytes(contexts[1]) == 17 / 32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "instruction"),
    {
        "avx512-vnni": r"vpdpwssd\s.*%zmm",
        "avx512": r"vpmaddwd\s.*%zmm",
        "avx-vnni": r"\{vex\}\s+vpdpwssd\s.*%ymm",
        "avx2": r"vpmaddwd\s.*%ymm",
        "arm-dot": r"ml\w+\sv\d+\.4s",
    }.items(),
)
def test_every_instruction_set_compiles_on_any_machine(name, instruction, monkeypatch):
    listings = {}

    def assemble(kernel_name, identity, source):
        listings[kernel_name] = compiler.assembly(source(kernel_name))
        return 0

    monkeypatch.setattr(compiler, "load", assemble)
    monkeypatch.setattr(Plan, "run", lambda plan, sizes=None: None)
    monkeypatch.setattr(kernel, "_entries", property(lambda _: {}), raising=False)
    with target.using(target.TARGETS[name]):
        attention(Heads(4, 2, 10, 3), "Q8_0")
    assert re.search(instruction, listings["_attend"])
