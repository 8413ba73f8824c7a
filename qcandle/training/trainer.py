"""`Trainer`: a model that learns, one step at a time."""

import math
import os
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qcandle.backends.interface import Settings
from qcandle.convert.recipes import FILE_TYPES
from qcandle.convert.sources import resolve
from qcandle.cores import thread_count
from qcandle.devices import training_device_named
from qcandle.errors import InputError
from qcandle.files import gguf_writer, model_file
from qcandle.graph.values import Value
from qcandle.kernels import compiler
from qcandle.model import Model, _listed, load
from qcandle.models.decoder import build
from qcandle.models.families import read_config
from qcandle.once import built_once
from qcandle.progress import Progress, silent
from qcandle.quant.formats import named
from qcandle.runtime.tensors import runnable_tensors
from qcandle.tensor.qtensor import Deferred, QTensor, as_float32, from_array
from qcandle.text.tokenizer import Tokenizer
from qcandle.training import choosing, initial, lora
from qcandle.training.checks import not_negative, whole_number
from qcandle.training.conversations import conversation_lessons
from qcandle.training.descent import AdamW, Descent
from qcandle.training.examples import Example, Lesson
from qcandle.training.parameters import Parameters

USUAL_RANK = 16
_ADAPTER_LEARNING_RATE = 1e-3
_FULL_LEARNING_RATE = 1e-4  # llm.c's
_MAX_RANK = 4096
_MAX_SEED = 2**64 - 1


