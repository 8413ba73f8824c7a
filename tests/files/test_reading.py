import json
import struct

import gguf
import numpy as np
import pytest
from support import raw_files, tiny
from support.raw_files import ARRAY, KEYS, MATRIX, STRING, TENSORS, U8, U32, U64, gguf_bytes

import qcandle
from qcandle import QcandleError


@pytest.fixture
def opened(tmp_path):
    def write_and_open(content, name="model.gguf"):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).write_bytes(content)
        return qcandle.open(tmp_path / name)

    return write_and_open


def test_it_reads_what_gguf_py_reads(talker_path):
    theirs = gguf.GGUFReader(talker_path)
    with qcandle.open(talker_path) as file:
        tensors = dict(file.tensors)
        assert file.metadata == {
            key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
        }
    for tensor in theirs.tensors:  # which outlive the file's closing
        ours = tensors.pop(tensor.name)
        assert (ours.dtype, ours.shape, ours.data.tobytes()) == (
            tensor.tensor_type.name,
            tuple(tensor.shape[::-1]),
            tensor.data.tobytes(),
        )
    assert not tensors


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_version(opened, version):
    file = opened(gguf_bytes(KEYS, TENSORS, version))
    np.testing.assert_array_equal(file.tensors["halves"], MATRIX)
    assert (
        json.dumps(list(file.metadata.values()))
        == r'["llama", 7, -3, 1099511627776, 0.1, 0.5, true, [], [[1, 2], ["x"], []], ["\u00e9", "\udcff\udcfe", ""]]'
    )


@pytest.mark.parametrize("alignment", [8, 16, 64])
def test_alignments_with_every_length_of_header(opened, alignment):
    for length in range(alignment):
        keys = [("general.alignment", U32, alignment), ("pad", STRING, "x" * length)]
        np.testing.assert_array_equal(
            opened(gguf_bytes(keys, TENSORS, alignment=alignment) + bytes(length)).tensors["halves"], MATRIX
        )


def test_a_cut_anywhere_is_called_truncated(opened):
    whole = gguf_bytes(KEYS, TENSORS)
    for length in range(1, len(whole)):
        with pytest.raises(QcandleError, match=rf"truncated.* at least \d+ bytes, and has {length}$"):
            opened(whole[:length])


def _nested(depth):
    return (U8, []) if not depth else (ARRAY, [_nested(depth - 1)])


