"""Every architecture against llama.cpp's logits, which make_expected.py saved."""

from dataclasses import MISSING, fields, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest
from support import references, tiny, variants
from support.devices import gpu_devices

import qcandle
import qcandle.runtime.adapting
from qcandle.backends.cpu.plan import profiling
from qcandle.models.families import FAMILIES, read_config
from qcandle.runtime.context import Feed, step

EXPECTED = np.load(Path(__file__).with_name("expected.npz"))
LIMIT = 1e-5
SHORT = [
    name for name in variants.VARIANTS if not name.endswith(("long", "27b", "32b")) and name not in variants.VARIATIONS
]


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    return cache(lambda name: tiny.write(tmp_path_factory.mktemp("tiny") / f"{name}.gguf", *tiny.contents(name)))


def divergence(name, model):
    logits = model.context().feed(tiny.token_ids(name), all_logits=True)[tiny.kept_positions(name)]
    average = np.median if "experts" in variants.VARIANTS[name][2] else np.mean  # a near tie in routing can flip
    return average(references.divergences(EXPECTED[name], logits))


def test_every_family_has_a_variant():
    assert {architecture for architecture, _, _ in variants.VARIANTS.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", variants.VARIANTS)
def test_logits_are_llama_cpps(name, path_of, each_target):
    assert divergence(name, qcandle.load(path_of(name))) < LIMIT


@pytest.mark.parametrize("name", variants.VARIANTS)
def test_the_numba_device_is_closer_still(name, path_of):
    has_table = read_config(tiny.contents(name)[0]).activation == "gelu"  # llama.cpp looks that up in float16
    assert divergence(name, qcandle.load(path_of(name), device="numba")) < (LIMIT if has_table else 1e-9)


@pytest.mark.parametrize("device", gpu_devices(slow=True))
@pytest.mark.parametrize("name", variants.VARIANTS)
def test_logits_on_a_gpu_are_llama_cpps(name, device, path_of):
    model = qcandle.load(path_of(name), device=device)
    is_deep = name.endswith(("27b", "32b"))  # each layer rounds a prompt to float16
    assert divergence(name, model) < (10 * LIMIT if is_deep else LIMIT)

    reference = qcandle.load(path_of(name))
    divergences = []
    for ids in np.reshape(tiny.token_ids(name)[:12], (3, 4)).tolist():  # so that a flipped route spoils only a third
        context = model.context()
        one_by_one = np.array([context.feed([token]) for token in ids])
        divergences += [*references.divergences(reference.context().feed(ids, all_logits=True), one_by_one)[1:]]
    has_experts = any("_exps" in tensor for tensor in tiny.outline(name)[1])
    assert (np.median if has_experts else np.mean)(divergences) < LIMIT


def test_llama4_begins_a_new_chunk_and_sharpens_its_queries(path_of):
    ids = tiny.token_ids("llama4") * 28
    context = qcandle.load(path_of("llama4"), metadata={"llama4.context_length": len(ids)}).context()
    context.feed(ids[:8180])
    logits = context.feed(ids[8180:], all_logits=True)[::10]
    assert np.median(references.divergences(EXPECTED["llama4-past-a-chunk"], logits)) < LIMIT / 10


def _ablations(config):
    """Each setting that makes this family, turned off alone. Those that change the set of tensors are left out."""
    for field in fields(config):
        is_setting = field.name in (
            "layer_norm",
            "embedding_scale",
            "branch_scale",
            "logit_scale",
            "expert_gating",
            "normalize_experts",
            "logit_cap",
            "attention_cap",
            "query_sharpening",
            "activation",
            "up_activation",
            "expert_groups",
        )
        if is_setting and field.default is not MISSING and getattr(config, field.name) != field.default:
            yield field.name, replace(config, **{field.name: field.default})
    ropes = [layer.rope for layer in config.layers if layer.rope]
    changes = {
        "scale": 1.0,
        "yarn": None,
        "magnitude": 1.0,
        "base": 10000.0,
        "half_split": not (ropes and ropes[0].half_split),
    }
    for key, value in changes.items():
        if any(getattr(rope, key) != value for rope in ropes):
            layers = [
                replace(layer, rope=layer.rope and replace(layer.rope, **{key: value})) for layer in config.layers
            ]
            yield key, replace(config, layers=tuple(layers))
    if any(layer.window and layer.window < tiny.POSITIONS for layer in config.layers):
        wider = [replace(layer, window=layer.window and layer.window + 1) for layer in config.layers]
        yield "window", replace(config, layers=tuple(wider))
    if config.experts:
        layers = tuple(replace(layer, experts_used=None) for layer in config.layers)
        yield "experts_used", replace(config, experts_used=1, layers=layers)
    if config.scan:
        yield "norm_epsilon", replace(config, norm_epsilon=0.05)


@pytest.mark.parametrize("name", [name for name in variants.VARIANTS if not name.endswith(("27b", "32b"))])
def test_turning_off_any_setting_is_noticed(name, path_of, monkeypatch):
    ablations = dict(_ablations(read_config(tiny.contents(name)[0])))
    assert ablations
    for idle in {"llama4": ["query_sharpening"], "nemotron_h": ["expert_gating", "normalize_experts"]}.get(name, []):
        del ablations[idle]  # within the first chunk, or with no experts
    for setting, config in ablations.items():
        monkeypatch.setattr(qcandle.runtime.adapting, "read_config", lambda _: config)
        assert divergence(name, qcandle.load(path_of(name))) > 3 * LIMIT, setting


@pytest.mark.parametrize("name", [*SHORT, "llama-rope-freqs-long"])
def test_neutralizing_any_vector_is_noticed(name, path_of):
    vectors = {key: tensor for key, tensor in tiny.contents(name)[1].items() if tensor.ndim == 1}
    for kind in {key.split(".", 2)[-1] if key.startswith("blk") else key for key in vectors}:
        if kind.endswith(("rope_factors_long.weight", "input_scale")):  # this context is short; no input is scaled
            continue
        neutral = {
            key: np.full_like(v, key.endswith(("weight", "scale"))) for key, v in vectors.items() if key.endswith(kind)
        }
        assert divergence(name, qcandle.load(path_of(name), tensors=neutral)) > 3 * LIMIT, kind


@pytest.fixture(scope="module")
def quantized_path_of(tmp_path_factory):
    """Wide enough for blocks, so that activations are rounded and any difference in a last bit grows."""

    def write(name):
        contents = tiny.contents(name, embedding_length=96, feed_forward_length=128)
        return tiny.write(tmp_path_factory.mktemp("tiny") / "q4_0.gguf", *contents, matrices="Q4_0")

    return cache(write)


@pytest.mark.parametrize("name", SHORT)
def test_quantized_logits_are_those_of_the_dequantized_weights(name, quantized_path_of):
    """Routers are floats, as in real files. The CPU differs by its rounding of activations, and numba by nothing."""
    path, ids = quantized_path_of(name), tiny.token_ids(name)[:100]
    floats = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}
    routers = {key: tensor for key, tensor in floats.items() if "gate_inp" in key}

    def logits(device, tensors):
        return qcandle.load(path, device=device, tensors=tensors).context().feed(ids, all_logits=True)

    expected = logits("numba", floats)
    np.testing.assert_array_equal(logits("numba", routers), expected)
    assert np.median(references.divergences(expected, logits("cpu", routers))) < 3e-3


