"""Speed in the situations that a plain rate does not show: `situations.py MODEL [NAME ...]`.

Each figure is a ratio of two things that take turns, as the median over several rounds.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import qcandle
from qcandle.backends.cpu.machine import describe, seconds
from qcandle.runtime.context import Feed, step

Figures = dict[str, float]
IDS = np.random.default_rng(0).integers(100, 20000, 8192).tolist()
PASSAGE = (
    "The harbour town of Veldmark lies on a narrow spit between two estuaries. Its first lighthouse was built of "
    "driftwood in 1741, and burned down twice before the merchants paid for one of granite. Today the fishing fleet "
    "is gone, but every August the townspeople still carry lanterns to the end of the pier and sing to the tide."
)


def ratio(first: Callable[[], float], second: Callable[[], float], rounds: int = 7) -> float:
    """Of two functions that return seconds."""
    first(), second()
    return median(first() / second() for _ in range(rounds))


def timed(run: Callable[..., object], *arguments: Any, **options: Any) -> Callable[[], float]:
    return lambda: seconds(lambda: run(*arguments, **options))


def steps(model: qcandle.Model, tokens: int = 1, count: int = 32) -> float:
    context = model.context()
    context.feed(IDS[:8])
    return seconds(lambda: [step([Feed(context, IDS[:tokens], tokens)]) for _ in range(count)])


def four_tokens(path: Path) -> Figures:
    model = qcandle.load(path)
    return {"a step of 4 tokens / a step of 1": ratio(partial(steps, model, 4), partial(steps, model))}


def sampling(path: Path) -> Figures:
    request = qcandle.load(path)._request(PASSAGE, {"max_tokens": 256, "seed": 0})
    spent = [0.0, 0.0]
    request.begin(has_sequel=False)
    request.take(feed := request.next_feed(512, may_guess=False), step([feed]))
    while not request.answer.finish_reason:
        start = time.perf_counter()
        feed = request.next_feed(1, may_guess=False)
        logits = step([feed])
        spent[1] += time.perf_counter() - start
        spent[0] += seconds(lambda: request.take(feed, logits))
    return {"sampling and detokenizing / a whole token": spent[0] / sum(spent)}


def neighbours(path: Path) -> Figures:
    model = qcandle.load(path)
    single = qcandle.load(path, threads=1)
    generate = timed(model.generate, PASSAGE[:40], max_tokens=64, seed=0, speculate=False)

    def beside_a_process() -> float:
        with subprocess.Popen(
            [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        ) as busy:
            assert busy.stdout
            busy.stdout.readline()
            try:
                return steps(model, count=64)
            finally:
                busy.kill()

    def beside_a_thread() -> float:
        is_done = []

        def spin() -> None:
            while not is_done:
                pass

        threading.Thread(target=spin, daemon=True).start()
        try:
            return generate()
        finally:
            is_done.append(True)

    figures = {
        "rate beside a busy process / one thread's rate": ratio(partial(steps, single, count=64), beside_a_process, 5),
        "time beside a busy Python thread / alone": ratio(beside_a_thread, generate, 5),
    }
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(1)
    return figures | {"CPU seconds in an idle second": time.process_time() - start}


def start_up(path: Path) -> Figures:
    """Needs Numba, only as the yardstick."""

    def run(*arguments: object, **env: str) -> float:
        command = [sys.executable, *map(str, arguments)]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | env))

    def cold() -> float:
        with tempfile.TemporaryDirectory() as empty:
            return warm(QCANDLE_CACHE_DIR=empty)

    warm = partial(run, "-m", "qcandle", "run", path, "--prompt", "Hi", "-n", 1)
    numba = partial(run, "-c", "import numba")
    return {
        "start / import numba": ratio(warm, numba),
        "first start / import numba": ratio(cold, numba, 3),
        "seconds to start": warm(),
    }


def versus_gguf_py(path: Path) -> Figures:
    import gguf

    figures = {"gguf-py's time to open / ours": ratio(timed(gguf.GGUFReader, path), timed(qcandle.open, path), 3)}
    tensors = sorted(
        (t for name, t in qcandle.open(path).tensors.items() if name.startswith("blk")), key=lambda t: t.nbytes
    )
    for name, tensor in {t.dtype.name: t for t in tensors if len(t.shape) == 2}.items():
        theirs = timed(gguf.dequantize, tensor.data, gguf.GGMLQuantizationType[name])
        figures[f"gguf-py's time to dequantize {name} / ours"] = ratio(theirs, timed(tensor.dequantize))
    return figures


def memory(path: Path) -> Figures:
    """Linux only."""
    script = "import qcandle, sys; m = qcandle.load(sys.argv[1]); m.generate([1] * int(sys.argv[2]), max_tokens=8)\n"
    script += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], m._config.cache_bytes_per_token)"
    figures = {}
    for tokens in (512, 5120):
        peak, cache = map(int, subprocess.check_output([sys.executable, "-c", script, path, str(tokens)]).split())
        figures[f"MB beyond the file and the cache, {tokens} tokens"] = (
            peak * 1024 - path.stat().st_size - cache * tokens
        ) / 1e6
    return figures


def scoring(path: Path) -> Figures:
    model = qcandle.load(path)
    endings = [IDS[600 + 3 * n : 603 + 3 * n] for n in range(4)]
    return {
        "4 continuations / 1": ratio(timed(model.score, IDS[:500], endings), timed(model.score, IDS[:500], endings[:1]))
    }


def adapter(path: Path) -> Figures:
    file = qcandle.open(path)
    random = np.random.default_rng(0)
    shapes = {name: t.shape for name, t in file.tensors.items() if name.startswith("blk") and len(t.shape) == 2}
    factors = {f"{name}.lora_a": (16, shape[1]) for name, shape in shapes.items()}
    factors |= {f"{name}.lora_b": (shape[0], 16) for name, shape in shapes.items()}
    keys = {"general.architecture": file.metadata["general.architecture"], "adapter.type": "lora"}
    with tempfile.TemporaryDirectory() as folder:
        qcandle.save(
            f"{folder}/a", {name: random.normal(0, 0.01, shape).astype("f2") for name, shape in factors.items()}, keys
        )
        adapted = qcandle.load(path, adapters={f"{folder}/a": 1.0})
    return {
        "a step with a rank-16 adapter / without": ratio(partial(steps, adapted), partial(steps, qcandle.load(path)))
    }


def batching(path: Path) -> Figures:
    """The second figure needs llama-cpp-python."""
    from llama_peer import LlamaCpp

    model = qcandle.load(path)
    peer = LlamaCpp(path, length=2048, threads=qcandle.load(path, mmap=True)._runner.threads, texts=8)
    endless = {
        "max_tokens": 64,
        "seed": 0,
        "speculate": False,
        "logit_bias": dict.fromkeys(model.tokenizer._vocabulary.turn_ends, -np.inf),
    }
    eight, one = (timed(model.generate_many, [[token] for token in IDS[:count]], **endless) for count in (8, 1))

    def theirs() -> float:
        return min(seconds(lambda: peer.decode_together(IDS[:8], 64, flash_attention=flash)) for flash in (True, False))

    return {
        "rate of 8 requests / of 1": 8 * ratio(one, eight, 5),
        "rate of 8 requests / llama.cpp's": ratio(theirs, eight, 3),
    }


def speculation(path: Path) -> Figures:
    """The prompt is read beforehand. Random weights do not copy by themselves, so one case makes them."""
    model = qcandle.load(path)
    figures = {}
    copy = f"{PASSAGE}\n\n{PASSAGE}\n\n{PASSAGE[:22]}"
    passage = model.tokenizer.encode(PASSAGE)

    def force_a_copy(ids: list[int], logits: Any) -> Any:
        logits[ids[-len(passage)]] += 1000
        return logits

    cases: dict[str, tuple[Any, dict[str, Any]]] = {
        "copying of its own accord": (copy, {"temperature": 0}),
        "made to copy": (passage, {"logits_processor": force_a_copy}),
        "not copying": ("Once upon a time, in a land", {}),
    }
    for name, (prompt, options) in cases.items():
        generate = partial(timed, model.generate, prompt, max_tokens=64, seed=0, context=model.context(), **options)
        figures[f"rate with speculation / without, {name}"] = ratio(generate(speculate=False), generate(speculate=True))
    return figures


def cache_type(path: Path) -> Figures:
    halves, bytes_ = (qcandle.load(path, cache_type=name).context() for name in ("F16", "Q8_0"))

    def at_depth(context: qcandle.Context, feeds: list[list[int]]) -> float:
        context.rewind(4096)
        return seconds(lambda: [context.feed(ids) for ids in feeds])

    for context in (halves, bytes_):
        context.feed(IDS[:4096])
    return {
        f"{name} rate with a Q8_0 cache / F16, at a depth of 4,096": ratio(
            partial(at_depth, halves, feeds), partial(at_depth, bytes_, feeds), rounds=5
        )
        for name, feeds in (("prompt", [IDS[:512]]), ("generation", [[token] for token in IDS[:32]]))
    }


def numba_device(path: Path) -> Figures:
    cpu, numba = (partial(steps, qcandle.load(path, device=name), count=64) for name in ("cpu", "numba"))
    return {"generation rate on numba / on cpu": ratio(cpu, numba)}


SITUATIONS = (
    four_tokens,
    sampling,
    neighbours,
    start_up,
    versus_gguf_py,
    memory,
    scoring,
    adapter,
    batching,
    speculation,
    cache_type,
    numba_device,
)

if __name__ == "__main__":
    by_name = {situation.__name__: situation for situation in SITUATIONS}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(by_name):
        sys.exit(f"usage: situations.py MODEL [{' | '.join(by_name)}] ...")
    for chosen in sys.argv[2:] or by_name:
        for what, figure in by_name[chosen](Path(sys.argv[1])).items():
            print(Path(sys.argv[1]).stem, what, f"{figure:.3f}", describe(), sep="\t", flush=True)