@pytest.mark.parametrize(
    ("content", "saying"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git-lfs pointer"),
        (struct.pack("<Q", 2) + b"{}", "safetensors file"),
        (b"just some text", "not a GGUF or GGML file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "truncated or damaged"),
        (gguf_bytes([("a", ARRAY, (U8, []))])[:41] + struct.pack("<Q", 1 << 62), "truncated or damaged"),
        (gguf_bytes([("a", ARRAY, _nested(40))]), "nested"),
        (gguf_bytes([("general.alignment", U32, 0)]), "alignment is 0"),
        (gguf_bytes([("a", U8, 1), ("a", U8, 2)]), "'a' is there twice"),
        (gguf_bytes([], TENSORS * 2), "'vector' is there twice"),
        (gguf_bytes([], [("w", (2, 48), 8, bytes(102))]), "not whole Q8_0 blocks"),
        (gguf_bytes([], [("w", (1 << 60, 0), 0, b"")]), "claims the shape"),
        (gguf_bytes([], [("w", (64,), 0, bytes(32)), ("v", (64,), 0, bytes(256))]), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(opened, content, saying):
    with pytest.raises(QcandleError, match=saying):
        opened(content)


def test_paths_that_are_no_whole_file(opened, tmp_path):
    with pytest.raises(QcandleError, match="join the parts"):
        opened(gguf_bytes(KEYS, TENSORS)[:500], "x.gguf.part1of2")
    with pytest.raises(FileNotFoundError, match=r"nothing\.gguf"):
        qcandle.open(tmp_path / "nothing.gguf")
    with pytest.raises(QcandleError, match="directory"):
        qcandle.open(tmp_path)


def test_an_unknown_type_spoils_only_its_tensor(opened, tmp_path):
    file = opened(gguf_bytes(KEYS, [("strange", (2, 32), 200, bytes(range(64))), *TENSORS]))
    assert (file.tensors["strange"].dtype, file.tensors["strange"].shape) == (200, (2, 32))
    np.testing.assert_array_equal(file.tensors["halves"], MATRIX)
    with pytest.raises(QcandleError, match="'strange' has type 200"):
        file.tensors["strange"].dequantize()
    qcandle.save(tmp_path / "copy.gguf", file.tensors, file.metadata)
    assert (tmp_path / "copy.gguf").read_bytes() == (tmp_path / "model.gguf").read_bytes()


@pytest.mark.parametrize("mmap", [False, True])
def test_a_model_names_its_matrix_of_an_unknown_type(opened, talker_path, mmap):
    name = "blk.0.attn_output.weight"
    strange = opened(gguf_bytes(KEYS, [(name, (96, 96), 200, bytes(64))])).tensors[name]
    with pytest.raises(QcandleError, match=f"'{name}' has type 200"):
        qcandle.load(talker_path, tensors={name: strange}, mmap=mmap)


def test_counts_of_any_width_and_a_token_that_is_not_utf8(opened):
    keys = [
        ("tokenizer.ggml.model", STRING, "llama"),
        ("tokenizer.ggml.bos_token_id", U64, 1),
        ("tokenizer.ggml.eos_token_id", U8, 2),
    ]
    keys += [("tokenizer.ggml.tokens", ARRAY, (STRING, ["<unk>", "<s>", "</s>", b"\xc3", b"\xa9", "▁", "a"]))]
    tokenizer = qcandle.Tokenizer(opened(gguf_bytes(keys)).metadata)
    assert (tokenizer.encode("a"), tokenizer.decode([3, 4])) == ([1, 5, 6], "é")


@pytest.mark.parametrize(
    ("magic", "version", "matrices"),
    [("ggml", 0, "F16"), ("ggmf", 1, "F32"), ("ggjt", 1, "F16"), ("ggjt", 2, "Q5_1"), ("ggjt", 3, "Q4_0")],
)
def test_legacy_files_run_as_their_gguf_twins(tmp_path, magic, version, matrices):
    (tmp_path / "old.bin").write_bytes(raw_files.ggml_bytes(magic, version, matrices))
    old, new = (
        qcandle.load(tmp_path / "old.bin"),
        qcandle.load(tiny.write(tmp_path / "new", *raw_files.legacy_contents(), matrices)),
    )
    ids = old.tokenizer.encode("hello é hole")
    assert ids == new.tokenizer.encode("hello é hole")
    assert old.tokenizer.decode(ids) == "hello é hole"
    assert (old.metadata["llama.attention.head_count_kv"], old.metadata["llama.feed_forward_length"]) == (2, 128)
    np.testing.assert_allclose(old.context().feed(ids), new.context().feed(ids), atol=0.02)


@pytest.mark.parametrize(
    ("magic", "version", "matrices"), [("ggmf", 1, "Q4_0"), ("ggjt", 1, "Q5_0"), ("ggjt", 2, "Q8_0")]
)
def test_outdated_blocks_are_refused_by_name(opened, tmp_path, magic, version, matrices):
    file = opened(raw_files.ggml_bytes(magic, version, matrices))
    np.testing.assert_array_equal(
        file.tensors["output_norm.weight"], raw_files.legacy_contents()[1]["output_norm.weight"]
    )
    with pytest.raises(QcandleError, match=f"'blk.0.attn_k.weight' is {matrices} in a layout from before"):
        qcandle.load(tmp_path / "model.gguf")


def test_a_cut_legacy_file_is_called_truncated(opened):
    whole = raw_files.ggml_bytes("ggjt", 3, width=12)
    for length in [*range(4, len(whole), 37), whole.rindex(b"layers.") - 16]:
        with pytest.raises(QcandleError, match="truncated"):
            opened(whole[:length])