@pytest.mark.parametrize("name", SHORT)
def test_logits_are_bit_identical_however_they_are_made(name, quantized_path_of):
    path, ids = quantized_path_of(name), tiny.token_ids(name)
    whole = qcandle.load(path, threads=1).context().feed(ids, all_logits=True)
    assert np.isfinite(whole).all()

    context, cuts = qcandle.load(path, threads=3).context(), [0, 1, 4, 11, 126, 127, 130, 131, 256, 257, 300]
    chunked = [context.feed(ids[start:end], all_logits=True) for start, end in pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(chunked), whole)
    np.testing.assert_array_equal(qcandle.load(path, threads=2, mmap=True).context().feed(ids), whole[-1])

    model = qcandle.load(path)
    first, second = model.context(), model.context()
    first.feed(ids[:200])
    np.testing.assert_array_equal(step([Feed(first, ids[200:201], 1), Feed(second, ids[:40], 2)]), whole[[200, 38, 39]])


@pytest.mark.parametrize("name", ["gemma2", "starcoder2"])
def test_threads_that_share_a_wide_norm_change_no_bit(name, tmp_path):
    sizes = {"embedding_length": 1608, "attention.key_length": 16, "attention.value_length": 16}
    path, ids = tiny.write(tmp_path / "m", *tiny.contents(name, **sizes)), tiny.token_ids(name)[:12]
    whole = qcandle.load(path, threads=1).context().feed(ids, all_logits=True)

    context, jobs = qcandle.load(path, threads=3).context(), []
    with profiling(lambda ran, _: jobs.extend(ran)):
        chunked = [context.feed(ids[start:end], all_logits=True) for start, end in pairwise([0, 1, 4, 9, 12])]
    assert {job.units for job in jobs if job.name == "norm"} == {3}
    np.testing.assert_array_equal(np.concatenate(chunked), whole)


