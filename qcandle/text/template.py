"""Chat templates, in a sandbox with the filters and functions that transformers gives them."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from types import FrameType
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qcandle.errors import FormatError, InputError, QcandleError

MAX_SECONDS = 5
MAX_CHARACTERS = 1 << 27


class _GenerationTag(Extension):
    """Training code uses `{% generation %}` to find the assistant's text. Here it only holds that text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            too_large = left.bit_length() * (right if operator == "**" else 1) > 4096
        else:
            sizes = [len(x) if isinstance(x, str | list | tuple) else x for x in (left, right)]
            too_large = all(isinstance(size, int) for size in sizes) and sizes[0] * sizes[1] > MAX_CHARACTERS
        if too_large:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols], optimized=False)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(source)


@contextmanager
def _time_limit() -> Iterator[None]:
    """Jinja's sandbox lets a template loop for ever, so look at the clock on each of its lines."""
    deadline = time.monotonic() + MAX_SECONDS
    previous = sys.gettrace()

    def watch(frame: FrameType, *_: object) -> Any:
        if time.monotonic() > deadline:
            raise SecurityError(f"it ran for more than {MAX_SECONDS} seconds")
        return watch if frame.f_code.co_filename == "<template>" else None

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(previous)


def render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        template = _compiled(source)
        pieces = []
        size = 0
        with _time_limit():
            for piece in template.generate(variables):
                pieces.append(piece)
                size += len(piece)
                if size > MAX_CHARACTERS:
                    raise SecurityError(f"it wrote more than {MAX_CHARACTERS} characters")
        return "".join(pieces)
    except QcandleError:
        raise
    except Exception as error:  # a template can raise anything
        raise FormatError(f"the chat template failed ({error}); a plain prompt (--raw) needs no template") from None