class Trainer:
    """A LoRA adapter over frozen weights, or with `rank=None` every weight. It is for one thread at a time.

    `alpha` is the rank unless it is given. `targets` names the tensors to train, by default every layer's matrices.
    The `learning_rate` is 1e-3 for an adapter and otherwise 1e-4, and may be assigned between steps.
    `from_scratch` takes only the architecture and the tokenizer from `source`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        rank: int | None = USUAL_RANK,
        alpha: float | None = None,
        targets: Iterable[str] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        max_gradient_norm: float | None = 1.0,
        seed: int = 0,
        threads: int | None = None,
        device: str = "cpu",
        *,
        from_scratch: bool = False,
        progress: Progress | None = None,
    ) -> None:
        make_learner = training_device_named(device)
        self._device = device
        self._settings = Settings(thread_count(threads), mmap=True, progress=progress or silent)
        self._rank = None if rank is None else whole_number("rank", rank, 1, _MAX_RANK)
        self._alpha = _checked_alpha(alpha, self._rank)
        usual_rate = _FULL_LEARNING_RATE if rank is None else _ADAPTER_LEARNING_RATE
        self.learning_rate = usual_rate if learning_rate is None else learning_rate
        adamw = _checked_adamw(betas, weight_decay, max_gradient_norm)
        self._seed = whole_number("seed", seed, 0, _MAX_SEED)
        if from_scratch and (rank is not None or targets is not None):
            raise InputError("from_scratch trains every weight, so it needs rank=None, and takes no targets")

        with compiler.reporting(self._settings.progress):
            self._path = resolve(source, self._settings.progress, self._settings.threads, original=rank is None)
            self._file = model_file.open(self._path)
            self._config = read_config(self._file.metadata)
            self._architecture: str = self._file.metadata["general.architecture"]
            tensors = runnable_tensors(self._file.tensors, self._config)
            network = build(self._config, tensors)
            logits = choosing.trainable_logits(network, self._architecture)
            used = {name: tensors[name] for name in choosing.tensor_names(logits)}

            if self._rank is None:
                learned = {name: used[name] for name in choosing.tensors_to_train(logits, targets)}
            else:
                logits, learned = self._with_adapter(logits, used, targets, self._rank)
            frozen = {name: tensor for name, tensor in used.items() if name not in learned}
            if from_scratch:
                learned = self._random_weights(learned, frozen)
            learner = make_learner(logits, frozen, learned, self._settings)
        context_length = self._config.context_length
        self._descent = Descent(learner, adamw, context_length, network.vocabulary_size, self._settings.progress)

    def _with_adapter(
        self, logits: Value, tensors: Mapping[str, QTensor], targets: Iterable[str] | None, rank: int
    ) -> tuple[Value, dict[str, QTensor]]:
        matrices = {name: tensors[name].shape for name in choosing.matrices_to_adapt(logits, targets)}
        shapes = lora.factor_shapes(matrices, rank)
        return lora.adapted(logits, shapes, self._alpha / rank), initial.first_factors(shapes, self._seed)

    def _random_weights(self, learned: Mapping[str, QTensor], frozen: Mapping[str, QTensor]) -> dict[str, QTensor]:
        if frozen:
            raise InputError(f"this model cannot be trained from scratch, since {min(frozen)!r} has no gradient")
        shapes = {name: tensor.shape for name, tensor in learned.items()}
        return initial.random_weights(shapes, len(self._config.layers), self._seed)

    @built_once
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._file.metadata)

    @property
    def learning_rate(self) -> float:
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning_rate = not_negative("learning_rate", rate)

    @property
    def parameters(self) -> Parameters:
        return Parameters(self._descent.learned)

    @parameters.setter
    def parameters(self, arrays: Mapping[str, ArrayLike]) -> None:
        if not isinstance(arrays, Mapping):
            raise InputError(f"parameters is a dictionary of arrays by name, not a {type(arrays).__name__}")
        for name, array in arrays.items():
            self.parameters[name] = array

    def loss(self, examples: Iterable[Example]) -> float:
        """The mean over all target tokens."""
        return self._descent.loss(self._lessons(examples))

    def gradients(self, examples: Iterable[Example]) -> tuple[float, dict[str, NDArray[Any]]]:
        """That loss and its gradients, before clipping. Nothing is learned."""
        return self._descent.gradients(self._lessons(examples))

    def step(self, examples: Iterable[Example]) -> float:
        """One step of AdamW. It returns the loss before the update, and changes nothing if that is not finite."""
        loss, update = self._descent.prepare_step(self._lessons(examples), self.learning_rate)
        self._descent.take_step(update)
        return loss

    def save(self, path: str | os.PathLike[str]) -> None:
        """An adapter in llama.cpp's GGUF format, or with `rank=None` the whole model."""
        if self._rank is not None:
            gguf_writer.save(path, self._trained(), lora.adapter_metadata(self._architecture, self._alpha))
            return
        tensors = {**self._file.tensors, **self._trained()}
        metadata = dict(self._file.metadata)
        if all(tensor.dtype == "F32" for tensor in tensors.values()):
            metadata["general.file_type"] = FILE_TYPES["F32"]
        gguf_writer.save(path, tensors, metadata)

    def _trained(self) -> dict[str, QTensor]:
        """The parameters as a file has them, where a matrix of one row may be a vector."""
        tensors: dict[str, QTensor] = {}
        for name, values in self.parameters.items():
            shape = self._file.tensors[name].shape if name in self._file.tensors else values.shape
            tensors[name] = Deferred(named("F32"), shape, partial(_stored, values.reshape(shape)))
        return tensors

    def _snapshot(self) -> Model:
        """The model as it is now, to generate with before the next step."""
        loading = partial(load, self._path, device=self._device, threads=self._settings.threads, mmap=True)
        if self._rank is None:
            return loading(tensors=self._trained())
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            adapter = os.path.join(folder, "adapter.gguf")
            self.save(adapter)
            return loading(adapters={adapter: 1.0})

    def _lessons(self, examples: Iterable[Example]) -> list[Lesson]:
        lessons = []
        for index, example in enumerate(_listed(examples, "examples is a list")):
            try:
                lessons += [self._descent.checked(lesson) for lesson in self._lessons_of(example)]
            except InputError as error:
                raise InputError(f"example {index}: {error}") from None
        if not lessons:
            raise InputError("there are no examples")
        return lessons

    def _lessons_of(self, example: Example) -> list[Lesson]:
        if isinstance(example, str):
            return [Lesson.whole(self.tokenizer.encode(example))]
        items = _listed(example, "an example is a str, a list of ids or a list of messages")
        if items and isinstance(items[0], Mapping):
            return conversation_lessons(self.tokenizer, items, {})
        return [Lesson.whole(items)]


def _checked_alpha(alpha: float | None, rank: int | None) -> float:
    if alpha is None:
        return rank or 1
    if rank is None:
        raise InputError("alpha scales an adapter, so it has no place when every weight is trained")
    stored = float(np.float32(not_negative("alpha", alpha, below=1e30)))  # as the file will have it
    if stored == 0:  # which in a file would mean a scale of 1
        raise InputError("alpha must be above 0")
    return stored


def _checked_adamw(betas: tuple[float, float], weight_decay: float, max_gradient_norm: float | None) -> AdamW:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise InputError(f"betas is a pair of numbers, not {betas!r}")
    is_unclipped = max_gradient_norm in (None, 0, math.inf)
    return AdamW(
        betas=(not_negative("a beta", betas[0], below=1), not_negative("a beta", betas[1], below=1)),
        weight_decay=not_negative("weight_decay", weight_decay),
        max_gradient_norm=math.inf if is_unclipped else not_negative("max_gradient_norm", max_gradient_norm),
    )


def _stored(values: NDArray[Any]) -> QTensor:
    return from_array(as_float32(values, "a parameter"))
