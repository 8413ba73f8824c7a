import json
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import raw_files, references, talker, tiny
from support.checkpoints import write_checkpoint
from support.packages import imported
from support.processes import fails, run

import qcandle


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def test_inspect(talker_path):
    found, theirs = json.loads(run("inspect", talker_path, "--json").stdout), tensors_of(talker_path)
    assert [(t["name"], t["type"], t["bytes"]) for t in found["tensors"]] == [
        (name, t.tensor_type.name, t.n_bytes) for name, t in theirs.items()
    ]
    assert found["memory"]["cache_bytes_per_token"] == 2 * 2 * 16 * 4
    assert "bits per weight" in run("inspect", talker_path).stdout

    one, values = (
        json.loads(run("inspect", talker_path, "output.weight", "--json").stdout),
        references.decode("Q8_0", theirs["output.weight"].data),
    )
    assert [one[key] for key in ("min", "max", "mean", "std")] == pytest.approx(
        [values.min(), values.max(), values.mean(), values.std()], abs=1e-6
    )
    assert "first values" in run("inspect", talker_path, "--tensor", "output_norm.weight").stdout
    fails("inspect", talker_path, "nothing", saying="no tensor 'nothing'")


def test_inspect_shows_odd_files_harmlessly(tmp_path):
    keys = [*raw_files.KEYS, ("\x1b[2J", raw_files.F32, float("nan"))]
    (tmp_path / "m").write_bytes(raw_files.gguf_bytes(keys, [("strange", (2, 32), 200, bytes(64))]))
    assert "\\x1b[2J" in run("inspect", tmp_path / "m").stdout
    assert json.loads(run("inspect", tmp_path / "m", "--json").stdout)["tensors"][0]["type"] == 200


def test_quantize_from_a_folder_with_an_override_and_in_shards(tmp_path):
    _, weights = write_checkpoint(tmp_path / "hf")
    flags = ("--type", "q4_0", "--tensor-type", r"blk\.1\.ffn=Q5_1", "--split-size", "100K")
    assert "warning" not in run("quantize", tmp_path / "hf", tmp_path / "m.gguf", *flags).stderr
    first, second = sorted(tmp_path.glob("m-*"))
    written = tensors_of(first) | tensors_of(second)
    for name, kind in {
        "blk.0.attn_q.weight": "Q4_0",
        "blk.1.ffn_up.weight": "Q5_1",
        "output_norm.weight": "F32",
    }.items():
        assert written[name].data.tobytes() == gguf.quantize(weights[name], gguf.GGMLQuantizationType[kind]).tobytes()
    assert "already quantized" in run("quantize", second, tmp_path / "again.gguf").stderr
    fails("quantize", first, tmp_path / "x", "--type", "Q7", saying="Q4_K_M")
    fails("quantize", first, tmp_path / "x", "--tensor-type", "typo=Q8_0", saying="'typo'")


def test_quantize_upgrades_a_legacy_file(tmp_path):
    (tmp_path / "old.bin").write_bytes(raw_files.ggml_bytes("ggjt", 3))
    assert run("quantize", tmp_path / "old.bin", tmp_path / "new.gguf", "--type", "F16").returncode == 0
    old, new = (
        qcandle.load(tmp_path / name).generate("hello", max_tokens=9, seed=0) for name in ("old.bin", "new.gguf")
    )
    assert (old, gguf.GGUFReader(tmp_path / "new.gguf").fields["GGUF.version"].contents()) == (new, 3)


