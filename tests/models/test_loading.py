import numpy as np
import pytest
from support import references, talker, tiny
from support.adapters import write_adapter

import qcandle
from qcandle import QcandleError

IDS = tiny.token_ids("llama")[:150]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny") / "llama.gguf", *tiny.contents("llama"))


def logits(source, **options):
    return qcandle.load(source, **options).context().feed(IDS, all_logits=True)


def test_states_and_logits_are_those_of_a_plain_numpy_llama(path, each_target):
    states, expected = references.llama_states(*tiny.contents("llama"), IDS)
    np.testing.assert_allclose(logits(path), expected, atol=0.01)
    np.testing.assert_allclose(qcandle.load(path).context().hidden_states(IDS), states, atol=0.01)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(1, 1, 128), (4, 4, 80), (7, 1, 64), (16, 1, 2), (2, 1, 256), (12, 3, 100)]
)
def test_any_arrangement_of_heads(tmp_path, heads, kv_heads, size):
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": size, "value_length": size}
    contents = tiny.contents("llama", **{f"attention.{key}": value for key, value in sizes.items()})
    context, expected = (
        qcandle.load(tiny.write(tmp_path / "m", *contents)).context(),
        references.llama_states(*contents, IDS)[1],
    )
    np.testing.assert_allclose(context.feed(IDS[:-1]), expected[-2], atol=0.01)
    np.testing.assert_allclose(context.feed(IDS[-1:]), expected[-1], atol=0.01)


def test_missing_keys_take_the_formats_defaults(tmp_path):
    stated = {
        "attention.head_count_kv": 6,
        "attention.key_length": 8,
        "attention.value_length": 8,
        "rope.freq_base": 1e4,
    }
    path = tiny.write(tmp_path / "m", *tiny.contents("llama", **stated))
    np.testing.assert_array_equal(logits(path, metadata=dict.fromkeys(f"llama.{key}" for key in stated)), logits(path))


def test_tied_embeddings_are_held_once(path):
    matrices = qcandle.load(path, tensors={"output.weight": None})._runner.program._weights.matrices.values()
    assert [matrix.rows for matrix in matrices].count(tiny.VOCABULARY) == 1


def test_the_cache_grows_with_use(path):
    context = qcandle.load(path, metadata={"llama.context_length": 160_000}).context()
    context.feed(IDS)
    assert (context.max_length, len(context._sequence.cache._segments[0])) == (160_000, 2)


def test_results_are_the_callers(model):
    context = model.context()
    first = context.feed([1])
    kept = first.copy()
    context.feed([2])[:] = 0
    np.testing.assert_array_equal(first, kept)


@pytest.mark.parametrize(
    ("overrides", "saying"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "'mamba' is not supported.*llama"),
        ({"metadata": {"general.architecture": "clip"}}, "vision projector"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter"),
        ({"metadata": {"llama.block_count": None}}, "no llama.block_count"),
        ({"metadata": {"llama.block_count": "two"}}, "whole number"),
        ({"metadata": {"llama.block_count": 3}}, "no tensor 'blk.2"),
        ({"metadata": {"llama.block_count": 1 << 31}}, "at most"),
        ({"metadata": {"llama.attention.head_count_kv": 4}}, "cannot share"),
        ({"metadata": {"llama.rope.dimension_count": 64}}, "at most 16"),
        ({"metadata": {"llama.embedding_length": 64}}, "has the shape"),
        ({"tensors": {"blk.0.surprise.weight": np.ones(3)}}, "no place.*surprise"),
    ],
)
def test_a_model_that_cannot_run_says_why(path, overrides, saying):
    with pytest.raises(QcandleError, match=saying):
        qcandle.load(path, **overrides)


@pytest.mark.parametrize(
    ("ids", "saying"),
    [
        ([263], "263 is out of range"),
        ([-1], "out of range"),
        ([], "empty"),
        ([1.0], "integers"),
        ([1] * 699, "701 tokens.* 700"),
    ],
)
def test_bad_ids_leave_the_context_as_it_was(model, ids, saying):
    context = model.context()
    context.feed([1, 2])
    with pytest.raises(QcandleError, match=saying):
        context.feed(ids)
    assert (context.tokens, model.context_length) == ([1, 2], talker.CONTEXT_LENGTH)


