"""Writing over a file that is mapped, which Windows does not allow as such."""

import gc
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from support.processes import run

import qcandle

OLD = np.arange(4096, dtype=np.float32)
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="elsewhere a rename replaces any file")


@pytest.fixture
def path(tmp_path):
    return qcandle.save(tmp_path / "модель.gguf", {"w": OLD})[0]


def names_beside(path):
    gc.collect()  # Windows keeps an old file until it is unmapped
    return [other.name for other in path.parent.iterdir()]


@pytest.mark.parametrize("mode", [0o644, 0o444])
def test_readers_keep_the_weights_that_they_opened(path, mode):
    path.chmod(mode)
    readers = []
    for factor in (2, 3):
        readers.append(qcandle.open(path).tensors["w"])
        qcandle.save(path, {"w": factor * OLD})
    np.testing.assert_array_equal([*readers, qcandle.open(path).tensors["w"]], [OLD, 2 * OLD, 3 * OLD])
    readers.clear()
    assert names_beside(path) == [path.name]
    assert path.stat().st_mode & stat.S_IWRITE == mode & stat.S_IWRITE


def test_commands_rewrite_a_model_in_place_while_another_process_runs_it(talker_path, tmp_path):
    path = Path(shutil.copy(talker_path, tmp_path))
    model = qcandle.load(path, mmap=True)
    before = model.context().feed([1, 2, 3])
    assert run("edit", path, path, "--set", "general.name=new").returncode == 0
    assert run("quantize", path, path, "--type", "Q4_0").returncode == 0
    np.testing.assert_array_equal(model.context().feed([1, 2, 3]), before)
    del model
    with qcandle.open(path) as file:
        assert (file.metadata["general.name"], file.tensors["blk.0.attn_q.weight"].dtype) == ("new", "Q4_0")
    assert names_beside(path) == [path.name]


@on_windows
def test_a_file_that_another_program_holds_is_left_as_it_was(path):
    with path.open("rb"), pytest.raises(qcandle.QcandleError, match=r"cannot write .*модель"):
        qcandle.save(path, {"w": 2 * OLD})
    assert names_beside(path) == [path.name]
    np.testing.assert_array_equal(qcandle.open(path).tensors["w"], OLD)


@on_windows
def test_the_old_file_comes_back_if_the_new_one_cannot_take_its_name(path, monkeypatch):
    rename = Path.rename

    def refuse_the_new_file(file, name):
        if file.suffix == ".partial":
            raise PermissionError("a virus scanner holds it")
        return rename(file, name)

    monkeypatch.setattr(Path, "rename", refuse_the_new_file)
    with qcandle.open(path), pytest.raises(qcandle.QcandleError, match="virus scanner"):
        qcandle.save(path, {"w": 2 * OLD})
    assert names_beside(path) == [path.name]
    np.testing.assert_array_equal(qcandle.open(path).tensors["w"], OLD)
