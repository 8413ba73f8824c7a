"""A context in a safetensors file.

Its notes give the `format`, its `version`, the model's `identity`, the context's `max_length` and `checkpoints`, the
`lengths` from which the text can go on, and a `checksum` of all else. Its tensors are the `tokens`, each memory slot's
parts by position, such as `memory.0.keys`, and a `state.LENGTH` for the end and for each checkpoint. A state's
order depends on the CPU, so `strip` gives the saver's `Target.strip`. Where it is missing, it is taken to be ours.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qcandle.backends.interface import Cache
from qcandle.backends.states import joined, taken_apart
from qcandle.errors import FormatError, InputError, QcandleError, access_error
from qcandle.files.safetensors_writer import save_safetensors
from qcandle.kernels import target
from qcandle.once import no_fork
from qcandle.runtime.runner import Runner
from qcandle.runtime.sequence import MOST_CHECKPOINTS, TokenSequence
from qcandle.tensor.qtensor import Deferred, QTensor, from_array
from qcandle.text.tokenizer import checked_ids

_FORMAT = "qcandle context"
_VERSION = 1

_Makers = Mapping[str, Callable[[], NDArray[Any]]]  # so that one tensor at a time is in memory


def checksum(notes: Mapping[str, str], tensors: _Makers) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name in sorted(tensors):
        array = tensors[name]()
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def _identity(runner: Runner, cache: Cache) -> dict[str, str]:
    return runner.identity.described() | {"cache type": cache.type}


def _deferred(make: Callable[[], NDArray[Any]]) -> QTensor:
    sample = from_array(make())
    return Deferred(sample.dtype, sample.shape, lambda: from_array(make()))


def save(path: Path, runner: Runner, sequence: TokenSequence, max_length: int) -> None:
    """The cache has read all the tokens."""
    cache = sequence.cache
    lengths = sorted(length for length in sequence.kept_lengths() if cache.holds(length))
    checkpoints = [length for length in sequence.checkpoints if sequence.reachable(length) == length]
    tensors: dict[str, Callable[[], NDArray[Any]]] = {"tokens": partial(np.array, sequence.tokens, np.int32)}
    if sequence.is_recurrent:
        for length, state in (sequence.states | {sequence.cached: cache.read_state()}).items():
            tensors[f"state.{length}"] = state.view
    for index, slot in enumerate(runner.memory_slots if sequence.tokens else []):
        tensors |= {f"memory.{index}.{part}": make for part, make in cache.contents(slot, lengths).items()}
    facts = {"version": _VERSION, "identity": _identity(runner, cache), "max_length": max_length}
    facts |= {"checkpoints": checkpoints, "lengths": lengths, "strip": target.current().strip}
    notes = {"format": _FORMAT} | {name: json.dumps(fact) for name, fact in facts.items()}
    notes["checksum"] = checksum(notes, tensors)
    save_safetensors(path, {name: _deferred(make) for name, make in tensors.items()}, notes)


def restore(path: Path, runner: Runner, max_length: int | None) -> tuple[TokenSequence, int]:
    """The sequence, and its context's `max_length`, which by default is the one that it had."""
    with no_fork:
        from safetensors import SafetensorError, safe_open

    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"{path} is not a saved context: it is a folder, a pipe or a device")
        path.open("rb").close()  # the library's errors do not give the cause
        with safe_open(path, "numpy") as file:
            saved = _Saved(path, file)
            cache = runner.program.new_cache()
            saved.check_identity(_identity(runner, cache))
            sequence = saved.sequence(runner, cache)
            return sequence, saved.max_length(runner, len(sequence.tokens), max_length)
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("read", path, error) from None
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is truncated or damaged, or is not a saved context: {error}") from None


class _Saved:
    """An open file whose format, version and checksum are right."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path = path
        self._notes = dict(file.metadata() or {})
        self._tensors = {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        if self._notes.get("format") != _FORMAT:
            raise FormatError(f"{path} is a safetensors file, but not a saved context, or else it is damaged")
        if (version := self._fact("version")) != _VERSION:
            raise FormatError(f"{path} is a context of format version {version}, and this qcandle reads {_VERSION}")
        if self._notes.pop("checksum") != checksum(self._notes, self._tensors):
            raise self._damaged("its checksum is wrong")

    def _fact(self, name: str) -> Any:
        return json.loads(self._notes[name])

    def _damaged(self, problem: str) -> FormatError:
        return FormatError(f"{self._path} is damaged: {problem}")

    def _read(self, prefix: str, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
        array = self._tensors[prefix + name]()
        if (array.dtype, array.shape) != (dtype, shape):
            raise self._damaged(f"{prefix}{name} is {array.dtype} {array.shape}, not {dtype} {shape}")
        return array

    def _state(self, cache: Cache, length: int) -> NDArray[Any]:
        blank = cache.read_state()
        state = self._read("state.", str(length), blank.dtype, blank.shape)
        if not cache.state_slots or "strip" not in self._notes:
            return state
        if (strip := self._fact("strip")) < 1:
            raise self._damaged(f"its strip is {strip}")
        return joined(taken_apart(state, cache.state_slots, strip))

    def check_identity(self, ours: Mapping[str, str]) -> None:
        theirs = self._fact("identity")
        for name in dict.fromkeys(["general.architecture", "weights", "adapters", *ours, *theirs]):
            if theirs.get(name) == ours.get(name):
                continue
            if name in ("weights", "adapters"):
                raise FormatError(f"{self._path} was saved by another model: its {name} differ")
            difference = f"{name} was {theirs.get(name, 'not set')}, and is now {ours.get(name, 'not set')}"
            raise FormatError(f"{self._path} was saved by another model, or with other settings: {difference}")

    def sequence(self, runner: Runner, cache: Cache) -> TokenSequence:
        sequence = TokenSequence(cache)
        try:
            sequence.tokens = checked_ids(self._tensors["tokens"]().tolist(), runner.vocabulary_size)
        except InputError as error:
            raise self._damaged(str(error)) from None
        end = sequence.cached = len(sequence.tokens)
        checkpoints = sequence.checkpoints = self._fact("checkpoints")
        lengths = self._fact("lengths")
        is_in_text = all(type(length) is int and 0 <= length <= end for length in (*lengths, *checkpoints))
        if not (is_in_text and {end, *checkpoints} <= set(lengths) and len(checkpoints) <= MOST_CHECKPOINTS):
            raise self._damaged("its checkpoints do not fit its tokens")
        if sequence.is_recurrent:
            sequence.states = {length: self._state(cache, length) for length in checkpoints}
            cache.write_state(self._state(cache, end))
        for index, slot in enumerate(runner.memory_slots if end else []):
            cache.restore(slot, lengths, partial(self._read, f"memory.{index}."))
        return sequence

    def max_length(self, runner: Runner, tokens: int, wanted: int | None) -> int:
        own = int(self._fact("max_length"))
        chosen = wanted or own
        if tokens > chosen:
            raise InputError(f"{self._path} has {tokens} tokens, but the context holds {chosen}")
        if not all(np.array_equal(rope.frequencies(own), rope.frequencies(chosen)) for rope in runner.ropes):
            raise InputError(
                f"{self._path} was saved with a max_length of {own}, and at {chosen} this model's RoPE factors differ"
            )
        return chosen