def test_both_forms_of_importance_matrix(tmp_path):
    metadata, weights = talker.contents()
    source, name, means = (
        tiny.write(tmp_path / "m", metadata, weights),
        "blk.0.attn_q.weight",
        np.arange(96, dtype="f4") ** 2,
    )
    tiny.write(
        tmp_path / "new", {"general.type": "imatrix"}, {f"{name}.in_sum2": 4 * means, f"{name}.counts": np.float32([4])}
    )
    (tmp_path / "old").write_bytes(
        struct.pack("<2i", 1, len(name)) + name.encode() + struct.pack("<2i", 2, 96) + (2 * means).tobytes()
    )
    for form in ("new", "old"):
        assert run("quantize", source, tmp_path / "q", "--type", "Q4_0", "--imatrix", tmp_path / form).returncode == 0
        stored = tensors_of(tmp_path / "q")[name].data.tobytes()
        assert (
            qcandle.quantize(weights[name], "Q4_0", means).data.tobytes()
            == stored
            != qcandle.quantize(weights[name], "Q4_0").data.tobytes()
        )
    fails("quantize", source, tmp_path / "q", "--imatrix", source, saying="not an importance matrix")


def test_dequantize(talker_path, tmp_path):
    assert "permuted" in run("dequantize", talker_path, tmp_path / "m.safetensors").stderr
    assert run("dequantize", talker_path, tmp_path / "m.gguf", "--type", "F16").returncode == 0
    exact, halves = load_file(tmp_path / "m.safetensors"), tensors_of(tmp_path / "m.gguf")
    for name, tensor in tensors_of(talker_path).items():
        np.testing.assert_array_equal(exact[name], gguf.dequantize(tensor.data, tensor.tensor_type))
        np.testing.assert_array_equal(halves[name].data, exact[name].astype("f2" if exact[name].ndim > 1 else "f4"))