@pytest.mark.parametrize("device", ["cpu", "numba"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2", "qwen35"])
def test_rewinding_and_copying_are_exact(name, device, quantized_path_of):
    model, ids = qcandle.load(quantized_path_of(name), device=device), tiny.token_ids(name)
    whole, context = model.context().feed(ids, all_logits=True), model.context()
    context.feed(ids[:150] + ids[:100])
    context.rewind(150)
    twin = context.copy()
    context.feed([1, 2, 3])
    context.rewind(100)
    assert (len(twin), twin.tokens, context.tokens) == (150, ids[:150], ids[:100])
    np.testing.assert_array_equal(twin.feed(ids[150:]), whole[-1])
    np.testing.assert_array_equal(context.feed(ids[100:140]), whole[139])


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_context_survives_an_interrupted_step(name, quantized_path_of, monkeypatch):
    model, ids = qcandle.load(quantized_path_of(name)), tiny.token_ids(name)
    context, run = model.context(), qcandle.backends.cpu.plan.Plan.run
    context.feed(ids[:50])

    def interrupted(plan, sizes):
        run(plan, sizes)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(qcandle.backends.cpu.plan.Plan, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            context.feed([5, 6, 7])
    np.testing.assert_array_equal(context.feed(ids[50:60]), model.context().feed(ids[:60]))


def test_experts_in_separate_tensors_give_the_same_logits(path_of, tmp_path):
    metadata, tensors = tiny.contents("mixtral")
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): expert for index, expert in enumerate(tensors.pop(name))}
    apart, stacked = (
        qcandle.load(p).context().feed(range(40))
        for p in (tiny.write(tmp_path / "m", metadata, tensors), path_of("mixtral"))
    )
    np.testing.assert_array_equal(apart, stacked)


@pytest.mark.parametrize("device", ["cpu", "numba"])
def test_the_expert_scale_acts_as_larger_experts_would(path_of, device):
    """llama.cpp reads that key only for other families, so it cannot be the judge."""
    larger = {name: 2.5 * tensor for name, tensor in tiny.contents("mixtral")[1].items() if "down_exps" in name}
    scaled, enlarged = (
        qcandle.load(path_of("mixtral"), device=device, **change).context().feed(range(9))
        for change in ({"metadata": {"llama.expert_weights_scale": 2.5}}, {"tensors": larger})
    )
    np.testing.assert_allclose(scaled, enlarged, atol=0.01)


def test_an_expert_that_takes_more_tokens_than_one_run(path_of):
    model = qcandle.load(path_of("mixtral"), metadata={"llama.expert_used_count": 5})
    ids = (tiny.token_ids("mixtral") * 2)[:512]
    np.testing.assert_array_equal(model.context().feed(ids), model.context().feed(ids, all_logits=True)[-1])
