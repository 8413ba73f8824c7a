"""qcandle as one part of a process, and of a machine."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import fails, run, run_python

MULTIPLY = """
import sys, numpy as np, qcandle
w, x = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
for name in sys.argv[1:]:
    q = qcandle.QTensor(np.resize(np.uint8([0, 60, *range(16)]), (64, 36)), name, (64, 64))
    print(name, (x[0] @ q.T)[:3].tolist())
"""


def multiply(cache, *names, **env):
    done = run_python("-c", MULTIPLY, *names, env={"QCANDLE_CACHE_DIR": str(cache), **env})
    assert done.returncode == 0, done.stderr
    return done.stdout


def entries(cache):
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*") if path.is_file()}


def test_formats_of_one_layout_cached_by_separate_processes_stay_apart(tmp_path):
    first, second = multiply(tmp_path, "Q4_0"), multiply(tmp_path, "IQ4_NL")
    before = entries(tmp_path)
    assert first.split(" ", 1)[1] != second.split(" ", 1)[1]
    assert multiply(tmp_path, "Q4_0", "IQ4_NL") == first + second
    assert entries(tmp_path) == before, "the third process compiled nothing"


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path):
    expected = multiply(tmp_path, "Q4_0")
    for index, path in enumerate(entries(tmp_path)):
        path.write_bytes(path.read_bytes()[: index * 100])
    assert multiply(tmp_path, "Q4_0") == expected
    assert multiply(next(iter(entries(tmp_path))) / "below a file", "Q4_0") == expected


def test_first_runs_at_once(tmp_path):
    with ThreadPoolExecutor(3) as processes:
        assert len(set(processes.map(lambda _: multiply(tmp_path, "Q4_0"), range(3)))) == 1


def test_a_generic_cpu_runs_a_model(talker_path):
    script = "import qcandle, sys; from qcandle.kernels import target\n"
    script += "print(target.current().name, *qcandle.load(sys.argv[1]).context().feed([1, 2, 3])[:4])"
    generic = run_python(
        "-c", script, talker_path, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "QCANDLE_TARGET": ""}
    ).stdout.split()
    assert generic[0] == "portable"
    np.testing.assert_allclose(
        np.float32(generic[1:]), np.float32(run_python("-c", script, talker_path).stdout.split()[1:]), atol=0.1
    )


def test_a_target_that_the_cpu_lacks_is_refused(talker_path):
    fails("run", talker_path, "-p", "x", "-q", env={"QCANDLE_TARGET": "quantum"}, saying="QCANDLE_TARGET")
    assert run("run", talker_path, "-p", "x", "-n", 2, "--threads", 16).returncode == 0


def test_opening_a_file_loads_no_compiler(talker_path):
    script = "import qcandle, sys; qcandle.open(sys.argv[1]).tensors['output.weight'].shape\n"
    script += "print({'llvmlite', 'numba'} & set(sys.modules))"
    assert run_python("-c", script, talker_path).stdout == "set()\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_after_use(talker_path):
    script = """
import os, sys, qcandle
model = qcandle.load(sys.argv[1], threads=3)
before = model.context().feed(range(20))
if not os.fork():
    os._exit(int((model.context().feed(range(20)) != before).any()))
sys.exit(os.wait()[1] or int((model.context().feed(range(20)) != before).any()))
"""
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script, talker_path], timeout=120).returncode == 0


def test_threads_share_a_model(model):
    def answer(seed):
        return model.generate([seed] * 30, max_tokens=40, seed=seed).tokens

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, range(8))) == list(map(answer, range(8)))
