"""Choosing a device, and what must hold on each."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import encoders, references, tiny
from support.devices import HOST_DEVICES, gpu_devices
from support.processes import fails, run, run_python

import qcandle
from qcandle import QcandleError

IDS = tiny.token_ids("llama")[:40]
each_device = pytest.mark.parametrize("device", [*HOST_DEVICES, *gpu_devices(slow=True)])


def test_the_default_is_the_cpu_and_imports_no_numba(talker_path):
    script = "import qcandle, sys; model = qcandle.load(sys.argv[1]); model.generate('x', max_tokens=2)\n"
    assert run_python("-c", script + "print(model.device, 'numba' in sys.modules)", talker_path).stdout == "cpu False\n"


@pytest.mark.parametrize("command", ["run -p x", "chat", "serve --port 0", "bench", "perplexity -", "batch IN OUT"])
def test_every_command_names_the_devices_before_it_looks_for_the_model(command, tmp_path):
    name, *rest = command.split()
    (tmp_path / "IN").touch()
    saying = "there is no device 'tpu'; the devices are cpu, numba"
    fails(name, "missing.gguf", *rest, "--device", "tpu", saying=saying, cwd=tmp_path)


@pytest.mark.parametrize("name", ["cpu:0", "numba:emulated", "cpu:", ":cpu", "", None])
def test_a_malformed_name_is_no_device(name):
    with pytest.raises(QcandleError, match="there is no device"):
        qcandle.load("missing.gguf", device=name)


def test_commands_run_on_numba(talker_path):
    model = qcandle.load(talker_path, device="numba")
    expected = model.generate("hello", temperature=0, max_tokens=8).text
    done = run("run", talker_path, "--raw", "-p", "hello", "-n", 8, "--temperature", 0, "--json", "--device", "numba")
    assert (model.device, json.loads(done.stdout)["text"]) == ("numba", expected)

    bench = "bench", talker_path, "-p", 5, "-n", 2, "--rounds", 1, "--device", "numba"
    generation = json.loads(run(*bench, "--json").stdout)["generation"]
    assert (generation["tokens_per_second"] > 0, generation["gb_s"]) == (True, None)
    fails(*bench, "--profile", saying="only the cpu device")


def test_a_damaged_numba_cache_only_costs_time(tmp_path):
    script = "import numpy as np; from qcandle.backends.numba.layers import silu\n"
    script += "print(silu(np.zeros(1) + 50), len(silu.stats.cache_hits))"

    def printed():
        return run_python("-c", script, env={"QCANDLE_CACHE_DIR": str(tmp_path)}).stdout

    assert [printed(), printed()] == ["[50.] 0\n", "[50.] 1\n"]
    (entry,) = tmp_path.rglob("numba_*")
    saved = entry.read_bytes()
    entry.write_bytes(saved[:1000] + bytes(1000) + saved[2000:])
    assert printed() == "[50.] 0\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_while_numba_compiles(tmp_path):
    script = """
import os, signal, threading, numpy as np
from numba.core.compiler_lock import global_compiler_lock as lock
from qcandle.backends.numba.layers import gelu, silu
thread = threading.Thread(target=gelu, args=(np.zeros(1),))
thread.start()
while thread.is_alive() and lock._lock.acquire(blocking=False):
    lock._lock.release()
if not os.fork():
    signal.alarm(60)
    os._exit(int(silu(np.zeros(1))[0]))
print(os.wait()[1])
"""
    assert run_python("-W", "ignore", "-c", script, env={"QCANDLE_CACHE_DIR": str(tmp_path)}).stdout == "0\n"


def test_a_debugger_can_step_through_numbas_kernels(talker_path):
    script = "import qcandle, sys; print(*qcandle.load(sys.argv[1], device='numba').context().feed([1, 2]))"
    interpreted = run_python("-c", script, talker_path, env={"NUMBA_DISABLE_JIT": "1"}).stdout.split()
    compiled = qcandle.load(talker_path, device="numba").context().feed([1, 2])
    np.testing.assert_allclose(np.float32(interpreted), compiled, atol=1e-6)


def test_numba_is_a_plain_llama_in_float64(tmp_path):
    metadata, tensors = tiny.contents("llama")
    model = qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), device="numba")
    states, logits = references.llama_states(metadata, tensors, IDS)
    np.testing.assert_allclose(model.context().feed(IDS, all_logits=True), logits, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(model.context().hidden_states(IDS), states, rtol=1e-7, atol=1e-9)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_numbas_threads_change_no_bit_and_survive_a_fork(talker_path):
    script = """
