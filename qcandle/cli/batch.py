"""`qcandle batch`"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import qcandle
from qcandle.cli import console, json_lines, options
from qcandle.cli.fingerprint import fingerprint
from qcandle.cli.journal import Journal
from qcandle.errors import InputError, QcandleError

if TYPE_CHECKING:
    from qcandle.generation.request import Request

_PER_LINE = (
    *("max_tokens", "stop", "seed", "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n"),
    *("presence_penalty", "frequency_penalty", "json_schema", "grammar", "regex", "template_variables"),
    *("reasoning_effort", "max_reasoning_tokens", "tools", "tool_choice", "parallel_tool_calls"),
)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and pandas writes 3.0 in a column that has gaps."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _prompt(model: "qcandle.Model", entry: dict[str, Any], system: str | None, raw: bool) -> Any:
    if (entry.get("prompt") is None) == (entry.get("messages") is None):
        raise InputError('a line must have either a "prompt" or "messages"')
    if isinstance(entry.get("prompt"), str):
        return options.as_prompt(model, entry["prompt"], system, raw)
    if entry.get("prompt") is None and not isinstance(entry["messages"], list):
        raise InputError('"messages" must be a list')
    return entry.get("messages") or _whole(entry.get("prompt")) or []


def batch(
    model: options.Model,
    source: Annotated[
        Path, Argument(metavar="IN.jsonl", help='Lines such as {"prompt": "..."} or {"messages": [...]}.')
    ],
    out: Annotated[Path, Argument(metavar="OUT.jsonl", help="Answers that are here already are not made again.")],
    system: options.System = None,
    raw: options.Raw = False,
    context_length: options.ContextLength = None,
    parallel: options.Parallel = 8,
    quiet: options.Quiet = False,
    draft: options.Draft = None,
    *,
    generating: options.Generating,
    loading: options.Loading,
) -> None:
    """Answer every line of a JSON Lines file. After a kill, the same command goes on where it stopped."""
    from qcandle.convert.sources import resolve
    from qcandle.cores import thread_count
    from qcandle.generation.batching import run_all
    from qcandle.generation.options import for_plain_prompt

    lines = json_lines.read_lines(source)
    if out.exists() and out.samefile(source):
        raise InputError(f"{out} is the input; choose another file for the output")
    defaults = generating.options()
    failures = 0
    origins: dict[Request, tuple[int, dict[str, Any]]] = {}

    def record(number: int, label: dict[str, Any], fields: dict[str, Any]) -> None:
        nonlocal failures
        journal.add(number, label | fields)
        if "error" in fields:
            failures += 1
        progress("answer", len(journal.records), len(lines))

    def requests() -> Iterator["Request"]:
        for number in [number for number in lines if number not in journal.records]:
            label: dict[str, Any] = {}
            try:
                entry = json_lines.parsed(lines[number], 'a "prompt" or "messages"')
                label = {key: entry[key] for key in ("id", "custom_id") if key in entry}
                given: Any = defaults | {key: _whole(entry[key]) for key in _PER_LINE if entry.get(key) is not None}
                given["context"] = loaded.context(max_length=context_length)
                request = loaded._request(_prompt(loaded, entry, system, raw), given)
            except QcandleError as error:
                record(number, label, {"error": str(error)})
            else:
                origins[request] = number, label
                yield request

    with console.Reporter(quiet=quiet) as progress:
        path = resolve(model, progress, thread_count(loading.threads))
        loaded = loading.load(path, progress, draft)
        # A bad flag is the run's error, not every line's.
        loaded._prepared(options.as_prompt(loaded, "?", system, raw), defaults)
        loaded._request([0], for_plain_prompt(defaults) | {"context": loaded.context(max_length=context_length)})
        read: dict[str, Any] = {"system": system, "raw": raw or None, "context_length": context_length}
        read |= {"json_schema": defaults["json_schema"], "grammar": defaults["grammar"]}
        read["chat_template"] = loading.chat_template and loaded.tokenizer.chat_template
        journal = Journal(out, lines, fingerprint(path, loading, generating, read))
        if journal.unchecked:
            console.notice(f"warning: {journal.unchecked} earlier answers do not record their model and settings")
        earlier = len(journal.records)
        progress("answer", earlier, len(lines))
        for request, error in run_all(requests(), parallel):
            done = request.answer.completion()
            counts = {"prompt_tokens": len(done.prompt_tokens), "generated_tokens": len(done.tokens)}
            fields = {"text": done.text, "finish_reason": done.finish_reason, **counts}
            if done.content != done.text:
                fields |= {"content": done.content, "reasoning": done.reasoning, "tool_calls": done.tool_calls}
            record(*origins.pop(request), {"error": str(error)} if error else fields)
        journal.finish()
    if failures or not quiet:
        console.notice(f"{len(lines) - earlier - failures} answered, {failures} failed, {earlier} done before")
