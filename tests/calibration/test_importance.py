"""`qcandle imatrix`, and the parts of a model that it runs."""

import re

import gguf
import numpy as np
import pytest
from support import encoders, talker, tiny
from support.processes import fails, run

import qcandle
from qcandle.calibration.importance import sums_of_squares
from qcandle.calibration.parts import CutModel
from qcandle.calibration.walking import Walk
from qcandle.convert.recipes import is_weight_matrix
from qcandle.progress import silent

IDS = np.random.default_rng(0).integers(65, 91, 130).tolist()
NOT_COVERED = re.compile(r"token_embd|attn_kv_b|ffn_\w+\.\d")  # tables, and the layouts of old files
QUICK = ("llama", "qwen3moe", "gemma4")


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def normalized(x, weight, metadata):
    epsilon = metadata[f"{metadata['general.architecture']}.attention.layer_norm_rms_epsilon"]
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight


@pytest.mark.parametrize(
    "variant", [pytest.param(v, marks=() if v in QUICK else pytest.mark.slow) for v in tiny.VARIANTS]
)
def test_a_model_in_parts_gives_its_logits_and_every_matrix_its_input(variant, tmp_path):
    path = tiny.write(tmp_path / "m.gguf", *tiny.contents(variant))
    file = qcandle.open(path)
    model = CutModel(file, threads=1)
    texts = (np.reshape(IDS[:40], (2, 20)) - 65).tolist()
    walk = Walk(model, texts, tmp_path)
    *body, head = model.parts
    for part in body:
        walk.observe(part, lambda *_: None)
    whole = qcandle.load(path, threads=1)
    for ids, steps in zip(texts, walk.outputs(head, head.program([head.output])), strict=True):
        np.testing.assert_array_equal(steps[0][0], whole.context(max_length=20).feed(ids, all_logits=True))

    sums = sums_of_squares(model, file.tensors, texts, tmp_path, silent)
    missing = [name for name, tensor in file.tensors.items() if is_weight_matrix(name, tensor) and name not in sums]
    unused = (
        ["blk.2.attn_k.weight", "blk.2.attn_v.weight"] if variant == "gemma4" else []
    )  # it takes an earlier layer's
    assert [name for name in missing if not NOT_COVERED.search(name)] == unused
    for name, (squares, counts) in sums.items():
        shape = file.tensors[name].shape
        assert squares.shape == (np.prod(shape[:-2]), shape[-1])
        assert counts.sum() % 40 == 0 < counts.sum()


def test_the_file_is_llama_cpps_and_has_the_sums_of_plain_float64(tmp_path):
    metadata, weights = talker.contents()
    source = tiny.write(tmp_path / "m.gguf", metadata, weights)
    (tmp_path / "text.txt").write_bytes(bytes(IDS))
    assert run("imatrix", source, tmp_path / "text.txt", tmp_path / "i.gguf", "--window", 60).returncode == 0
    fields = {key: field.contents() for key, field in gguf.GGUFReader(tmp_path / "i.gguf").fields.items()}
    keys = ("general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size")
    assert [fields[key] for key in keys] == ["imatrix", ["text.txt"], 2, 60]

    exact = qcandle.load(source, device="numba")
    states = np.concatenate([exact.context().hidden_states(IDS[at : at + 60]) for at in (0, 60)], axis=1)
    inputs = {"blk.1.attn_v": normalized(states[1], weights["blk.1.attn_norm.weight"], metadata), "output": states[-1]}
    found = tensors_of(tmp_path / "i.gguf")
    for name, x in inputs.items():
        np.testing.assert_allclose(found[f"{name}.weight.in_sum2"], [(x * x).sum(axis=0)], rtol=2e-3)
        assert found[f"{name}.weight.counts"].tolist() == [[120]]

    done = run("quantize", source, tmp_path / "q.gguf", "--type", "Q4_0", "--imatrix", tmp_path / "i.gguf")
    written = qcandle.open(tmp_path / "q.gguf").metadata
    keys = ("file", "dataset", "entries_count", "chunks_count")
    assert [written[f"quantize.imatrix.{key}"] for key in keys] == ["i.gguf", "text.txt", 15, 2]
    assert "warning" not in done.stderr
    fails("imatrix", source, tmp_path / "text.txt", tmp_path / "i.gguf", saying="fewer than one window of 512")
    fails("imatrix", source, tmp_path / "text.txt", source, saying="is an input")


def test_each_expert_has_the_rows_that_were_routed_to_it(tmp_path):
    """Without attention, the first router's input follows from the embeddings."""
    metadata, weights = talker.contents("qwen3moe")
    weights["blk.0.attn_output.weight"] *= 0
    source = tiny.write(tmp_path / "m.gguf", metadata, weights)
    (tmp_path / "text.txt").write_text("ABBB")
    done = run("imatrix", source, tmp_path / "text.txt", tmp_path / "i.gguf", "--window", 4)
    x = normalized(weights["token_embd.weight"][[65, 66, 66, 66]], weights["blk.0.ffn_norm.weight"], metadata)
    scores = x @ weights["blk.0.ffn_gate_inp.weight"].T
    is_routed = scores >= np.sort(scores)[:, [-metadata["qwen3moe.expert_used_count"]]]
    found = tensors_of(tmp_path / "i.gguf")
    np.testing.assert_allclose(found["blk.0.ffn_up_exps.weight.in_sum2"], is_routed.T @ (x * x), rtol=1e-4)
    assert found["blk.0.ffn_down_exps.weight.counts"][:, 0].tolist() == is_routed.sum(axis=0).tolist()

    unseen = f"{(~is_routed.any(axis=0)).sum()} in blk.0.ffn_"
    assert unseen in done.stderr
    file = qcandle.open(tmp_path / "i.gguf")
    qcandle.save(tmp_path / "i.gguf", {n: t for n, t in file.tensors.items() if "0.attn_q" not in n}, file.metadata)
    warned = run("quantize", source, "--dry-run", "--imatrix", tmp_path / "i.gguf").stderr
    assert (unseen in warned, "does not cover blk.0.attn_q.weight\n" in warned) == (True, True)


def test_an_encoder_sees_a_long_window_whole(tmp_path):
    metadata, weights = encoders.contents("eurobert")
    source = tiny.write(tmp_path / "m.gguf", metadata | {"eurobert.context_length": 600}, weights)
    model = CutModel(qcandle.open(source), threads=1)
    first = []
    for last in (1, 2):
        walk = Walk(model, [[0] * 520 + [last] * 80], tmp_path)
        walk.observe(model.parts[0], lambda *_: None)
        layer = model.parts[1]
        first.append(next(walk.outputs(layer, layer.program([layer.output])))[0][0][0])
    assert not np.allclose(*first, atol=1e-3)


def test_an_input_is_not_overwritten(tmp_path):
    source, text = tiny.write(tmp_path / "m.gguf", *talker.contents()), tmp_path / "text"
    text.write_bytes(bytes(IDS))
    fails("imatrix", tmp_path, text, source, saying="is an input")
    fails("quantize", source, text, "--calibrate", text, saying="is an input")
