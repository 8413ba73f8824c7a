"""The commands, and how each way of failing ends."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

import qcandle
from qcandle.cli import (
    batch,
    bench,
    chat,
    console,
    embed,
    inspect,
    library,
    options,
    perplexity,
    quantize,
    rewrite,
    run,
    serve,
    tokenize,
    train,
)
from qcandle.errors import QcandleError

app = typer.Typer(
    help="Run, serve, train, inspect and quantize GGUF models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_USING = (run.run, chat.chat, serve.serve, batch.batch, embed.embed, perplexity.perplexity, bench.bench, train.train)
_WRITING = (quantize.imatrix, quantize.quantize, rewrite.dequantize, rewrite.edit)
for command in (*_USING, inspect.inspect, tokenize.tokenize, *_WRITING):
    app.command()(options.flattened(command))
app.command()(library.pull)
app.command("list")(library.list_models)
app.command()(library.rm)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"qcandle {qcandle.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print it and exit.")] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin at import, and calibration has its own
    warnings.showwarning = lambda message, *_, **__: console.notice(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="qcandle")  # ends with 2 for bad usage, 130 for Ctrl-C, and quietly for a closed pipe
    except (QcandleError, OSError) as error:
        console.notice(f"error: {error}")
        sys.exit(1)
    except MemoryError:
        remedy = "train a smaller model, or shorter texts" if "train" in sys.argv[1:2] else "--mmap runs a larger model"
        console.notice(f"error: out of memory; {remedy}")
        sys.exit(1)
