"""Adapters in PEFT's layout, and merging. test_travel.py compares them with PEFT itself."""

import ml_dtypes
import numpy as np
import pytest
from support import talker
from support.adapters import write_adapter, write_peft
from support.processes import run

import qcandle
from qcandle import QcandleError
from qcandle.cli.fingerprint import fingerprint
from qcandle.cli.options import Generating, Loading, adapter_scales
from qcandle.convert.adapters import locate_adapters
from qcandle.convert.merge import merged
from qcandle.files.model_file import ModelFile
from qcandle.progress import silent
from qcandle.tensor.qtensor import QTensor, from_array

QUERIES = "model.layers.0.self_attn.q_proj"
KEYS = "model.layers.0.self_attn.k_proj"
UP = "model.layers.1.mlp.up_proj"
SHAPES = {QUERIES: (96, 96), KEYS: (32, 96), UP: (128, 96)}
TABLE = (263, 96)
NANS = {"A": np.full((4, 96), np.nan, "f4"), "B": np.full((96, 4), np.nan, "f4")}


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    """As a real model's matrices have."""
    for module in ("merge", "peft"):
        monkeypatch.setattr(f"qcandle.convert.{module}._ROWS_AT_ONCE", 50)


def in_memory(metadata, arrays):
    return ModelFile(metadata, {name: t if isinstance(t, QTensor) else from_array(t) for name, t in arrays.items()})


def added(scales, contents=None):
    """What merging adds to each tensor that it changes."""
    metadata, arrays = contents or talker.contents()
    file = in_memory(metadata, arrays)
    tensors = merged(file, locate_adapters(scales, silent)).tensors
    changed = [name for name in tensors if tensors[name] is not file.tensors.get(name)]
    return {name: tensors[name].dequantize() - arrays.get(name, arrays["token_embd.weight"]) for name in changed}


def interleaved(rows):
    """The two halves of each head of 16, in turn."""
    return rows[[head + pair + half for head in range(0, len(rows), 16) for pair in range(8) for half in (0, 8)]]


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("use_rslora", "divisor"), [(False, 4), (True, 2)])
def test_strengths_and_the_order_of_rows(tmp_path, dtype, use_rslora, divisor):
    patterns = {"proj": 100, "^layers.*": 100, r"0\.self_attn\.k_proj": 2, "[kq]_proj": 3}  # whole parts; the first
    products = write_peft(tmp_path, SHAPES, dtype=dtype, lora_alpha=6, alpha_pattern=patterns, use_rslora=use_rslora)
    expected = {
        "blk.0.attn_q.weight": 3 * interleaved(products[QUERIES]),
        "blk.0.attn_k.weight": 2 * interleaved(products[KEYS]),
        "blk.1.ffn_up.weight": 6 * products[UP],
    }
    assert_close(added({tmp_path: -0.5}), {name: -0.5 / divisor * update for name, update in expected.items()})


def test_three_projections_go_into_a_fused_matrix(tmp_path):
    metadata, arrays = talker.contents()
    arrays["blk.0.attn_qkv.weight"] = np.vstack([arrays.pop(f"blk.0.attn_{part}.weight") for part in "qkv"])
    products = write_peft(tmp_path, {QUERIES: (96, 96), KEYS: (32, 96)})
    expected = np.vstack([interleaved(products[QUERIES]), interleaved(products[KEYS]), np.zeros((32, 96))])
    assert_close(added({tmp_path: 1}, (metadata, arrays)), {"blk.0.attn_qkv.weight": expected})


def test_a_fused_update_goes_into_three_matrices(tmp_path):
    metadata, arrays = talker.contents("phi3")
    parts = np.split(arrays.pop("blk.0.attn_qkv.weight"), [96, 128])
    names = [f"blk.0.attn_{part}.weight" for part in "qkv"]
    [product] = write_peft(tmp_path, {"model.layers.0.self_attn.qkv_proj": (160, 96)}).values()
    found = added({tmp_path: 1}, (metadata, arrays | dict(zip(names, parts, strict=True))))
    assert_close(found, dict(zip(names, np.split(product, [96, 128]), strict=True)))


@pytest.mark.parametrize(("module", "name"), [("model.embed_tokens", "token_embd"), ("lm_head", "output")])
def test_merging_into_one_end_unties_the_other(tmp_path, module, name):
    contents = talker.contents("qwen3")
    saved = {f"{module}.base_layer.weight": contents[1]["token_embd.weight"].astype(ml_dtypes.bfloat16)}
    product = write_peft(tmp_path, {module: TABLE}, extra=saved)[module]
    assert_close(added({tmp_path: 1}, contents), {"output.weight": 0 * product, f"{name}.weight": product})


