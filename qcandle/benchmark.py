"""A model's rates, set against what this machine could do at best."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from statistics import median

from qcandle.agreement import Agreement, check_agreement
from qcandle.backends.cpu import machine
from qcandle.backends.cpu.plan import Job, profiling
from qcandle.errors import InputError
from qcandle.graph.costs import Cost, step_cost
from qcandle.kernels import compiler
from qcandle.model import Model
from qcandle.progress import Progress
from qcandle.runtime.context import CHUNK
from qcandle.runtime.runner import Runner
from qcandle.speed import Workload, measure


@dataclass(frozen=True)
class Profile:
    seconds: dict[str, float]  # for the whole prompt, or for one generated token
    serial_share: float  # Python, and jobs of a single unit


@dataclass(frozen=True)
class Phase:
    tokens: int
    tokens_per_second: float
    slowest: float
    fastest: float
    # The rest are counted from the cpu device's jobs, or for a GPU from the graph.
    gb_s: float | None = None  # weights and cache, read once in each step
    memory_share: float | None = None
    gmac_s: float | None = None  # of the weights' products
    arithmetic_share: float | None = None
    profile: Profile | None = None


@dataclass(frozen=True)
class Report:
    cpu: str
    device: str
    threads: int
    depth: int
    load_seconds: float
    compile_seconds: float
    memory_ceiling_gb_s: float
    arithmetic_ceiling_gmac_s: float
    prompt: Phase
    generation: Phase
    gpu: str | None  # if there is one, the ceilings are its own
    check: dict[str, Agreement] | None  # with the cpu device, for the prompt and for generation


class _Tally:
    """What the jobs of some steps did, and how long they took."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self.serial = self.multiply_adds = self.weight_bytes = 0.0

    def add(self, job: Job, seconds: float) -> None:
        self.seconds[job.name] += seconds
        self.serial += seconds if job.units == 1 else 0
        self.weight_bytes += job.weight_bytes
        self.multiply_adds += job.cost if job.weight_bytes else 0

    def profile(self, wall_seconds: float, per: int) -> Profile:
        python = wall_seconds - sum(self.seconds.values())
        seconds = {name: total / per for name, total in {**self.seconds, "python": python}.items()}
        return Profile(seconds, (self.serial + python) / wall_seconds)


def _tallies(model: Model, workload: Workload, vocabulary_size: int) -> list[tuple[_Tally, float]]:
    """For the prompt and for generation: the tally, and the seconds on the wall less the profiler's own."""
    earlier, prompt, generated = workload.ids(vocabulary_size)
    found = []
    context = model.context(max_length=sum(workload))
    if earlier:
        context.feed(earlier)
    for steps in ([prompt], [[token] for token in generated]):
        timed: list[tuple[list[Job], list[float]]] = []
        with profiling(lambda jobs, marks: timed.append((jobs, marks))):
            wall = machine.seconds(lambda: [context.feed(ids).size for ids in steps])
        tally = _Tally()
        for jobs, marks in timed:
            for job, start, end in zip(jobs, marks, marks[1:], strict=False):
                tally.add(job, end - start)
        found.append((tally, wall))
    return found


def _cost(runner: Runner, tokens: int, step: int) -> Cost:
    """Of reading tokens in steps of that size, each of which gives logits if it is the last, or a single token."""
    outputs = runner.network.results["logits"]
    earlier = (tokens - 1) // step
    each = step_cost(outputs, runner.bytes_per_weight, step, 1 if step == 1 else 0)
    last = step_cost(outputs, runner.bytes_per_weight, tokens - earlier * step, 1)
    return Cost(*(earlier * of_each + of_last for of_each, of_last in zip(each, last, strict=True)))


def _ceilings(device: str, threads: int) -> tuple[str | None, Callable[[], tuple[float, float]]]:
    """The name of the device's GPU if it has one, and what measures bytes and multiply-adds per second."""
    if device in ("cpu", "numba"):
        cpu = machine.Ceilings(threads)
        return None, lambda: (cpu.memory(), cpu.arithmetic())
    kind, _, detail = device.partition(":")
    gpu = import_module(f"qcandle.backends.{kind}.machine")
    once = gpu.memory_ceiling(detail), gpu.arithmetic_ceiling(detail)
    return gpu.describe(detail), lambda: once


def benchmark(
    load: Callable[[], Model],
    workload: Workload,
    rounds: int,
    profile: bool,
    progress: Progress,
    load_reference: Callable[[], Model] | None = None,
) -> Report:
    """Given a reference, it first checks the logits against that model's, and raises if they disagree."""
    compiles = list[float]()
    start = time.perf_counter()
    with compiler.observing(compiles.append):
        model = load()
        load_seconds = time.perf_counter() - start - sum(compiles)
        runner = model.context()._runner
        threads = runner.threads
        has_jobs = model.device == "cpu"
        if profile and not has_jobs:
            raise InputError("only the cpu device can be profiled")
        measure(model.context(max_length=sum(workload)).feed, workload._replace(depth=0), runner.vocabulary_size)
    check = None
    if load_reference:
        with load_reference() as reference:
            check = check_agreement(model, reference, workload)
    gpu, measure_ceilings = _ceilings(model.device, threads)
    ceilings = [measure_ceilings()]
    rates = []
    for done in range(rounds):
        progress("measure", done, rounds)
        rates.append(measure(model.context(max_length=sum(workload)).feed, workload, runner.vocabulary_size))
        ceilings.append(measure_ceilings())
    memory, arithmetic = map(median, zip(*ceilings, strict=True))
    tallies = _tallies(model, workload, runner.vocabulary_size) if has_jobs else None

    def phase(index: int, before: int, tokens: int, step: int) -> Phase:
        series = [rate[index] for rate in rates]
        timed = Phase(tokens, median(series), min(series), max(series))
        if tallies:
            tally, wall = tallies[index]
            cost = Cost(tally.multiply_adds, tally.weight_bytes)
            timed = replace(timed, profile=tally.profile(wall, tokens if index else 1) if profile else None)
        elif gpu:
            cost = _cost(runner, tokens, step)
        else:
            return timed
        cache = runner.program.new_cache()
        end = before + tokens
        cache_bytes = sum(cache.bytes_seen(start, min(start + step, end)) for start in range(before, end, step))
        seconds = tokens / median(series)
        traffic = (cost.weight_bytes + cache_bytes) / seconds
        work = cost.multiply_adds / seconds
        return replace(
            timed,
            gb_s=traffic / 1e9,
            memory_share=traffic / memory,
            gmac_s=work / 1e9,
            arithmetic_share=work / arithmetic,
        )

    prompt = phase(0, workload.depth, workload.prompt, CHUNK)
    generation = phase(1, workload.depth + workload.prompt, workload.generated, 1)
    return Report(
        machine.describe(),
        model.device,
        threads,
        workload.depth,
        load_seconds,
        sum(compiles),
        memory / 1e9,
        arithmetic / 1e9,
        prompt,
        generation,
        gpu,
        check,
    )
