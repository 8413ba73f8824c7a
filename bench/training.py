"""Training's speed and peak memory beside PyTorch's and llm.c's, as TSV. Needs torch, transformers, peft and Linux.

    python bench/training.py lora smol-Q4_K_M.gguf HuggingFaceTB/SmolLM2-135M-Instruct
    python bench/training.py memory shape1b-Q4_K_M.gguf --lengths 512 1024 2048
    python bench/training.py full openai-community/gpt2 --llm-c llm.c/train_gpt2

The engines take turns in every round, each in a new process, whose first step is not timed. A rate is the median over
the rounds, a ratio is the median of qcandle's rate over that engine's in each round, and a peak is the highest resident
size, mapped files included. The loss is the last step's. llm.c's is of other batches, since it shuffles its own data.
"""

import argparse
import os
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from qcandle.backends.cpu import machine

COLUMNS = (
    *("model", "rank", "batch", "length", "engine"),
    *("tokens_per_s", "ratio", "lowest", "highest", "peak_mb", "loss", "threads", "cpu"),
)
STEP_LINE = re.compile(r"step \d+: train loss (?P<loss>\S+) \(took (?P<milliseconds>\S+) ms\)")
RANK = 16
MOST_STEPS = 19  # after so many, llm.c stops to write a sample, which takes minutes


class Workload(NamedTuple):
    rank: int | None  # None trains every weight
    batch: int
    length: int
    threads: int


class Engine(NamedTuple):
    name: str
    command: list[str]
    folder: Path | None = None


class Run(NamedTuple):
    rate: float  # tokens a second
    peak_mb: float
    loss: float


def in_python(name: str, model: str, workload: Workload) -> Engine:
    script = Path(__file__).with_name("training_engines.py")
    flags = [f"--{flag}={value}" for flag, value in workload._asdict().items() if value is not None]
    return Engine(name, [sys.executable, str(script), name, model, *flags])


def llm_c(program: Path) -> Engine:
    """It reads its files from its own folder, and into a pipe it would write nothing for a long time."""
    return Engine("llm.c", ["stdbuf", "-oL", str(program.resolve())], program.parent)


def train(engine: Engine, steps: int, threads: int) -> tuple[list[re.Match[str]], float]:
    """Its reports of so many steps, and its peak memory in MB."""
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(engine.command, cwd=engine.folder, env=environment, stdout=subprocess.PIPE, text=True) as run:
        try:
            reports = list(islice(filter(None, map(STEP_LINE.match, run.stdout)), steps))
            if len(reports) < steps:
                sys.exit(f"error: {engine.name} stopped after {len(reports)} of {steps} steps")
            kibibytes = int(Path(f"/proc/{run.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        finally:
            run.kill()
    return reports, kibibytes * 1024 / 1e6


def measure(engine: Engine, workload: Workload, steps: int) -> Run:
    (_, *timed), peak_mb = train(engine, 1 + steps, workload.threads)
    seconds = median(float(report["milliseconds"]) for report in timed) / 1000
    return Run(workload.batch * workload.length / seconds, peak_mb, float(timed[-1]["loss"]))


def compare(model: str, workload: Workload, peers: list[Engine], rounds: int, steps: int) -> None:
    ours = in_python("qcandle", model, workload)
    train(ours, 1, workload.threads)  # converting the model and compiling the kernels take memory, but only once
    runs: dict[str, list[Run]] = {engine.name: [] for engine in (ours, *peers)}
    for _ in range(rounds):
        for engine in (ours, *peers):
            runs[engine.name].append(measure(engine, workload, steps))

    for name, own in runs.items():
        ratios = [our.rate / their.rate for our, their in zip(runs[ours.name], own, strict=True)]
        speeds = (median(run.rate for run in own), median(ratios), min(ratios), max(ratios))
        what = (Path(model).name.removesuffix(".gguf"), workload.rank or "full", workload.batch, workload.length, name)
        figures = (*(f"{speed:.2f}" for speed in speeds), round(max(run.peak_mb for run in own)), f"{own[-1].loss:.3f}")
        print(*what, *figures, workload.threads, machine.describe(), sep="\t", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measurements = parser.add_subparsers(dest="measurement", required=True)

    def add(name: str, summary: str, model: str, *, rounds: int, steps: int) -> argparse.ArgumentParser:
        measurement = measurements.add_parser(name, help=summary, description=summary)
        measurement.add_argument("model", help=model)
        measurement.add_argument("--threads", type=int, default=2)
        measurement.add_argument("--rounds", type=int, default=rounds)
        measurement.add_argument("--steps", type=int, default=steps, help="timed steps in a round")
        return measurement

    lora = add("lora", "an adapter on 2 by 256 tokens, against PEFT in float32", "a GGUF file", rounds=3, steps=3)
    lora.add_argument("original", help="the hub's name for that model in safetensors")
    memory = add("memory", "an adapter on one text of each length", "a GGUF file", rounds=1, steps=1)
    memory.add_argument("--lengths", type=int, nargs="+", default=[512, 1024, 2048])
    full = add("full", "every weight on 4 by 64 tokens, against PyTorch", "a name on the hub", rounds=3, steps=5)
    full.add_argument("--llm-c", type=Path, help="its built train_gpt2, in the folder with its input files")

    given = parser.parse_args()
    if min(given.threads, given.rounds, given.steps, *getattr(given, "lengths", ())) < 1:
        parser.error("the counts must be positive")
    if program := getattr(given, "llm_c", None):
        if not program.is_file():
            parser.error(f"{program} is not a file")
        if given.steps > MOST_STEPS:
            parser.error(f"llm.c is timed for at most {MOST_STEPS} steps")
    return given


def main() -> None:
    given = parse_arguments()
    print(*COLUMNS, sep="\t", flush=True)
    match given.measurement:
        case "lora":
            workload = Workload(RANK, 2, 256, given.threads)
            compare(given.model, workload, [in_python("PyTorch", given.original, workload)], given.rounds, given.steps)
        case "memory":
            for length in given.lengths:
                compare(given.model, Workload(RANK, 1, length, given.threads), [], given.rounds, given.steps)
        case "full":
            workload = Workload(None, 4, 64, given.threads)  # llm.c's batch, which is fixed in its source
            peers = [in_python("PyTorch", given.model, workload)]
            if given.llm_c:
                peers.append(llm_c(given.llm_c))
            compare(given.model, workload, peers, given.rounds, given.steps)


if __name__ == "__main__":
    main()
