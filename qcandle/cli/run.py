"""`qcandle run`"""

import os
import stat
import sys
import time
from typing import Annotated

from typer import Argument, BadParameter, Option

import qcandle
from qcandle.cli import answers, console, options
from qcandle.cli.chat import chat


def _is_piped() -> bool:
    mode = os.fstat(0).st_mode if sys.stdin else 0
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _user_text(words: list[str] | None, prompt: str | None, file: str | None) -> str:
    """As with Ollama, a question that is given as an argument may be about what is piped in."""
    if words and prompt is not None:
        raise BadParameter("give the question once: as an argument, or with --prompt")
    if words:
        prompt = " ".join(words)
        file = "-" if file is None and _is_piped() else file
    if prompt is None:
        return console.read_text(file or "-")
    document = "" if file is None else console.read_text(file)
    return f"{document.rstrip(chr(10))}\n\n{prompt}" if document else prompt


class _Stopwatch:
    """A progress callback that notes when the prompt began and ended, on a clock that stands still for compiling."""

    def __init__(self, report: console.Reporter) -> None:
        self._report = report
        self._start = 0.0
        self._middle = 0.0
        self.compiles: list[float] = []

    def _now(self) -> float:
        return time.perf_counter() - sum(self.compiles)

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not self._middle:  # after that, the answer has the terminal
            self._report(stage, done, total)
        if stage == "prompt":
            self._start = self._start if done else self._now()
            self._middle = self._now() if done == total else 0.0

    def rates(self, done: "qcandle.Completion") -> tuple[float | None, float | None]:
        """Tokens per second, where there is something to measure. The first token comes with the prompt."""
        if not self._middle:
            return None, None
        steps = len(done.tokens) - (done.finish_reason != "stop")
        generation = round(steps / (self._now() - self._middle), 1) if steps > 0 else None
        return round(len(done.prompt_tokens) / (self._middle - self._start), 1), generation


def _summary(done: "qcandle.Completion", rates: tuple[float | None, float | None]) -> str:
    counts = {"prompt": len(done.prompt_tokens), "generated": len(done.tokens)}
    parts = zip(counts.items(), rates, strict=True)
    return "; ".join(
        f"{name}: {count} tokens" + (f", {rate} tokens/s" if rate else "") for (name, count), rate in parts
    )


def run(
    model: options.Model,
    question: Annotated[list[str] | None, Argument(help="The prompt. Without one, a terminal starts a chat.")] = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="Default: standard input.")] = None,
    file: Annotated[
        str | None, Option("--file", "-f", help="A document to put before the prompt; - for standard input.")
    ] = None,
    system: options.System = None,
    raw: options.Raw = False,
    context_length: options.ContextLength = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
    draft: options.Draft = None,
    *,
    generating: options.Generating,
    loading: options.Loading,
) -> None:
    """Answer a prompt."""
    from qcandle.kernels import compiler

    if not question and prompt is None and file is None and sys.stdin and sys.stdin.isatty():
        if raw or json:
            raise BadParameter("give a prompt, or pipe text to standard input")
        chat(model, system, context_length, quiet, draft, generating=generating, loading=loading)
        return
    text = _user_text(question, prompt, file)
    given = generating.options() if json else answers.for_output(generating.options())
    report = console.Reporter(quiet=quiet)
    stopwatch = _Stopwatch(report)
    with report, compiler.observing(stopwatch.compiles.append):
        loaded = loading.load(model, stopwatch, draft)
        given["context"] = context = loaded.context(max_length=context_length)
        stream = loaded.stream(options.as_prompt(loaded, text, system, raw), **given)
        if json:
            list(stream)
        else:
            answers.write_answer(stream, report)
    done = stream.result
    assert done
    rates = stopwatch.rates(done)
    if json:
        counts = {"prompt_tokens": len(done.prompt_tokens), "generated_tokens": len(done.tokens)}
        speeds = {"prompt_tokens_per_second": rates[0], "generated_tokens_per_second": rates[1]}
        texts = {"text": done.text, "content": done.content, "reasoning": done.reasoning}
        console.write_json({**texts, "finish_reason": done.finish_reason, **counts, **speeds})
    elif not done.content.endswith("\n"):
        console.write("\n")
    if not quiet:
        answers.note_if_cut_short(done, generating.max_tokens, context.max_length)
        console.notice(_summary(done, rates))
