"""The keyword arguments of `generate` and `stream`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, cast

import numpy as np
from numpy.typing import NDArray

from qcandle.runtime.context import Context

Logits = NDArray[np.float32]
Stop = str | int | Iterable[str | int] | None
# A plain prompt could not honour these.
FOR_MESSAGES = ("tools", "reasoning_effort", "max_reasoning_tokens", "continue_final_message")


class Options(TypedDict, total=False):
    """None always means the default. For sampling, that is the file's value, or else llama.cpp's."""

    max_tokens: int | None
    stop: Stop
    context: Context | None
    parse_special: bool | None

    template_variables: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    reasoning_format: str | None
    max_reasoning_tokens: int | None
    continue_final_message: bool | None

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None

    logprobs: int | None  # how many alternatives to give beside each token's own
    logit_bias: Mapping[int, float] | None
    logits_processor: Callable[[list[int], Logits], Logits] | None
    sampler: Callable[[Logits], int] | None
    json_schema: Mapping[str, Any] | None
    grammar: str | None
    regex: str | None
    speculate: bool | None


def for_plain_prompt(options: Options) -> Options:
    """Without those for messages, so that the rest can be tried on any prompt."""
    return cast(Options, {key: value for key, value in options.items() if key not in FOR_MESSAGES})
