"""Whole models on the metal device: caches, batches, adapters and compiled steps."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support import graphs, tiny
from support.adapters import write_adapter
from support.cases import CASES, HEADS, WIDTH, memory
from support.devices import gpu_devices, needs_mlx

import qcandle
from qcandle import QcandleError
from qcandle.backends.metal.opening import processor_named
from qcandle.graph.operations import Attend, Heads, MemorySlot, Remember

IDS = np.random.default_rng(0).integers(3, tiny.VOCABULARY, 1000).tolist()
each_device = pytest.mark.parametrize("device", gpu_devices(kinds=["metal"]))


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metal")
    return cache(lambda name: tiny.write(folder / f"{name}.gguf", *tiny.contents(name, context_length=2000)))


@pytest.fixture
def compiling(monkeypatch):
    """As on a GPU. Where there is no C++ compiler, MLX runs the functions as they are."""
    monkeypatch.setattr(processor_named("emulated"), "compiles", True)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=5e-3 * np.abs(expected).max())


def cache_of(context):
    return context._sequence.cache


@each_device
def test_keys_and_values_are_kept_and_given_as_on_the_cpu(device, path_of):
    def described(device):
        model = qcandle.load(path_of("gemma2"), device=device)
        context = model.context()
        for start in range(0, 600, 150):
            context.feed(IDS[start : start + 150])
        cache = cache_of(context)
        parts = [make() for slot in model._runner.memory_slots for make in cache.contents(slot, [472, 600]).values()]
        return parts, (cache.type, [cache.holds(length) for length in range(600)], cache.bytes_seen(599, 600))

    (ours, our_facts), (theirs, their_facts) = described(device), described("cpu")
    assert our_facts == their_facts
    assert [(part.shape, part.dtype) for part in ours] == [(part.shape, part.dtype) for part in theirs]
    for got, expected in zip(ours, theirs, strict=True):
        assert_close(got, expected)


@each_device
@pytest.mark.parametrize("name", ["qwen35", "nemotron_h"])
def test_a_saved_state_goes_on_here_and_on_the_cpu(name, device, path_of, tmp_path):
    model, on_the_cpu = (qcandle.load(path_of(name), device=own) for own in (device, "cpu"))
    context = model.context()
    context.feed(IDS[:70])
    context.save(tmp_path / "saved")
    assert_close(model.context(path=tmp_path / "saved").feed([IDS[70]]), on_the_cpu.context().feed(IDS[:71]))
    assert_close(on_the_cpu.context(path=tmp_path / "saved").feed([IDS[70]]), context.feed([IDS[70]]))


@each_device
@pytest.mark.parametrize("name", ["gemma2", "lfm2-window"])
def test_checkpoints_copies_and_saved_contexts(name, device, path_of, tmp_path):
    model = qcandle.load(path_of(name), device=device)
    expected = qcandle.load(path_of(name)).context().feed(IDS, all_logits=True)
    context = model.context()
    context.feed(IDS[:140])
    context._sequence.set_checkpoint()
    for start in range(140, 900, 95):  # the windows leave that checkpoint far behind
        context.feed(IDS[start : start + 95])
    context.save(tmp_path / "saved")
    twin = context.copy()
    context.rewind(899)
    context.feed([1, 2, 3])

    for other in (twin, model.context(path=tmp_path / "saved")):
        assert_close(other.feed(IDS[900:902]), expected[901])
        other.rewind(140)
        assert other._sequence.cached == 140
        assert_close(other.feed(IDS[140:143]), expected[142])


@each_device
def test_a_token_is_written_in_place_and_a_window_stays_small(device, path_of, mx):
    context = qcandle.load(path_of("gemma2"), device=device).context()
    for start in range(0, 1000, 50):
        context.feed(IDS[start : start + 50])
    windowed, whole = cache_of(context).memories.values()
    assert len(windowed.room) <= 3 < 8 <= len(whole.room) <= 12
    buffers = whole.buffers
    addresses = set()
    for token in IDS[:12]:
        context.feed([token])
        addresses.add(np.asarray(whole.buffers[0]).ctypes.data)
    assert whole.buffers is buffers
    assert len(addresses) == 1 or device == "metal"  # a GPU may let go of a step's buffers a moment late


@each_device
def test_adapters(device, path_of, tmp_path):
    adapters = {write_adapter(tmp_path / "a", tiny.contents("phi3")[1], 4, "phi3")[0]: 1.0}
    models = (qcandle.load(path_of("phi3"), device=name, adapters=adapters) for name in (device, "cpu"))
    assert_close(*(model.context().feed(IDS[:20]) for model in models))


@each_device
def test_threads_share_a_model_that_another_loaded(device, path_of):
    with ThreadPoolExecutor(1) as loader:
        model = loader.submit(qcandle.load, path_of("qwen35"), device=device).result()

    def read(first):
        context = model.context()
        return [context.feed(IDS[start : start + 2]) for start in range(first, first + 8, 2)]

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(read, range(4))), list(map(read, range(4))))


@each_device
@pytest.mark.parametrize("name", ["attn_v", "attn_k", "ffn_gate_inp", "exp_probs_b"])
def test_a_nan_weight_is_an_error(name, device, tmp_path):
    metadata, tensors = tiny.contents("minimax-m2")
    next(t for key, t in tensors.items() if key.startswith(f"blk.1.{name}.")).flat[-1] = np.nan
    with pytest.raises(QcandleError, match="NaN"):
        qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), device=device).context().feed(IDS[:40])


@each_device
def test_a_nan_does_not_reach_the_tokens_before_it(device, tmp_path):
    metadata, tensors = tiny.contents("llama")
    tensors["token_embd.weight"][0] = np.nan
    model = qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), device=device)
    context = model.context()
    assert np.isnan(context.hidden_states([1, 2, 3, 4, 0, 0, 0])[-1, 4:]).all()
    context.rewind(4)
    assert_close(context.feed([5]), model.context().feed([1, 2, 3, 4, 5]))


@each_device
@pytest.mark.parametrize("cap", [None, 2.0])
def test_attention_with_heads_that_a_gpu_fuses(cap, device, mx, monkeypatch):
    """The CPU has no fused kernel, so there a stand-in keeps its terms: float16 in and out, and float32 within."""
    attention = mx.fast.scaled_dot_product_attention
    fused_types = set()

    def stand_in(q, k, v, *, force_fused=False, **settings):
        y = attention(q.astype(mx.float32), k, v, **settings)
        if force_fused:
            fused_types.update(part.dtype for part in (q, k, v, settings.get("sinks", q)))
        return y.astype(q.dtype)

    if device != "metal":
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", stand_in)
        monkeypatch.setattr("qcandle.backends.metal.attention._has_fused_kernel", lambda *_: True)
    b = graphs.Builder()
    wide = Remember(b.rows(128), b.rows(128), MemorySlot(2, 64))
    outputs = [Attend(b.rows(256), wide, Heads(4, 2, 64), 0.1, 20, cap, sinks=b.vector(4))]
    assert_close(graphs.run(device, outputs, b.tensors), graphs.run("numba", outputs, b.tensors))
    assert fused_types == (set() if cap or device == "metal" else {mx.float16})


@needs_mlx
def test_no_position_is_compiled_anew(path_of, compiling, mx, monkeypatch):
    """MLX traces a compiled function again for each new set of shapes."""
    traces = set()

    def spy(function):
        def call(given, tables):
            traces.add((function, *(array.shape for array in (*given, *tables.values()))))
            return function(given, tables)

        return call

    monkeypatch.setattr(mx, "compile", spy)
    context = qcandle.load(path_of("gemma2"), device="metal:emulated").context()
    context.feed(IDS[:250])
    context.feed([1])
    count = len(traces)
    for token in IDS[:10]:
        context.feed([token])
    assert len(traces) == count > 0


@needs_mlx
@pytest.mark.slow
def test_compiled_steps(compiling):
    b = graphs.Builder()
    outputs = [Attend(b.rows(WIDTH), memory(b), HEADS, 0.3) + b.rows(WIDTH), CASES["experts"][1](b)]
    with ThreadPoolExecutor(1) as other:  # MLX keeps what it has compiled for each thread apart, until that ends
        got = other.submit(graphs.run, "metal:emulated", outputs, b.tensors).result()
    assert_close(got, graphs.run("numba", outputs, b.tensors))


@each_device
@pytest.mark.slow
def test_a_real_model(device, smol):
    model = qcandle.load(smol, device=device)
    assert "Paris" in model.generate("The capital of France is", max_tokens=2, temperature=0).text
