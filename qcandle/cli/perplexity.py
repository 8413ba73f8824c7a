"""`qcandle perplexity`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

import qcandle
from qcandle.cli import comparison, console, options
from qcandle.errors import InputError
from qcandle.progress import Progress
from qcandle.storage import cache_folder

if TYPE_CHECKING:
    from qcandle.calibration.baseline import Baseline
    from qcandle.generation.perplexity import Perplexity


class _Scoring:
    """Models are loaded one at a time."""

    def __init__(self, words: str, window: int, most: int | None, progress: Progress) -> None:
        self._words = words
        self._window = window
        self._most = most
        self._progress = progress
        self._baseline: Baseline | None = None
        self._baselines_windows: list[list[int]] = []

    def _windows(self, model: "qcandle.Model") -> list[list[int]]:
        from qcandle.generation.perplexity import check_window, cut_into_windows

        model._check_generates()
        check_window(self._window, model.context_length)
        ids = model.tokenizer.encode(self._words)
        return cut_into_windows(ids, model.tokenizer._opening, self._window)[: self._most]

    def of_baseline(self, path: Path, loading: options.Loading) -> "Perplexity":
        """As it is: --set, --lora and --cache-type are for the models under test."""
        from qcandle.calibration.baseline import Baseline
        from qcandle.generation.perplexity import perplexity

        model = options.Loading(loading.device, loading.threads, loading.mmap).load(path, self._progress)
        windows = self._baselines_windows = self._windows(model)
        cache_folder().mkdir(parents=True, exist_ok=True)
        self._baseline = Baseline(model, path, windows, cache_folder(), self._progress)
        return perplexity(self._baseline.logits(), windows)

    def of(self, path: Path, loading: options.Loading) -> "Perplexity":
        from qcandle.generation.perplexity import perplexity, scored_rows

        model = loading.load(path, self._progress)
        windows = self._windows(model)
        if self._baseline and windows != self._baselines_windows:
            raise InputError("the two models tokenize the text differently, so they cannot be compared")
        logits = scored_rows(model.context, windows, "logits", self._progress)
        return perplexity(logits, windows, self._baseline.logits() if self._baseline else None)


def _described(name: str, path: Path) -> dict[str, Any]:
    from qcandle.cli.fingerprint import model_files
    from qcandle.convert.plan import bits_per_weight

    bits = bits_per_weight(qcandle.open(path).tensors)
    return {"model": name, "bytes": sum(file.stat().st_size for file in model_files(path)), "bits_per_weight": bits}


def _figures(found: "Perplexity") -> dict[str, Any]:
    return {key: value for key, value in asdict(found).items() if value is not None}


def perplexity(
    models: Annotated[list[str], Argument(help="One or more files, folders or hub names.", show_default=False)],
    text: Annotated[str, Argument(help="A UTF-8 text file; - for standard input.", show_default=False)],
    against: Annotated[str | None, Option(help="A model to take as the truth, in its own precision.")] = None,
    window: Annotated[int, Option("--window", "-c", min=4, help="Tokens in each window.")] = 512,
    windows: Annotated[int | None, Option(min=1, help="Stop after this many.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="A table, even for one model.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw size against KL, as .png, .svg or .pdf.")] = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Measure how well models predict a text, by llama.cpp's method, and how far they are from another."""
    from qcandle.convert.sources import resolve
    from qcandle.cores import thread_count

    if markdown and json:
        raise BadParameter("give --markdown or --json, not both")
    if plot:
        comparison.check_plot(plot, has_baseline=against is not None)
    loading.check()
    words = console.read_corpus(text)
    threads = thread_count(loading.threads)
    with console.Reporter(quiet=quiet) as progress:
        paths = [resolve(name, progress, threads) for name in models]
        rows = [_described(name, path) for name, path in zip(models, paths, strict=True)]  # a bad name fails first
        scoring = _Scoring(words, window, windows, progress)
        baseline = None
        if against is not None:
            truth = resolve(against, progress, threads, original=True)
            baseline = _described(against, truth) | _figures(scoring.of_baseline(truth, loading))
        rows = [row | _figures(scoring.of(path, loading)) for row, path in zip(rows, paths, strict=True)]
    if json:
        only = rows[0] | ({"other_perplexity": baseline["perplexity"]} if baseline else {}) if len(rows) == 1 else {}
        console.write_json(only | {"models": rows} | ({"baseline": baseline} if baseline else {}))
    elif markdown or len(rows) > 1:
        console.write(comparison.markdown(rows, baseline))
    else:
        console.write_table(comparison.summary(rows[0], baseline))
    if plot:
        comparison.plot(rows, plot)
