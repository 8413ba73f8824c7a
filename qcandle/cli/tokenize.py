"""`qcandle tokenize`"""

from typing import Annotated

from typer import Argument, Option

import qcandle
from qcandle.cli import console, options


def tokenize(
    model: options.Model,
    text: Annotated[str | None, Argument(help="Default: standard input.")] = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="The same, as an option.")] = None,
    chat: Annotated[bool, Option("--chat", help="As a user's message, in the chat template.")] = False,
    add_special: Annotated[bool, Option(help="Add BOS and EOS as the file asks.")] = True,
    parse_special: Annotated[bool, Option("--parse-special", help="Read control tokens in the text.")] = False,
    json: options.Json = False,
) -> None:
    """Show a text's token ids and pieces."""
    from qcandle.convert.sources import open_source

    with console.Reporter() as progress:
        tokenizer = qcandle.Tokenizer(open_source(model, progress).metadata)
    text = next((given for given in (text, prompt) if given is not None), None)
    text = console.read_text("-", newline="") if text is None else text
    if chat:
        ids = tokenizer.encode_chat([{"role": "user", "content": text}])
    else:
        ids = tokenizer.encode(text, add_special=add_special, parse_special=parse_special)
    pieces = [tokenizer._piece(token, special=True).decode("utf-8", "backslashreplace") for token in ids]
    if json:
        console.write_json({"ids": ids, "pieces": pieces})
    else:
        console.write_table([(token, repr(piece)) for token, piece in zip(ids, pieces, strict=True)])
