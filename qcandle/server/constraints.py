"""The many fields by which clients ask for a schema, a grammar or a pattern."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json

from qcandle.errors import InputError

Schema = dict[str, Any] | Json[dict[str, Any]]
Choice = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema", default_factory=dict)


class ResponseFormat(BaseModel):
    """Chat completions nest the schema. Responses, Messages and llama.cpp put it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    beside: dict[str, Any] | None = Field(None, alias="schema")

    def definition(self) -> dict[str, Any] | None:
        given = self.json_schema.definition if self.json_schema else self.beside
        if self.type == "json_schema" and given is None:
            raise InputError("a format of type json_schema needs a schema")
        if self.type == "text":
            return None
        return {"type": "object"} if given is None else given


class StructuredOutputs(BaseModel):
    """vLLM's."""

    model_config = ConfigDict(extra="forbid")
    definition: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choice | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None


def _one_of(texts: list[str] | None) -> str | None:
    if texts is None:
        return None
    return "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)


class Constraints(BaseModel):
    response_format: ResponseFormat | None = None
    json_schema: Schema | None = None
    grammar: str | None = None
    regex: str | None = None
    guided_json: Schema | None = None
    guided_grammar: str | None = None
    guided_regex: str | None = None
    guided_choice: Choice | None = None
    structured_outputs: StructuredOutputs | None = None

    def formats(self) -> dict[str, ResponseFormat | None]:
        """By their fields' names. An API with a field of its own adds it."""
        return {"response_format": self.response_format}

    def constraint(self) -> dict[str, Any]:
        """As the library's option, if there is one."""
        structured = self.structured_outputs or StructuredOutputs.model_validate({})
        fields: list[tuple[str, str, Any]] = [
            *((name, "json_schema", given.definition()) for name, given in self.formats().items() if given),
            ("json_schema", "json_schema", self.json_schema),
            ("guided_json", "json_schema", self.guided_json),
            ("structured_outputs.json", "json_schema", structured.definition),
            ("structured_outputs.json_object", "json_schema", {"type": "object"} if structured.json_object else None),
            ("grammar", "grammar", self.grammar),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("structured_outputs.grammar", "grammar", structured.grammar),
            ("guided_choice", "grammar", _one_of(self.guided_choice)),
            ("structured_outputs.choice", "grammar", _one_of(structured.choice)),
            ("regex", "regex", self.regex),
            ("guided_regex", "regex", self.guided_regex),
            ("structured_outputs.regex", "regex", structured.regex),
        ]
        asked = {name: {option: value} for name, option, value in fields if value not in (None, "")}
        first: dict[str, Any] = next(iter(asked.values()), {})
        if any(other != first for other in asked.values()):
            raise InputError(f"{' and '.join(asked)} each constrain the answer: give one of them")
        return first
