"""Chat templates, in a sandbox with the filters and functions that transformers gives them."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from qcandle.errors import FormatError, InputError, QcandleError
from qcandle.text.template_budget import Budget
from qcandle.text.template_sandbox import BUDGET, Sandbox

MAX_SOURCE_CHARACTERS = 500_000


class _GenerationTag(Extension):
    """Training code uses `{% generation %}` to find the assistant's text. Here it only holds that text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise SecurityError(f"it has {len(source)} characters, and the limit is {MAX_SOURCE_CHARACTERS}")
    functions: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": _now}
    return Sandbox([_GenerationTag, loopcontrols], {"tojson": _to_json}, functions).metered_template(source)


def render(source: str, variables: Mapping[str, Any]) -> str:
    token = BUDGET.set(Budget(variables))
    try:
        return _compiled(source).render(variables)
    except QcandleError:
        raise
    except Exception as error:  # a template can raise anything
        raise FormatError(f"the chat template failed ({error}); a plain prompt (--raw) needs no template") from None
    finally:
        BUDGET.reset(token)
