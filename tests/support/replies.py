"""Replies as models write them, and tiny models that are made to write them."""

import numpy as np

import qcandle
from qcandle.replies.events import Reply
from qcandle.replies.learning import syntax_of
from qcandle.replies.parser import Parser
from support import talker, templates, tiny

HI = [{"role": "user", "content": "hi"}]


def tool(name, required=(), **properties):
    described = {key: {"description": "It."} | value for key, value in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"})


def calls_of(reply):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in reply.tool_calls]


def feed(parser, tokenizer, text, size):
    """In pieces of so many characters, with each control token as a token."""
    for index, stretch in enumerate(tokenizer._controls.split(text)):
        if index % 2:
            parser.add_control(stretch)
        else:
            for start in range(0, len(stretch), size):
                parser.add(stretch[start : start + size])
    return parser


def parser_for(tokenizer, tools=(), stage="start", **settings):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    return Parser(syntax_of(tokenizer), schemas, stage, **settings)


def parsed(tokenizer, text, tools=(), stage="start", **settings):
    """(reasoning, content, calls), which must be the same whole and a character at a time."""
    found = []
    for size in (len(text) + 1, 1):
        parser = feed(parser_for(tokenizer, tools, stage, **settings), tokenizer, text, size)
        parser.finish()
        reply = Reply.from_events(parser.events)
        found.append((reply.reasoning, reply.content, calls_of(reply)))
    assert found[0] == found[1]
    return found[0]


def model_with(template, folder, context_length=20_000):
    """Random weights, with a token for each byte and for each of the template's control tokens."""
    metadata, tensors = talker.contents(vocabulary=templates.vocabulary(template))
    path = tiny.write(
        folder / "model.gguf", metadata | {"llama.context_length": context_length}, tensors, matrices="Q8_0"
    )
    return qcandle.load(path, threads=1)


def wanting(model, text):
    """A logits processor. The model writes that text and ends, unless a constraint forbids it."""
    tokenizer = model.tokenizer
    script = iter(tokenizer.encode(text, add_special=False, parse_special=True))
    end = min(tokenizer._vocabulary.turn_ends)

    def prefer(_, logits):
        logits[next(script, end)] += np.float32(1000)
        return logits

    return prefer


def saying(model, text, messages=HI, **options):
    return model.generate(messages, **{"max_tokens": 1500, "seed": 0} | options, logits_processor=wanting(model, text))