import os, sys, qcandle
def logits(threads):
    return qcandle.load(sys.argv[1], device="numba", threads=threads).context().feed([*range(250)] * 2).tolist()
assert logits(1) == logits(3)
if not os.fork():
    os._exit(logits(1) != logits(3))
print(os.wait()[1])
"""
    assert run_python("-W", "ignore", "-c", script, talker_path).stdout == "0\n"


@each_device
@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt2", "qwen35"])
def test_without_mmap_the_file_is_not_read_again(device, name, tmp_path):
    path = tiny.write(tmp_path / "m", *tiny.contents(name, embedding_length=96))
    expected = qcandle.load(path, device=device).context().feed(IDS)
    model = qcandle.load(path, device=device)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(model.context().feed(IDS), expected)


@each_device
@pytest.mark.parametrize("name", ["attn_v", "attn_k", "ffn_gate_inp", "exp_probs_b", "ffn_norm", "output"])
def test_a_nan_weight_is_an_error_that_says_so(device, name, tmp_path):
    metadata, tensors = tiny.contents("minimax-m2")
    next(t for key, t in tensors.items() if key.removeprefix("blk.1.").startswith(f"{name}.")).flat[-1] = np.nan
    context = qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), device=device).context()
    with pytest.raises(QcandleError, match="NaN"):
        context.feed(IDS)
    assert context.tokens == []


@pytest.mark.parametrize("device", gpu_devices(slow=True))
@pytest.mark.parametrize("variant", encoders.VARIANTS)
def test_encoders_on_a_gpu_agree_with_the_cpu(variant, device, tmp_path):
    path = tiny.write(tmp_path / "m", *encoders.contents(variant))
    texts = ["a b c", "the quick brown fox jumps", "z"]
    models = [qcandle.load(path, device=name) for name in (device, "cpu")]
    is_ranker = "cross-encoder" in variant or "reranker" in variant
    found, expected = (model.rerank("d e", texts) if is_ranker else model.embed(texts) for model in models)
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-3 * np.abs(expected).max())


def test_every_use_of_a_damaged_model_says_so(talker_path):
    model = qcandle.load(talker_path, tensors={"output_norm.weight": np.full(96, np.nan, "f4")})
    for use in (lambda: model.generate("x"), lambda: model.score("x", ["y"]), lambda: model.embed("x")):
        with pytest.raises(QcandleError, match="NaN"):
            use()


@each_device
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_cached_nan_does_not_survive_a_rewind(device, name, tmp_path):
    metadata, tensors = tiny.contents(name)
    tensors["token_embd.weight"][0] = np.nan
    model = qcandle.load(tiny.write(tmp_path / "m", metadata, tensors), device=device)
    context = model.context()
    assert np.isnan(context.hidden_states([1, 2, 3, 4, 0, 0, 0])[-1, 4:]).all()
    context.rewind(4)
    np.testing.assert_array_equal(context.feed([5]), model.context().feed([1, 2, 3, 4, 5]))


@pytest.mark.parametrize("use", [lambda c: c.feed([1]), lambda c: c.rewind(0), lambda c: c.copy()])
def test_a_second_thread_on_one_context_gets_an_error(model, use):
    def ids():  # which the first thread reads from inside `feed`
        with ThreadPoolExecutor(1) as other, pytest.raises(QcandleError, match="another thread"):
            other.submit(use, context).result()
        yield from IDS

    context = model.context()
    np.testing.assert_array_equal(context.feed(ids()), model.context().feed(IDS))
