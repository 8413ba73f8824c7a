"""`qcandle perplexity`"""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import qcandle
from qcandle.cli import console, options
from qcandle.errors import InputError


def perplexity(
    model: options.Model,
    text: Annotated[str, Argument(help="A UTF-8 text file; - for standard input.", show_default=False)],
    against: Annotated[str | None, Option(help="A model to take as the truth, in its own precision.")] = None,
    window: Annotated[int, Option("--window", "-c", min=4, help="Tokens in each window.")] = 512,
    windows: Annotated[int | None, Option(min=1, help="Stop after this many.")] = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Measure how well a model predicts a text, by llama.cpp's method."""
    from qcandle.convert.sources import resolve
    from qcandle.cores import thread_count
    from qcandle.generation.perplexity import perplexity as measure

    words = console.read_text(text, newline="").removesuffix("\n")
    with console.Reporter(quiet=quiet) as progress:
        models = [loading.load(model, progress)]
        if against is not None:  # as it is: --set and --lora are for the model under test
            truth = resolve(against, progress, thread_count(loading.threads), original=True)
            models.append(
                qcandle.load(
                    truth, device=loading.device, threads=loading.threads, progress=progress, mmap=loading.mmap
                )
            )
        for loaded in models:
            loaded._check_generates()
        ids = models[0].tokenizer.encode(words)
        if any(other.tokenizer.encode(words) != ids for other in models[1:]):
            raise InputError("the two models tokenize the text differently, so they cannot be compared")
        if window > (shortest := min(loaded.context_length for loaded in models)):
            raise InputError(f"a window has {window} tokens, but the context holds {shortest}; lower --window")
        kept = ids[: windows * window] if windows else ids
        found = measure([loaded.context for loaded in models], kept, models[0].tokenizer._opening, window, progress)
    if json:
        console.write_json({key: value for key, value in asdict(found).items() if value is not None})
        return
    rows = [("perplexity", f"{found.perplexity:.4f} +/- {found.uncertainty:.4f}")]
    rows += [("scored", f"{found.scored_tokens} tokens in {found.windows} windows")]
    if against is not None:
        rows += [
            ("the other's perplexity", f"{found.other_perplexity:.4f}"),
            ("KL divergence", f"{found.kl_divergence:.6f}"),
        ]
        rows += [("same top token", f"{found.top_token_agreement:.2%}")]
    console.write_table(rows)