def test_edit_keeps_types_and_tensors(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(raw_files.gguf_bytes(raw_files.KEYS[:7], raw_files.TENSORS))
    (tmp_path / "t").write_text("{{ x }}\n")
    changes = [
        "a.byte=9",
        "a.double=2",
        "a.flag=false",
        "general.name=7",
        "llama.rope.freq_base=500",
        "mine=[1, 2]",
        "words=a=b",
    ]
    flags = [part for change in changes for part in ("--set", change)]
    assert run("edit", path, path, *flags, "--remove", "a.short", "--chat-template", tmp_path / "t").returncode == 0
    fields = {key: (field.types[-1].name, field.contents()) for key, field in gguf.GGUFReader(path).fields.items()}
    assert [fields[change.split("=")[0]] for change in changes] == [
        ("UINT8", 9),
        ("FLOAT64", 2),
        ("BOOL", False),
        ("STRING", "7"),
        ("FLOAT32", 500),
        ("INT32", [1, 2]),
        ("STRING", "a=b"),
    ]
    assert ("a.short" in fields, fields["tokenizer.chat_template"][1]) == (False, "{{ x }}\n")
    assert [tensor.data.tobytes() for tensor in tensors_of(path).values()] == [raw for *_, raw in raw_files.TENSORS]
    fails("edit", path, path, "-q", "--set", "a.byte=300", saying="a.byte")
    fails("edit", path, path, "--remove", "typo", saying="'typo'")


def test_several_models_are_compared_with_one_baseline(talker_path, tmp_path):
    metadata, weights = talker.contents()
    exact, coarse = (
        tiny.write(tmp_path / name, metadata, weights, kind) for name, kind in (("f32", "F32"), ("a|b", "Q4_0"))
    )
    ids = np.random.default_rng(0).integers(65, 91, 200).tolist()
    (tmp_path / "text").write_bytes(bytes(ids))
    command = ("perplexity", talker_path, coarse, tmp_path / "text", "--window", 200, "--against", exact)
    found = json.loads(run(*command, "--json").stdout)
    truth = references.llama_states(metadata, weights, ids)[1][100:-1]
    for row, path in zip(found["models"], (talker_path, coarse), strict=True):
        each = references.divergences(truth, qcandle.load(path).context().feed(ids, all_logits=True)[100:-1])
        expected = [each.mean(), np.median(each), np.percentile(each, 99), Path(path).stat().st_size]
        assert [row[key] for key in ("kl_divergence", "kl_median", "kl_99th_percentile", "bytes")] == pytest.approx(
            expected, rel=0.05
        )
    assert (found["baseline"]["bits_per_weight"], round(found["models"][1]["bits_per_weight"], 1)) == (32, 4.6)

    imported("matplotlib")
    lines = run(*command, "--plot", tmp_path / "kl.svg").stdout.splitlines()
    assert [line.split(" | ")[0] for line in lines] == ["| Model", "| ---", "| f32", "| talker.gguf", "| a\\|b"]
    assert f"{found['models'][1]['kl_divergence']:.5f}" in lines[-1]
    assert "<!-- talker -->" in (tmp_path / "kl.svg").read_text(encoding="utf-8")
    fails("perplexity", exact, tmp_path / "text", "--plot", "kl.png", status=2, saying="needs --against")


def test_perplexity_scores_the_second_half_of_each_window(talker_path, tmp_path):
    metadata, weights = talker.contents()
    exact, ids = tiny.write(tmp_path / "f32", metadata, weights), np.random.default_rng(0).integers(65, 91, 450)
    (tmp_path / "text").write_bytes(bytes(ids.tolist()))
    windows = ids[:400].reshape(2, 200)
    predicted = np.stack(
        [references.log_softmax(references.llama_states(metadata, weights, w)[1])[100:-1] for w in windows]
    )
    expected = np.exp(-np.take_along_axis(predicted, windows[:, 101:, None], -1).mean())
    found = json.loads(
        run("perplexity", talker_path, tmp_path / "text", "--window", 200, "--against", exact, "--json").stdout
    )
    assert (found["scored_tokens"], found["other_perplexity"]) == (198, pytest.approx(expected, rel=1e-3))
    assert found["perplexity"] == pytest.approx(expected, rel=0.02)
    assert 0 < found["kl_divergence"] < 0.01
    assert 0.8 < found["top_token_agreement"] <= 1
    fails("perplexity", talker_path, tmp_path / "text", saying="450 tokens")


def test_perplexity_against_a_folder_uses_its_own_precision(tmp_path):
    exact = tiny.write(tmp_path / "exact", *write_checkpoint(tmp_path / "hf"))
    (tmp_path / "text").write_bytes(bytes(np.random.default_rng(0).integers(65, 91, 200).tolist()))
    command = ("perplexity", tmp_path / "hf", tmp_path / "text", "--window", 200, "--json", "--against")
    found, expected = (json.loads(run(*command, truth).stdout) for truth in (tmp_path / "hf", exact))
    assert found["kl_divergence"] == pytest.approx(expected["kl_divergence"], rel=0.02)
    assert found["kl_divergence"] > 1e-5


def test_quantize_starts_from_the_most_precise_file_of_a_folder(tmp_path):
    for kind in ("F16", "Q8_0"):
        tiny.write(tmp_path / f"m-{kind}.gguf", *talker.contents(), matrices=kind)
    done = run("quantize", tmp_path, tmp_path / "out", "--type", "Q4_0")
    assert (done.returncode, "already quantized" in done.stderr) == (0, False)


@pytest.mark.parametrize("number", [0, 1])
def test_a_shard_rewritten_onto_itself_keeps_its_set_whole(tmp_path, number):
    metadata, weights = talker.contents()
    paths = qcandle.save(tmp_path / "m.gguf", weights, metadata, max_shard_bytes=300_000)
    before = [list(tensors_of(path)) for path in paths]
    assert run("edit", paths[number], paths[number], "--set", "general.name=Mine").returncode == 0
    assert run("quantize", paths[number], paths[number], "--type", "Q8_0").returncode == 0
    assert (sorted(tmp_path.iterdir()), [list(tensors_of(path)) for path in paths]) == (paths, before)
    for file in map(qcandle.open, paths):
        assert (file.metadata["general.name"], file.tensors["output.weight"].dtype) == ("Mine", "Q8_0")
