"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

_SAMPLING = "Sampling (defaults come from the file, or else are llama.cpp's)"

Model = Annotated[
    str,
    Argument(
        help="A GGUF or GGML file, a folder of safetensors, or a hub name: owner/name, owner/name:Q4_K_M.",
        show_default=False,
    ),
]
Threads = Annotated[int | None, Option("--threads", "-t", min=1, help="Default: the physical cores that you may use.")]
Mmap = Annotated[
    bool, Option("--mmap", help="Run from the file's own pages: slower, but shared, and larger than memory.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Nothing on standard error but errors.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

MaxTokens = Annotated[int | None, Option("--max-tokens", "-n", min=0, help="Default: until the turn ends.")]
System = Annotated[str | None, Option(help="A system message.")]
Stop = Annotated[list[str] | None, Option(help="End before this text. May be repeated.")]
Temperature = Annotated[float | None, Option(min=0, help="0 picks the likeliest token.", rich_help_panel=_SAMPLING)]
TopK = Annotated[int | None, Option(min=0, help="0 for no limit.", rich_help_panel=_SAMPLING)]
TopP = Annotated[float | None, Option(min=0, max=1, help="1 for no limit.", rich_help_panel=_SAMPLING)]
MinP = Annotated[float | None, Option(min=0, max=1, help="0 for no limit.", rich_help_panel=_SAMPLING)]
RepeatPenalty = Annotated[float | None, Option(min=0, help="1 for none.", rich_help_panel=_SAMPLING)]
RepeatLastN = Annotated[int | None, Option(min=-1, help="How far back the penalty looks.", rich_help_panel=_SAMPLING)]
Seed = Annotated[int | None, Option(help="Makes the answer repeatable.", rich_help_panel=_SAMPLING)]

Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a metadata key. May be repeated.")]
ChatTemplate = Annotated[str | None, Option(metavar="FILE", help="Use this Jinja file as the chat template.")]
