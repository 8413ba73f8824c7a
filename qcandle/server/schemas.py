"""What the bodies of requests share. An unknown field is accepted, unless it is known to change the answer."""

import json
import math
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt

from qcandle.errors import InputError
from qcandle.generation.answer import NO_LIMIT
from qcandle.server import unsupported
from qcandle.server.constraints import Constraints
from qcandle.server.served import Capability
from qcandle.text.tokenizer import Tokenizer

MAX_CHOICES = 256
MAX_ALTERNATIVES = 20
_Item = TypeVar("_Item")
ListOf = Annotated[list[_Item], Field(fail_fast=True)]  # or each of a million bad items gets an error of its own
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
TokenLimit = Annotated[int, Field(ge=NO_LIMIT)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(max_length=4096)]
Stops = Annotated[ListOf[Stop], Field(max_length=64)]
Texts = str | ListOf[str] | ListOf[StrictInt] | ListOf[ListOf[StrictInt]]

_PASSED_ON = (
    *("seed", "temperature", "top_p", "top_k", "min_p"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)
# llama.cpp's samplers in the one order that we have, each with the options that turn it off.
_SAMPLERS: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_IDLE_SAMPLERS = ("dry", "top_n_sigma", "typ_p", "typical_p", "xtc")  # since their settings are refused


def each_text(texts: Texts, most: int) -> list[Any]:
    listed: list[Any] = [texts] if isinstance(texts, str) or not texts or isinstance(texts[0], int) else texts
    if len(listed) > most:
        raise InputError(f"a request may hold {most} texts, and this one has {len(listed)}")
    return listed


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="allow")
    needs: ClassVar[Capability] = "completion"
    lacks: ClassVar[unsupported.Neutral] = {}

    model: str | None = None

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.lacks and value not in (None, *self.lacks[name]):
                neutral = "".join(f", or give {json.dumps(harmless)}" for harmless in self.lacks[name][:1])
                raise InputError(f"{name} is not supported here, and would change the result: leave it out{neutral}")


def _samplers_turned_off(wanted: list[str]) -> dict[str, float]:
    active = [name for name in wanted if name not in _IDLE_SAMPLERS]
    if active != [name for name in _SAMPLERS if name in active]:
        raise InputError(f"samplers may be some of {', '.join(_SAMPLERS)}, in that order")
    return {key: value for name in _SAMPLERS.keys() - active for key, value in _SAMPLERS[name].items()}


class Generation(Body, Constraints):
    """Every route that generates takes these, as extensions if its own API lacks them."""

    lacks = unsupported.IN_GENERATION

    stream: bool | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: ListOf[int] | None = None
    ignore_eos: bool | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    repetition_penalty: float | None = None  # vLLM's, which looks at the whole text
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    samplers: ListOf[str] | None = None
    logit_bias: Annotated[dict[int, Bias], Field(fail_fast=True)] | None = None

    def options(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The library's."""
        options = {name: getattr(self, name) for name in _PASSED_ON}
        limits = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        options["max_tokens"] = next((limit for limit in limits if limit is not None), None)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        options["stop"] = [*stops, *(self.stop_token_ids or [])]
        banned = tokenizer._vocabulary.turn_ends if self.ignore_eos else []
        options["logit_bias"] = (self.logit_bias or {}) | dict.fromkeys(banned, -math.inf)
        if self.repetition_penalty not in (None, 1, self.repeat_penalty):
            if self.repeat_penalty not in (None, 1):
                raise InputError("repetition_penalty and repeat_penalty differ: give one of them")
            last_n = -1 if self.repeat_last_n is None else self.repeat_last_n
            options |= {"repeat_penalty": self.repetition_penalty, "repeat_last_n": last_n}
        if self.samplers is not None:
            options |= _samplers_turned_off(self.samplers)
        return options | self.constraint()


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Choices(Generation):
    """Of OpenAI's two kinds of completion."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = Field(None, validation_alias=AliasChoices("n", "n_cmpl"))
    stream_options: StreamOptions | None = None
