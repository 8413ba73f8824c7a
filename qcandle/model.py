"""`load` and `Model`: the library's face."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcandle.backends.interface import Settings
from qcandle.convert.adapters import locate_adapters, open_adapter
from qcandle.convert.sources import resolve
from qcandle.cores import thread_count
from qcandle.devices import cache_type_named, device_named
from qcandle.embedding.passages import RERANK_TEMPLATE, Fitting, Passage, each_passage, filled_templates, joined_pairs
from qcandle.embedding.pooling import Embedding, Ranking
from qcandle.errors import InputError
from qcandle.files import model_file
from qcandle.files.values import as_stored, setting
from qcandle.generation import batching, scoring
from qcandle.generation.answer import Completion
from qcandle.generation.constraints.replies import Constraints
from qcandle.generation.options import Options
from qcandle.generation.pacing import Pacing
from qcandle.generation.prompts import Prepared, chat_prompt, plain_prompt
from qcandle.generation.request import Request
from qcandle.generation.sampling import Sampling, nth_seed
from qcandle.generation.stream import Stream
from qcandle.kernels import compiler
from qcandle.once import built_once
from qcandle.progress import Progress, silent
from qcandle.runtime.context import Context, shared_length
from qcandle.runtime.loading import Contents, load_runner
from qcandle.runtime.runner import Runner
from qcandle.tensor.qtensor import QTensor, from_array
from qcandle.text.length import check_length
from qcandle.text.messages import Message
from qcandle.text.tokenizer import Tokenizer, checked_ids

Text = str | Iterable[int]
Prompt = Text | Iterable[Message]


def _listed(items: Iterable[Any], what: str) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"{what}, not a {type(items).__name__}")
    return list(items)


class Model:
    """Weights that never change. Threads may share one."""

    def __init__(self, metadata: Mapping[str, Any], runner: Runner, device: str) -> None:
        self._device = device
        self._metadata = metadata
        self._config = runner.config
        self._runner: Runner | None = runner
        self._sampling = Sampling.from_metadata(metadata)
        self._pacing = Pacing()

    @property
    def metadata(self) -> Mapping[str, Any]:
        return MappingProxyType(self._metadata)

    @property
    def device(self) -> str:
        return self._device

    @property
    def context_length(self) -> int:
        return self._config.context_length

    @built_once
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise InputError("the model is closed")
        return self._runner

    @property
    def _generates(self) -> bool:
        return "logits" in self._open_runner().network.results

    def _check_generates(self) -> None:
        if not self._generates:
            kind = "a decoder without its head" if self._config.causal else "an encoder"
            use = "rerank" if "scores" in self._open_runner().network.results else "embed"
            raise InputError(f"this model is {kind}: it can {use} texts, but cannot generate or predict tokens")

    def context(self, *, max_length: int | None = None, path: str | os.PathLike[str] | None = None) -> Context:
        """An empty one, or the one that `Context.save` wrote to `path`."""
        self._check_generates()
        return Context(self._open_runner(), max_length, path)

    def _prepared(
        self, prompt: Prompt, options: Options, max_length: int | None = None, *, is_continued: bool = False
    ) -> Prepared:
        """A text that `is_continued` gets no EOS. One that is far over `max_length` is refused early."""
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")

        def check(text: str) -> None:
            if max_length:
                check_length(self.tokenizer, max_length, text)

        if isinstance(prompt, str):
            check(prompt)
            parse_special = bool(options.get("parse_special"))
            ids = self.tokenizer.encode(prompt, add_special=not is_continued, parse_special=parse_special)
            return plain_prompt(self.tokenizer._opened(ids), options)
        items = _listed(prompt, "a prompt is a str, a list of ids or a list of messages")
        if items and isinstance(items[0], Mapping):
            return chat_prompt(self.tokenizer, items, options, check)
        return plain_prompt(items, options)

    def _encode(
        self, prompt: Prompt, options: Options, max_length: int | None = None, *, is_continued: bool = False
    ) -> list[Any]:
        return self._prepared(prompt, options, max_length, is_continued=is_continued).ids

    def _each_request(
        self, prompts: Iterable[Prompt], options: Options, count: int, new_context: Callable[[], Context]
    ) -> Iterator[Request]:
        """`count` for each prompt, with seeds of their own. Every prompt is checked before the first is made."""
        limits = new_context()
        prepared = [self._prepared(prompt, options, limits.max_length, is_continued=True) for prompt in prompts]
        for prompt in prepared:
            limits._checked(prompt.ids, 0)
        constraints = Constraints(self.tokenizer, options)
        for prompt in prepared:
            for index in range(count):
                own: Options = {**options, "seed": nth_seed(options.get("seed"), index)} if index else options
                constraint = constraints.after(prompt)
                yield Request(new_context(), prompt, constraint, self.tokenizer, self._sampling, self._pacing, own)

    def _request(self, prompt: Prompt, options: Options) -> Request:
        context = options.get("context") or self.context()
        if not isinstance(context, Context) or context._runner is not self._runner:
            raise InputError("context= must come from this model's `context()`")
        return next(self._each_request([prompt], options, 1, lambda: context))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Bad arguments raise here; the work starts with the first piece."""
        return Stream(self._request(prompt, options))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                pass
        assert stream.result
        return stream.result

    def generate_many(
        self, prompts: Iterable[Prompt], *, parallel: int = batching.PARALLEL, **options: Unpack[Options]
    ) -> list[Completion]:
        """What `generate` would give for each, with up to `parallel` of them sharing every step."""
        self._check_generates()
        if options.get("context"):
            raise InputError("generate_many takes no context=: each prompt needs its own")
        prompts = _listed(prompts, "prompts is a list")
        answers = []

        def requests() -> Iterator[Request]:
            for request in self._each_request(prompts, options, 1, self.context):
                answers.append(request.answer)
                yield request

        for _, error in batching.run_all(requests(), parallel):
            if error:
                raise error
        return [answer.completion() for answer in answers]

    def _joined(self, prompt: Prompt, continuation: Text) -> tuple[list[int], int]:
        """The ids of both, and where the continuation starts. A token that spans the two belongs to it."""
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            opening = tokenizer._opened(
                tokenizer.encode(prompt.rstrip() if isinstance(continuation, str) else prompt, add_special=False)
            )
            if isinstance(continuation, str):
                whole = tokenizer._opened(tokenizer.encode(prompt + continuation, add_special=False))
                first = shared_length(opening, whole)
                return (whole, first) if first else ([tokenizer._anchor(), *whole], 1)
        else:
            opening = self._encode(prompt, {})
        rest = continuation
        if isinstance(continuation, str):
            rest = tokenizer._encode(continuation, tokenizer._added, continues=True)
        opening = opening or [tokenizer._anchor()]
        return [*opening, *_listed(rest, "a continuation is a str or a list of ids")], len(opening)

    def score(self, prompt: Prompt, continuations: Iterable[Text]) -> list[scoring.Score]:
        """How likely each continuation is after the prompt, which is read once."""
        context = self.context()
        prompt = prompt if isinstance(prompt, str) else self._encode(prompt, {})
        joined = [
            self._joined(prompt, continuation) for continuation in _listed(continuations, "continuations is a list")
        ]
        checked = [(context._checked(ids, 0), first) for ids, first in joined]
        return [scoring.score(context, ids, first) for ids, first in checked]

    def _passage(self, text: Prompt, fitting: Fitting) -> Passage:
        if isinstance(text, str):
            text = fitting.worth_encoding(self.tokenizer, text)
        ids = checked_ids(self._encode(text, {}), self._open_runner().vocabulary_size)
        if not ids:
            raise InputError("the text is empty: there must be at least one token to read")
        return Passage(fitting.fitted(ids, self.tokenizer._closing if fitting.truncate else []))

    def _passages(self, texts: Iterable[Prompt], fitting: Fitting) -> list[Passage]:
        return each_passage(lambda text: self._passage(text, fitting), _listed(texts, "texts is a list"), "text")

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        pooling: str | None = None,
        normalize: bool = True,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """(len(texts), width), or (width,) for one str. `pooling` is "mean", "cls" or "last"; by default the file's.

        A text that is longer than the context is an error, unless it may be `truncate`d.
        """
        if isinstance(texts, str):
            return self.embed([texts], pooling=pooling, normalize=normalize, truncate=truncate)[0]
        embedding = Embedding(self._open_runner(), self._metadata, pooling)
        passages = self._passages(texts, Fitting(self.context_length, truncate))
        vectors = np.empty((len(passages), embedding.width), np.float32)
        for index, vector in embedding.vectors(passages, normalize=normalize):
            vectors[index] = vector
        return vectors

    def _pairs(self, query: str, documents: Iterable[str], fitting: Fitting) -> list[Passage]:
        documents = _listed(documents, "documents is a list")
        if self._config.causal:
            template = setting(self._metadata, RERANK_TEMPLATE, str)
            passages = filled_templates(self.tokenizer, template, query, documents, fitting)
        else:
            passages = joined_pairs(self.tokenizer, query, documents, fitting)
        for passage in passages:
            if not checked_ids(passage.ids, self._open_runner().vocabulary_size):
                raise InputError("the query and a document are both empty")
        return passages

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """A score for each document, in their order. Higher is more relevant."""
        ranking = Ranking(self._open_runner(), self._metadata)
        passages = self._pairs(query, documents, Fitting(self.context_length, truncate))
        scores = np.empty(len(passages), np.float32)
        for index, score in ranking.scores(passages):
            scores[index] = score
        return scores

    def close(self) -> None:
        """The weights are freed once no context or stream is left."""
        self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    source: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    progress: Progress | None = None,
    mmap: bool = False,
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, QTensor | ArrayLike | None] | None = None,
    adapters: Mapping[Any, float] | None = None,
    cache_type: str = "F16",
    draft: str | os.PathLike[str] | None = None,
) -> Model:
    """`source` is a GGUF or GGML file, a folder of safetensors, or a name on the Hugging Face hub.

    `device` is "cpu", or "numba" for plain kernels in float64.
    `metadata` and `tensors` are merged over the file's, and None removes an entry.
    `adapters` maps GGUF files, PEFT folders or hub names to scales.
    A `cache_type` of "Q8_0" halves the memory of keys and values.
    `draft` is a smaller model with the same vocabulary, or an `mtp-` file. Its guesses speed generation up.
    """
    compile_graph = device_named(device)
    cache_type = cache_type_named(cache_type, device)
    threads = thread_count(threads)
    progress = progress or silent
    if not all(isinstance(given, Mapping | None) for given in (metadata, tensors, adapters)):
        raise InputError("metadata, tensors and adapters are dictionaries")
    if not isinstance(draft, str | os.PathLike | None):
        raise InputError(f"draft is a path or a hub name, not a {type(draft).__name__}")
    located = locate_adapters(adapters or {}, progress)
    with compiler.reporting(progress), ExitStack() as files:
        drafting = None
        if draft is not None:
            file = files.enter_context(model_file.open(resolve(draft, progress, threads)))
            drafting = Contents(file.metadata, file.tensors)
        file = files.enter_context(model_file.open(resolve(source, progress, threads)))
        keys = {**file.metadata, **{key: as_stored(value) for key, value in (metadata or {}).items()}}
        keys = {key: value for key, value in keys.items() if value is not None}
        given = {**file.tensors, **(tensors or {})}
        stored = {
            name: t if isinstance(t, QTensor) else from_array(np.array(t)) for name, t in given.items() if t is not None
        }
        opened = [open_adapter(path, scale, keys, stored) for path, scale in located]
        settings = Settings(threads, mmap, progress, cache_type)
        runner = load_runner(Contents(keys, stored), opened, drafting, compile_graph, settings)
        return Model(keys, runner, device)
