"""Arguments and options that several commands share."""

import dataclasses
import functools
import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

import qcandle
from qcandle.cli import console, settings
from qcandle.errors import InputError
from qcandle.progress import Progress
from qcandle.replies.events import REASONING_FORMATS

if TYPE_CHECKING:
    from qcandle.generation.options import Options


def _reasoning_format(text: str) -> str:
    if text not in REASONING_FORMATS:
        raise BadParameter(f"it is one of {', '.join(REASONING_FORMATS)}")
    return text


Model = Annotated[
    str, Argument(help="A GGUF or GGML file, a folder of safetensors, or a hub name such as owner/name:Q4_K_M.")
]
Threads = Annotated[int | None, Option("--threads", "-t", min=1, help="Default: the physical cores that you may use.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Nothing on standard error but errors and warnings.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a metadata key. May be repeated.")]
ChatTemplate = Annotated[str | None, Option(metavar="FILE", help="Use this Jinja file as the chat template.")]
Lora = Annotated[
    list[str] | None,
    Option(
        metavar="ADAPTER[:SCALE]", help="A LoRA adapter: a GGUF file, a PEFT folder or a hub name. May be repeated."
    ),
]
Speculate = Annotated[bool, Option(help="Guess ahead, from the text or with a draft. On the CPU no token changes.")]
Draft = Annotated[
    str | None,
    Option(metavar="MODEL", help="Guess ahead with a smaller model, or with an mtp- file. It changes no token."),
]
ReasoningFormat = Annotated[
    str | None,
    Option(
        metavar="FORMAT",
        parser=_reasoning_format,
        help="auto sets thoughts apart, and none leaves them in the content.",
    ),
]
System = Annotated[str | None, Option(help="A system message.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")]
ContextLength = Annotated[int | None, Option("--context-length", "-c", min=2, help="Default: the model's own.")]
Parallel = Annotated[int, Option(min=1, max=256, help="Answers that share each step.")]


def _sampling(help: str, *flags: str, **limits: Any) -> Any:
    return Option(
        *flags, help=help, rich_help_panel="Sampling (defaults come from the file, or else are llama.cpp's)", **limits
    )


def _adapter(text: str) -> tuple[str, float]:
    path, _, scale = text.rpartition(":")
    number = settings.parsed(scale)
    return (path, number) if path and isinstance(number, int | float) and not os.path.exists(text) else (text, 1.0)


def adapter_scales(lora: list[str] | None) -> dict[str, float]:
    """An adapter that is named twice counts twice."""
    scales: dict[str, float] = {}
    for source, scale in map(_adapter, lora or []):
        scales[source] = scales.get(source, 0) + scale
    return scales


@dataclasses.dataclass
class Loading:
    device: Annotated[
        str,
        Option(help="cpu; cuda, cuda:1 or cuda:0,1 for NVIDIA's GPUs; metal for Apple's; numba, exact and slower."),
    ] = "cpu"
    threads: Threads = None
    mmap: Annotated[bool, Option("--mmap", help="Run from the file's pages: slower, but it may exceed memory.")] = False
    set_: Set = None
    chat_template: ChatTemplate = None
    lora: Lora = None
    cache_type: Annotated[
        str, Option(metavar="TYPE", parser=str.upper, help="Of keys and values: F16, or Q8_0 for half the memory.")
    ] = "F16"

    def check(self) -> None:
        """A mistyped name should not cost a download."""
        from qcandle.devices import cache_type_named, device_named

        device_named(self.device)
        cache_type_named(self.cache_type, self.device)

    def load(self, source: str | Path, progress: Progress, draft: str | None = None) -> "qcandle.Model":
        from qcandle.convert.adapters import locate_adapters
        from qcandle.convert.sources import resolve
        from qcandle.cores import thread_count

        self.check()
        adapters = adapter_scales(self.lora)
        locate_adapters(adapters, progress)
        path = resolve(source, progress, thread_count(self.threads))
        changes = settings.metadata_changes(
            qcandle.open(path).metadata if self.set_ else {}, self.set_, self.chat_template
        )
        return qcandle.load(
            path,
            device=self.device,
            threads=self.threads,
            progress=progress,
            mmap=self.mmap,
            metadata=changes,
            adapters=adapters,
            cache_type=self.cache_type,
            draft=draft,
        )


@dataclasses.dataclass
class Generating:
    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", min=-1, help="Default, or -1: until the turn ends.")
    ] = None
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None
    template_var: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Such as enable_thinking=false.")] = None
    json_schema: Annotated[
        str | None, Option(metavar="FILE", help="Keep to this JSON Schema: a file, or the JSON.")
    ] = None
    grammar: Annotated[
        str | None,
        Option("--grammar", "--grammar-file", metavar="FILE", help="Keep to this GBNF or Lark: a file, or the text."),
    ] = None
    regex: Annotated[str | None, Option(metavar="PATTERN", help="The whole answer matches this.")] = None
    reasoning_effort: Annotated[
        str | None, Option(metavar="LEVEL", help="none turns thinking off; low, medium or high turns it on.")
    ] = None
    reasoning_format: ReasoningFormat = None
    max_reasoning_tokens: Annotated[
        int | None, Option("--max-reasoning-tokens", "--reasoning-budget", min=-1, help="End a thought after so many.")
    ] = None
    speculate: Speculate = True
    temperature: Annotated[
        float | None, _sampling("0 picks the likeliest token.", "--temperature", "--temp", min=0)
    ] = None
    top_k: Annotated[int | None, _sampling("0 for no limit.", min=0)] = None
    top_p: Annotated[float | None, _sampling("1 for no limit.", min=0, max=1)] = None
    min_p: Annotated[float | None, _sampling("0 for no limit.", min=0, max=1)] = None
    repeat_penalty: Annotated[float | None, _sampling("1 for none.", min=0)] = None
    repeat_last_n: Annotated[int | None, _sampling("How far back the penalty looks.", min=-1)] = None
    seed: Annotated[int | None, _sampling("Makes the answer repeatable; -1 for a random one.")] = None

    def options(self) -> "Options":
        given: Any = dataclasses.asdict(self)
        assignments = settings.pairs(given.pop("template_var"), "--template-var")
        given["template_variables"] = {key: settings.parsed(text) for key, text in assignments}
        if (schema := self.json_schema) is not None:
            try:
                given["json_schema"] = json.loads(
                    schema if schema.lstrip().startswith("{") else console.read_text(schema)
                )
            except (json.JSONDecodeError, RecursionError) as error:
                raise InputError(f"the JSON Schema is not valid JSON: {error}") from None
        if self.grammar is not None and not re.search(r"::=|start\s*:", self.grammar):
            given["grammar"] = console.read_text(self.grammar)
        return given


def as_prompt(model: "qcandle.Model | qcandle.Trainer", text: str, system: str | None, raw: bool) -> Any:
    """A user's message if the model has a template, and otherwise the text itself."""
    if raw and system is not None:
        raise BadParameter("--system has no place in a --raw prompt")
    if raw or not model.tokenizer.chat_template:
        if system is not None:
            raise InputError("--system needs a chat template, and this model has none")
        return text
    if not text.strip():
        raise InputError("the prompt is empty")
    return [*([] if system is None else [{"role": "system", "content": system}]), {"role": "user", "content": text}]


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """Give Typer the fields of a parameter that is a dataclass, such as `Loading`, as options of their own."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)}

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    flat = [parameter for name, parameter in parameters.items() if name not in groups]
    flat += [parameter for group in groups.values() for parameter in inspect.signature(group).parameters.values()]
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]  # so any may lack a default
    wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return wrapper
