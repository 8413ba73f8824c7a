"""`qcandle run`"""

from __future__ import annotations

import sys
import time
from typing import Annotated, Any

from typer import BadParameter, Option

import qcandle
from qcandle.cli import console, options
from qcandle.errors import InputError


def _user_text(prompt: str | None, file: str | None) -> str:
    if prompt is None and file is None and sys.stdin and sys.stdin.isatty():
        raise BadParameter("give --prompt, or pipe text to standard input")
    if prompt is None:
        return console.read_text(file or "-")
    return prompt if file is None else f"{console.read_text(file).rstrip(chr(10))}\n\n{prompt}"


def _prompt(model: qcandle.Model, text: str, system: str | None, raw: bool) -> Any:
    if raw or not model.tokenizer.chat_template:
        if system is not None:
            raise InputError("--system needs a chat template, and this model has none")
        return text
    if not text.strip():
        raise InputError("the prompt is empty")
    return [*([] if system is None else [{"role": "system", "content": system}]), {"role": "user", "content": text}]


class Stopwatch:
    """A progress callback that notes when the prompt began and ended, leaving out any compiling."""

    def __init__(self, report: console.Reporter) -> None:
        self._report, self._start, self._middle = report, 0.0, 0.0
        self.prompt_tokens = 0

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._report(stage, done, total)
        if (stage == "prompt" and not done) or stage == "compile":
            self._start = time.perf_counter()
        elif stage == "prompt" and done == total:
            self._middle, self.prompt_tokens = time.perf_counter(), total

    def rates(self, done: qcandle.Completion) -> tuple[float | None, float | None]:
        """Tokens per second, where there is something to measure. The first token comes with the prompt."""
        steps = len(done.tokens) - (done.finish_reason != "stop")
        if not self.prompt_tokens:
            return None, None
        generation = round(steps / (time.perf_counter() - self._middle), 1) if steps > 0 else None
        return round(self.prompt_tokens / (self._middle - self._start), 1), generation


def _summary(done: qcandle.Completion, rates: tuple[float | None, float | None]) -> str:
    counts = {"prompt": len(done.prompt_tokens), "generated": len(done.tokens)}
    parts = zip(counts.items(), rates, strict=True)
    return "; ".join(
        f"{name}: {count} tokens" + (f", {rate} tokens/s" if rate else "") for (name, count), rate in parts
    )


def run(
    model: options.Model,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="Default: standard input.")] = None,
    file: Annotated[
        str | None, Option("--file", "-f", help="A document to put before the prompt; - for standard input.")
    ] = None,
    system: options.System = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    max_tokens: options.MaxTokens = None,
    stop: options.Stop = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repeat_penalty: options.RepeatPenalty = None,
    repeat_last_n: options.RepeatLastN = None,
    seed: options.Seed = None,
    threads: options.Threads = None,
    mmap: options.Mmap = False,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Answer a prompt."""
    if raw and system is not None:
        raise BadParameter("--system has no place in a --raw prompt")
    text = _user_text(prompt, file)
    with console.Reporter(quiet=quiet) as report:
        stopwatch = Stopwatch(report)
        loaded = qcandle.load(model, threads=threads, progress=stopwatch, mmap=mmap)
        stream = loaded.stream(
            _prompt(loaded, text, system, raw),
            max_tokens=max_tokens,
            stop=stop,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repeat_penalty=repeat_penalty,
            repeat_last_n=repeat_last_n,
            seed=seed,
        )
        for piece in stream:
            report.clear()
            if not json:
                console.write(piece)
    done = stream.result
    assert done
    rates = stopwatch.rates(done)
    if json:
        counts = {"prompt_tokens": len(done.prompt_tokens), "generated_tokens": len(done.tokens)}
        speeds = {"prompt_tokens_per_second": rates[0], "generated_tokens_per_second": rates[1]}
        console.write_json({"text": done.text, "finish_reason": done.finish_reason, **counts, **speeds})
    elif not done.text.endswith("\n"):
        console.write("\n")
    if not quiet:
        if done.finish_reason == "length":
            is_full = len(done.tokens) != max_tokens
            cause = f"the context of {loaded.context_length} tokens is full" if is_full else f"-n is {max_tokens}"
            console.notice(f"the answer was cut short: {cause}")
        console.notice(_summary(done, rates))