@pytest.mark.parametrize(("type_name", "growth"), [("F16", 1.05), ("Q8_0", 1.05), ("Q5_0", 1.3), ("Q4_0", 2)])
def test_one_trained_row_of_a_saved_table_is_told_from_rounding(tmp_path, type_name, growth):
    metadata, arrays = talker.contents()
    table = arrays["token_embd.weight"].copy()
    rounded = arrays | {"token_embd.weight": qcandle.quantize(table, type_name)}
    write_peft(tmp_path, SHAPES, extra={"model.embed_tokens.weight": table})
    assert added({tmp_path: 1}, (metadata, rounded))
    table[200] *= growth
    write_peft(tmp_path, SHAPES, extra={"model.embed_tokens.weight": table})
    with pytest.raises(QcandleError, match="is not this model's table"):
        added({tmp_path: 1}, (metadata, rounded))


def test_a_matrixs_gain_does_not_reach_its_update(tmp_path):
    metadata, arrays = talker.contents()
    arrays["blk.1.ffn_up.scale"] = np.array([4], "f4")
    product = write_peft(tmp_path, {UP: SHAPES[UP]})[UP]
    assert_close(added({tmp_path: 1}, (metadata, arrays)), {"blk.1.ffn_up.weight": product / 4})


def test_harmless_settings_and_a_vision_tower_are_passed_over(tmp_path):
    harmless = {"use_dora": False, "from_the_future": None, "newer": False, "modules_to_save": [], "bias": "all"}
    harmless |= {
        "qalora_group_size": 16,
        "init_lora_weights": "gaussian",
        "lora_dropout": 0.1,
        "task_type": "CAUSAL_LM",
        "unsloth_training_method": "qlora",
        "unsloth_load_in_4bit": True,
    }
    shapes = {"model.language_model.layers.1.mlp.up_proj": (128, 96), "model.vision_tower.layers.0.q_proj": (8, 8)}
    write_peft(tmp_path, shapes, **harmless)
    assert list(added({tmp_path / "adapter_model.safetensors": 1})) == ["blk.1.ffn_up.weight"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("lora_bias", True),
        ("alora_invocation_tokens", [1]),
        ("layer_replication", [[0, 2]]),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["experts.down_proj"]),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "loftq"),
        ("peft_type", "IA3"),
        ("from_the_future", True),
        ("kasa_config", {}),
        ("future_config", {}),
        ("r", 5),
        ("lora_alpha", "16"),
        ("use_rslora", "yes"),
        ("rank_pattern", {"up_proj": 2}),
        ("alpha_pattern", {"(": 2}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, key, value):
    write_peft(tmp_path, SHAPES, **{key: value})
    with pytest.raises(QcandleError, match=f"adapter_config.json: {key}"):
        added({tmp_path: 1})