def test_overrides_give_the_logits_of_a_saved_file(path, tmp_path):
    metadata, tensors = (
        {"llama.rope.freq_base": 1234.567},
        {"blk.1.attn_v.weight": np.random.default_rng(0).random((32, 48))},
    )
    with qcandle.open(path) as file:
        qcandle.save(tmp_path / "m", {**file.tensors, **tensors}, {**file.metadata, **metadata})
    np.testing.assert_array_equal(logits(path, metadata=metadata, tensors=tensors), logits(tmp_path / "m"))
    assert np.abs(logits(path) - logits(tmp_path / "m")).max() > 0.1


@pytest.mark.parametrize("device", ["cpu", "numba"])
@pytest.mark.parametrize("name", ["llama", "phi3", "qwen35"])
def test_adapters_act_as_their_merged_weights(name, device, tmp_path):
    metadata, tensors = tiny.contents(name)
    base = tiny.write(tmp_path / "base", metadata, tensors)
    tensors = {key: tensor for key, tensor in tensors.items() if "conv" not in key}
    (first, one), (second, two) = (write_adapter(tmp_path / str(rank), tensors, rank, name) for rank in (4, 35))
    adapted = logits(base, adapters={first: 0.5, second: -1}, device=device)
    np.testing.assert_allclose(
        adapted, logits(base, tensors={key: tensors[key] + 0.5 * one[key] - two[key] for key in one}), atol=0.01
    )
    assert np.abs(adapted - logits(base)).max() > 0.5


def test_a_mismatched_adapter_is_refused_by_name(path, tmp_path):
    for tensors, architecture, saying in (
        ({"blk.0.attn_q.weight": np.ones((96, 40))}, "llama", "does not fit 'blk.0.attn_q.weight'"),
        ({"blk.7.attn_q.weight": np.ones((96, 48))}, "llama", "'blk.7.attn_q.weight'"),
        ({"blk.0.attn_q.weight": np.ones((96, 48))}, "qwen2", "architecture 'qwen2'"),
    ):
        with pytest.raises(QcandleError, match=saying):
            qcandle.load(path, adapters={write_adapter(tmp_path / "a", tensors, 2, architecture)[0]: 1.0})
    with pytest.raises(QcandleError, match="not a plain LoRA"):
        qcandle.load(path, adapters={path: 1.0})


def test_an_adapters_norm_takes_the_models_place_as_far_as_its_scale(path, tmp_path):
    name, trained = "blk.1.ffn_norm.weight", np.linspace(-1, 2, 48, dtype="f4")
    adapter, _ = write_adapter(tmp_path / "a", {}, 1, "llama", {name: trained})
    halfway = (tiny.contents("llama")[1][name] + trained) / 2
    np.testing.assert_allclose(logits(path, adapters={adapter: 0.5}), logits(path, tensors={name: halfway}), atol=0.01)
    assert np.abs(logits(path, adapters={adapter: 0.5}) - logits(path)).max() > 0.1
    with pytest.raises(QcandleError, match=r"has a vector 'blk.1.ffn_norm.weight' of shape"):
        qcandle.load(path, adapters={write_adapter(tmp_path / "b", {}, 1, "llama", {name: trained[:5]})[0]: 1})


def test_a_tied_output_is_not_adapted_with_its_table(path, tmp_path):
    table = tiny.contents("llama")[1]["token_embd.weight"]
    adapter, updates = write_adapter(tmp_path / "a", {"token_embd.weight": table}, 4, "llama")
    merged = {"token_embd.weight": table + updates["token_embd.weight"], "output.weight": table}
    adapted = logits(path, tensors={"output.weight": None}, adapters={adapter: 1})
    np.testing.assert_allclose(adapted, logits(path, tensors=merged), atol=0.01)


def test_an_adapter_of_something_that_is_not_multiplied_is_refused(tmp_path):
    metadata, tensors = tiny.contents("lfm2")
    adapter, _ = write_adapter(tmp_path / "a", {"blk.0.shortconv.conv.weight": np.ones((48, 3))}, 2, "lfm2")
    with pytest.raises(QcandleError, match=r"'blk.0.shortconv.conv.weight', which cannot be adapted"):
        qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), adapters={adapter: 1})
