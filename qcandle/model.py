"""`load` and `Model`: the library's face."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self, TypedDict, Unpack

from qcandle.convert.hub import resolve
from qcandle.cpu.cores import thread_count
from qcandle.errors import InputError
from qcandle.files import model_file
from qcandle.generation.answer import Answer, Completion, Stop
from qcandle.generation.sampling import Sampler, Sampling
from qcandle.generation.stream import Stream
from qcandle.models.config import read_config
from qcandle.models.context import Context
from qcandle.models.decoder import Decoder
from qcandle.models.runner import Runner
from qcandle.models.weights import Weights
from qcandle.progress import Progress, silent
from qcandle.text.messages import Message
from qcandle.text.tokenizer import Tokenizer

Prompt = str | Iterable[int] | Iterable[Message]


class Options(TypedDict, total=False):
    """For the sampling settings, None means the file's value, or else llama.cpp's default."""

    max_tokens: int | None
    stop: Stop
    parse_special: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    seed: int | None


class Model:
    """Weights that never change. Threads may share one."""

    def __init__(self, metadata: Mapping[str, Any], runner: Runner, progress: Progress) -> None:
        self._metadata, self._progress = metadata, progress
        self._runner: Runner | None = runner
        self._context_length = runner.decoder.config.context_length
        self._sampling = Sampling.from_metadata(metadata)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return MappingProxyType(self._metadata)

    @property
    def context_length(self) -> int:
        return self._context_length

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    def context(self, *, max_length: int | None = None) -> Context:
        if self._runner is None:
            raise InputError("the model is closed")
        return Context(self._runner, max_length)

    def _encode(self, prompt: Prompt, parse_special: bool) -> list[Any]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, parse_special=parse_special)
        if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            raise InputError(f"a prompt is a str, a list of ids or a list of messages, not a {type(prompt).__name__}")
        items: list[Any] = list(prompt)
        return self.tokenizer.encode_chat(items) if items and isinstance(items[0], Mapping) else items

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Bad arguments raise here; the work starts with the first piece."""
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        max_tokens, stop = options.pop("max_tokens", None), options.pop("stop", None)
        context = self.context()
        ids = context._checked(self._encode(prompt, options.pop("parse_special", False)))
        answer = Answer(self.tokenizer, ids, context.max_length - len(ids), max_tokens, stop)
        return Stream(context, answer, Sampler(self._sampling.changed(**options)), self._progress)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                pass
        assert stream.result
        return stream.result

    def close(self) -> None:
        """The weights are freed once no context or stream is left."""
        self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    source: str | os.PathLike[str], *, threads: int | None = None, progress: Progress | None = None, mmap: bool = False
) -> Model:
    """`source` is a GGUF file, a folder of safetensors, or a name on the Hugging Face hub."""
    threads, progress = thread_count(threads), progress or silent
    with model_file.open(resolve(source, progress)) as file:
        config = read_config(file.metadata)
        decoder = Decoder(config, Weights(file.tensors, threads=threads, mmap=mmap, progress=progress))
        return Model(file.metadata, Runner(decoder, threads), progress)