@pytest.mark.parametrize(
    ("shapes", "extra", "saying"),
    [
        ({}, {f"{UP}.base_layer.bias": np.ones(128, "f4")}, "a trained bias"),
        ({}, {"model.norm.weight": np.ones(96, "f4")}, "a whole tensor, 'model.norm.weight'"),
        ({}, {"lm_head.base_layer.weight": np.ones(TABLE, "f4")}, "is not this model's table"),
        ({}, {"model.embed_tokens.weight": np.ones((264, 96), "f4")}, r"\(264, 96\) is not this model's table"),
        ({}, {f"{UP}.lora_A.weight": np.ones((4, 96), "f4")}, "only one of the two factors"),
        ({}, {f"{UP}.lora_A.weight": np.ones((4, 96), "i1")}, "I8"),
        ({UP: SHAPES[UP]}, {f"{QUERIES}.lora_{side}.weight": NANS[side] for side in "AB"}, "NaN .*attn_q"),
        ({"model.layers.0.mlp.experts.0.up_proj": (8, 96)}, {}, "experts cannot be adapted"),
        ({"model.layers.7.mlp.up_proj": (128, 96)}, {}, "no place for its 'model.layers.7"),
        ({QUERIES: (40, 96)}, {}, "no place for its .*q_proj"),
        ({UP: (128, 64)}, {}, "does not fit 'blk.1.ffn_up.weight'"),
        ({"visual.blocks.0.qkv": (8, 8)}, {}, "adapts no part"),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_named(tmp_path, shapes, extra, saying):
    write_peft(tmp_path, shapes, extra=extra)
    with pytest.raises(QcandleError, match=saying):
        added({tmp_path: 1})


def test_modules_to_save_is_refused_only_where_it_reaches_the_text_model(tmp_path):
    head = {"lm_head.weight": talker.contents()[1]["output.weight"]}
    projector = {"model.multi_modal_projector.linear.weight": np.ones((8, 8), "f4")}
    write_peft(tmp_path, SHAPES, extra=head | projector, modules_to_save=["score", "multi_modal_projector"])
    assert len(added({tmp_path: 1})) == len(SHAPES)
    write_peft(tmp_path, SHAPES, extra=head, modules_to_save=["lm_head"])
    with pytest.raises(QcandleError, match=r'modules_to_save is \["lm_head"\]'):
        added({tmp_path: 1})


def test_what_is_no_usable_adapter_says_what_it_is(tmp_path):
    def refused(saying, source=tmp_path, contents=None):
        with pytest.raises(QcandleError, match=saying):
            added({source: 1}, contents)

    refused("is a path or a hub name, not ''", "")
    refused("has no adapter_config.json")
    write_peft(tmp_path / "checkpoint-5", SHAPES)
    refused("name one of its subfolders: checkpoint-5")
    write_peft(tmp_path, SHAPES)
    refused("not known for 'gemma2'.*convert_lora_to_gguf", contents=talker.contents("gemma2"))
    weights = tmp_path / "adapter_model.safetensors"
    for source in (tmp_path, weights, tmp_path / "adapter_config.json"):
        with pytest.raises(QcandleError, match=r"is a LoRA adapter, not a model.*--lora"):
            qcandle.load(source)
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("truncated or damaged")
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    refused("git lfs pull")
    write_peft(tmp_path, {})
    refused("has no tensors")
    refused("is named adapter_model.safetensors", weights.rename(tmp_path / "mine.safetensors"))
    (tmp_path / "adapter_model.bin").touch()
    refused("a pickle")
    refused("a whole model", (tmp_path / "mine.safetensors").rename(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("keys", "tensor", "saying"),
    [
        ({}, "token_embd.weight", "it is a whole model"),
        ({}, "direction.1", "its adapter.type is not 'lora'"),
        ({"adapter.type": "lora", "adapter.alora.invocation_tokens": [1]}, "a.lora_a", "an activated LoRA"),
    ],
)
def test_a_gguf_file_that_is_no_plain_adapter_says_what_it_is(tmp_path, keys, tensor, saying):
    qcandle.save(tmp_path / "file", {tensor: np.ones((2, 2), "f4")}, {"general.architecture": "llama"} | keys)
    with pytest.raises(QcandleError, match=saying):
        added({tmp_path / "file": 1})


@pytest.mark.parametrize("scale", ["1", None, np.nan, -1e39, pytest.param(10**400, id="huge")])
def test_a_bad_scale_is_named(scale):
    with pytest.raises(QcandleError, match="the scale of a must be a number"):
        locate_adapters({"a": scale}, silent)


def test_a_batch_depends_on_an_adapters_content_and_not_its_place(tmp_path, talker_path):
    def mark(*lora):
        return fingerprint(talker_path, Loading(lora=list(map(str, lora))), Generating(), {})["--lora"]

    for name, rank, alpha in (("one", 4, 4), ("copy", 4, 4), ("stronger", 4, 8)):
        write_peft(tmp_path / name, SHAPES, rank, lora_alpha=alpha)
    write_peft(tmp_path / "other", {UP: SHAPES[UP]})
    assert mark(tmp_path / "one") == mark(tmp_path / "copy")
    assert len({mark(tmp_path / name) for name in ("one", "stronger", "other", "one:2")}) == 4
    assert adapter_scales(["a/b:0.5", "c/d:F16", "a/b"]) == {"a/b": 1.5, "c/d:F16": 1}


@pytest.mark.slow
def test_a_saved_context_needs_the_same_adapter(tmp_path, talker_path):
    for name, alpha in (("one", 4), ("copy", 4), ("stronger", 8)):
        write_peft(tmp_path / name, SHAPES, lora_alpha=alpha)
    context = qcandle.load(talker_path, adapters={tmp_path / "one": 1}).context()
    context.feed([1, 2])
    context.save(tmp_path / "saved")
    assert len(qcandle.load(talker_path, adapters={tmp_path / "copy": 1}).context(path=tmp_path / "saved")) == 2
    with pytest.raises(QcandleError, match="adapters"):
        qcandle.load(talker_path, adapters={tmp_path / "stronger": 1}).context(path=tmp_path / "saved")


def test_quantize_merges_into_tensors_that_it_would_copy(tmp_path, talker_path):
    before = qcandle.open(talker_path).tensors
    up = "blk.1.ffn_up.weight"
    norm = "blk.0.attn_norm.weight"
    product = write_peft(tmp_path / "peft", {UP: SHAPES[UP]})[UP]
    path, updates = write_adapter(tmp_path / "a", {up: before[up].dequantize()}, 2, "llama", {norm: np.ones(96, "f4")})
    adapters = ("--lora", f"{tmp_path / 'peft'}:3", "--lora", path)
    assert "merging" in run("quantize", talker_path, tmp_path / "m.gguf", "--type", "Q8_0", *adapters).stderr
    after = qcandle.open(tmp_path / "m.gguf").tensors
    assert {name for name in before if not np.array_equal(before[name].data, after[name].data)} == {up, norm}
    assert after[up].dtype == "Q8_0"
    np.testing.assert_allclose(after[up], before[up].dequantize() + 3 * product + updates[up], atol=0.005)
    np.testing.assert_allclose(after[norm], 1, atol=1e-6)
