import signal
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import run_python
from support.raw_files import KEYS, MATRIX, TENSORS, gguf_bytes

import qcandle
from qcandle import QcandleError


def test_a_file_rewritten_over_itself_keeps_every_byte(tmp_path):
    path, original = tmp_path / "é.gguf", gguf_bytes(KEYS, TENSORS)
    path.write_bytes(original)
    with qcandle.open(path) as file:
        qcandle.save(path, file.tensors, {**file.metadata})
        np.testing.assert_array_equal(file.tensors["halves"], MATRIX)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original, [path])


@pytest.mark.parametrize("alignment", [8, 32, 256])
def test_gguf_py_reads_arrays_of_every_kind(tmp_path, alignment):
    arrays = {code: (MATRIX[:, :7] - 90).astype(code) for code in ("f2", "f4", ">f4", "f8", "i1", "i2", "i4", "i8")}
    qcandle.save(tmp_path / "m", arrays | {"turned": MATRIX.T}, {"general.alignment": alignment})
    theirs, ours = gguf.GGUFReader(tmp_path / "m").tensors, qcandle.open(tmp_path / "m").tensors
    for tensor, expected in zip(theirs, [*arrays.values(), MATRIX.T], strict=True):
        np.testing.assert_array_equal(tensor.data, expected)
        np.testing.assert_array_equal(np.asarray(ours[tensor.name]), expected)


def test_known_keys_get_the_types_that_llama_cpp_demands(tmp_path):
    given_and_stored = {
        "general.architecture": ("llama", "STRING"),
        "tokenizer.ggml.eos_token_id": (np.int32(2), "UINT32"),
        "llama.rope.freq_base": (10000, "FLOAT32"),
        "llama.context_length": (np.int64(8), "UINT32"),
        "tokenizer.ggml.add_bos_token": (1, "BOOL"),
        "tokenizer.ggml.scores": ([0, -1], "FLOAT32"),
        "tokenizer.ggml.token_type": (np.ones(2, np.int64), "INT32"),
        "general.sampling.top_k": (5, "INT32"),
        "mine.big_count": (1 << 40, "INT64"),
        "mine.small": (np.int8(-1), "INT8"),
    }
    qcandle.save(tmp_path / "m", {}, {key: value for key, (value, _) in given_and_stored.items()})
    fields = gguf.GGUFReader(tmp_path / "m").fields
    assert {key: fields[key].types[-1].name for key in given_and_stored} == {
        key: kind for key, (_, kind) in given_and_stored.items()
    }


_SCALARS = [st.integers(-(2**63), 2**63 - 1), st.floats(width=32, allow_nan=False), st.text(), st.booleans()]


@given(st.dictionaries(st.text("abc.", min_size=1), st.one_of(*_SCALARS, *(st.lists(s, min_size=1) for s in _SCALARS))))
def test_any_metadata_is_read_back_by_gguf_py(tmp_path, metadata):
    qcandle.save(tmp_path / "m", {}, metadata)
    fields = gguf.GGUFReader(tmp_path / "m").fields
    assert {key: fields[key].contents() for key in metadata} == metadata == qcandle.open(tmp_path / "m").metadata


@pytest.mark.parametrize(
    ("tensors", "metadata", "saying"),
    [
        ({}, {"tokenizer.ggml.eos_token_id": -1}, "eos_token_id"),
        ({}, {"tokenizer.ggml.eos_token_id": 1.5}, "UINT32"),
        ({}, {"a": [1, "x"]}, "one kind"),
        ({}, {"a": None}, "NoneType"),
        ({}, {"general.alignment": 12}, "power of two"),
        ({"x" * 64: MATRIX}, {}, "63 bytes"),
        ({"w": np.ones(3, complex)}, {}, "complex128"),
    ],
)
def test_what_cannot_be_stored_leaves_nothing(tmp_path, tensors, metadata, saying):
    with pytest.raises(QcandleError, match=saying):
        qcandle.save(tmp_path / "m", tensors, metadata)
    assert not list(tmp_path.iterdir())


def test_shards(talker_path, tmp_path):
    whole = qcandle.open(talker_path)
    paths = qcandle.save(
        tmp_path / "x.gguf", whole.tensors, {**whole.metadata, "general.alignment": 64}, max_shard_bytes=90_000
    )
    assert [path.name for path in paths] == [f"x-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    for index, path in enumerate(paths):
        fields = gguf.GGUFReader(path).fields
        assert [fields[key].contents() for key in ("general.alignment", "split.no", "split.count")] == [64, index, 3]
        np.testing.assert_array_equal(
            qcandle.load(path).context().feed([1, 2]), qcandle.load(talker_path).context().feed([1, 2])
        )
    joined = qcandle.open(paths[1])
    assert len(qcandle.open(*qcandle.save(tmp_path / "one.gguf", joined.tensors, joined.metadata)).tensors) == len(
        whole.tensors
    )
    del fields  # on Windows, gguf-py holds the file in place
    paths[2].rename(tmp_path / "elsewhere")
    with pytest.raises(QcandleError, match=r"x-00003-of-00003\.gguf is missing"):
        qcandle.open(paths[0])


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("is_killed", [True, False])
def test_a_write_that_is_killed_or_finds_no_room_leaves_the_old_file(tmp_path, is_killed):
    script = f"""
import resource, signal, sys, numpy, qcandle
save = qcandle.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {is_killed} else signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    save(sys.argv[1], {{"w": numpy.ones((1000, 1000), "f4")}})
except qcandle.QcandleError as error:
    print(error)
"""
    path = tmp_path / "m.gguf"
    path.write_bytes(b"old")
    done = run_python("-c", script, path)
    assert path.read_bytes() == b"old"
    if is_killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert ("cannot write" in done.stdout, list(tmp_path.iterdir())) == (True, [path])


@pytest.mark.parametrize("limit", range(9_000, 16_000, 777))
def test_no_shard_is_larger_than_asked(tmp_path, limit):
    tensors = {f"t{index}": np.full(501, index, np.float32) for index in range(7)}
    paths = qcandle.save(tmp_path / "x.gguf", tensors, {"long": "x" * 8000}, max_shard_bytes=limit)
    sizes = [path.stat().st_size for path in paths]
    assert limit - 2100 < min(sizes[:-1]) <= max(sizes) <= limit
    assert [tensor.dequantize()[0] for tensor in qcandle.open(paths[0]).tensors.values()] == list(range(7))


def test_a_tensor_larger_than_a_shard_is_named(tmp_path):
    tensors = {"small": np.ones(8, np.float32), "large": np.ones(1000, np.float32)}
    with pytest.warns(UserWarning, match="over 1000 bytes: large$"):
        assert len(qcandle.save(tmp_path / "x.gguf", tensors, max_shard_bytes=1000)) == 2


def test_another_model_does_not_replace_one_shard_of_a_set(tmp_path):
    tensors = {name: np.ones(200, np.float32) for name in "abc"}
    paths = qcandle.save(tmp_path / "x.gguf", tensors, max_shard_bytes=1000)
    with pytest.raises(QcandleError, match="would break the set"):
        qcandle.save(paths[1], {"other": tensors["a"]})
    assert list(qcandle.open(paths[0]).tensors) == list("abc")
