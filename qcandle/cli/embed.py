"""`qcandle embed`"""

from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from qcandle.cli import console, options
from qcandle.errors import InputError


def embed(
    model: options.Model,
    texts: Annotated[list[str] | None, Argument(help="Default: each line of standard input.")] = None,
    file: Annotated[str | None, Option("--file", "-f", help="Embed each line of this UTF-8 file.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write a NumPy file, and print nothing.")] = None,
    pooling: Annotated[str | None, Option(help="mean, cls or last. Default: the file's.")] = None,
    normalize: Annotated[bool, Option(help="Scale each vector to length 1.")] = True,
    truncate: Annotated[bool, Option("--truncate", help="Cut a text that is too long, and do not refuse it.")] = False,
    quiet: options.Quiet = False,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Print each text's embedding, as a line of JSON."""
    import numpy as np

    from qcandle.storage import replacing

    if texts and file is not None:
        raise BadParameter("give texts or --file, not both")
    if json and output:
        raise BadParameter("give --json or --output, not both")
    texts = texts or _lines(file or "-")
    with console.Reporter(quiet=quiet) as progress:
        loaded = loading.load(model, progress)
        if output:
            with replacing(output) as stored:  # first, so that a bad path costs no work
                np.save(stored, loaded.embed(texts, pooling=pooling, normalize=normalize, truncate=truncate))
            return
        vectors = loaded.embed(texts, pooling=pooling, normalize=normalize, truncate=truncate)
    if json:
        print('{"embeddings": [', end="")  # a vector at a time: as Python's numbers, all would take many times the room
        for index, vector in enumerate(vectors):
            print(", " if index else "", dumps(vector.tolist()), sep="", end="")
        print("]}")
    else:
        for vector in vectors:
            console.write_json(vector.tolist())


def _lines(path: str) -> list[str]:
    """Blank ones too, so that the nth vector is the nth line's."""
    if not (text := console.read_text(path)):
        raise InputError("there is no text to embed")
    return text.removesuffix("\n").split("\n")
