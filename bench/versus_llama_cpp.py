"""Prompt and generation rates beside llama.cpp's, as TSV. Needs `pip install ".[bench]"`.

The engines take turns in every round. Rates are medians over the rounds, and ratios are medians of each round's
ratio. llama.cpp gets whichever flash-attention setting is faster, for the prompt and for generation separately.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import qcandle
from qcandle.backends.cpu import machine
from qcandle.cores import thread_count
from qcandle.speed import Rates, Workload, measure

COLUMNS = ("model", "depth", "phase", "qcandle", "llama_cpp", "ratio", "lowest", "highest", "flash", "threads", "cpu")
SETTLE_SECONDS = 0.2  # lets the other engine's threads stop spinning


def compare(path: Path, workload: Workload, threads: int, rounds: int, mmap: bool) -> None:
    from llama_peer import LlamaCpp

    model = qcandle.load(path, threads=threads, mmap=mmap)
    peer = LlamaCpp(path, length=sum(workload), threads=threads)
    engines: dict[str, Callable[[], Callable[[list[int]], object]]] = {
        "qcandle": lambda: model.context(max_length=sum(workload)).feed,
        "on": lambda: peer.fresh_feed(flash_attention=True),
        "off": lambda: peer.fresh_feed(flash_attention=False),
    }
    for fresh_feed in engines.values():  # compiles our kernels, and pages their weights in
        measure(fresh_feed(), Workload(0, min(workload.prompt, 16), min(workload.generated, 2)), peer.vocabulary_size)
    rates: dict[str, list[Rates]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, fresh_feed in engines.items():
            time.sleep(SETTLE_SECONDS)
            rates[name].append(measure(fresh_feed(), workload, peer.vocabulary_size))
    peer.close()
    for index, phase in enumerate(Rates._fields):
        series = {name: [rate[index] for rate in measured] for name, measured in rates.items()}
        flash = "on" if median(series["on"]) >= median(series["off"]) else "off"
        ratios = [ours / theirs for ours, theirs in zip(series["qcandle"], series[flash], strict=True)]
        figures = (median(series["qcandle"]), median(series[flash]), median(ratios), min(ratios), max(ratios))
        cells = (path.stem, workload.depth, phase, *(f"{figure:.2f}" for figure in figures), flash, threads)
        print(*cells, machine.describe(), sep="\t", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth", type=int, default=0, help="tokens of context before the prompt")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--mmap", action="store_true", help="run qcandle from the file's pages")
    options = parser.parse_args()
    if min(options.rounds, options.prompt, options.generate) < 1 or options.depth < 0:
        parser.error("the counts must be positive")
    print(*COLUMNS, sep="\t")
    workload = Workload(options.depth, options.prompt, options.generate)
    try:
        for path in options.models:
            compare(path, workload, thread_count(options.threads), options.rounds, options.mmap)
    except qcandle.QcandleError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error}; install it with: pip install ".[bench]"')


if __name__ == "__main__":
    main()
