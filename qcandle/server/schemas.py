"""The bodies of requests. Unknown fields are ignored, as clients expect."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from qcandle.errors import InputError
from qcandle.generation.answer import NO_LIMIT
from qcandle.text.messages import for_template

MAX_CHOICES = 256
MAX_EMBEDDINGS = 2048
MAX_ALTERNATIVES = 20
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
TokenLimit = Annotated[int, Field(ge=NO_LIMIT)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Stop = Annotated[str, Field(max_length=4096)]
_Item = TypeVar("_Item")
ListOf = Annotated[list[_Item], Field(fail_fast=True)]  # or each of a million bad items gets an error of its own
_PASSED_ON = (
    *("seed", "temperature", "top_p", "top_k", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "logit_bias"),
)


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    model: str | None = None


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema", default_factory=dict)


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise InputError("response_format of type json_schema needs a json_schema")
        usual = {"type": "object"} if self.type == "json_object" else None
        return self.json_schema.definition if self.json_schema and self.type != "text" else usual


class StreamOptions(BaseModel):
    include_usage: bool = False


class Generation(Body):
    max_tokens: TokenLimit | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64, fail_fast=True)] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, Bias], Field(fail_fast=True)] | None = None
    response_format: ResponseFormat | None = None

    def options(self) -> dict[str, Any]:
        schema = self.response_format.definition() if self.response_format else None
        return {name: getattr(self, name) for name in _PASSED_ON} | {"json_schema": schema}


Texts = str | ListOf[str] | ListOf[StrictInt] | ListOf[ListOf[StrictInt]]


def each_text(texts: Texts, most: int) -> list[Any]:
    listed: list[Any] = [texts] if isinstance(texts, str) or not texts or isinstance(texts[0], int) else texts
    if len(listed) > most:
        raise InputError(f"a request may hold {most} texts, and this one has {len(listed)}")
    return listed


class CompletionBody(Generation):
    prompt: Texts
    echo: bool | None = None
    logprobs: Alternatives | None = None
    suffix: Literal[""] | None = None


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Generation):
    messages: Annotated[ListOf[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: ListOf[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None

    def conversation(self) -> list[dict[str, Any]]:
        return [for_template(message) for message in self.messages]


class EmbeddingBody(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool | None = None


class Document(BaseModel):
    text: str


class RerankBody(Body):
    query: str
    documents: Annotated[ListOf[str | Document], Field(max_length=MAX_EMBEDDINGS)]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None
    truncate: bool | None = None
    # Cohere's, which would change the scores, and so are refused
    max_tokens_per_doc: None = None
    max_chunks_per_doc: Literal[1] | None = None
    rank_fields: Annotated[list[Literal["text"]], Field(max_length=1)] | None = None

    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]
