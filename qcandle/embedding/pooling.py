"""From the rows of a passage's tokens to its one vector, or its one score."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcandle.embedding.packing import read_both_ways, read_forwards
from qcandle.embedding.passages import Passage
from qcandle.errors import InputError
from qcandle.runtime.damage import check_results
from qcandle.runtime.runner import Result, Runner

_POOLINGS = {1: "mean", 2: "cls", 3: "last"}  # by the value of `pooling_type`


def _key(metadata: Mapping[str, Any], name: str) -> Any:
    return metadata.get(f"{metadata['general.architecture']}.{name}")


def _pooled(
    runner: Runner, passages: Sequence[Passage], result: Result, pooling: str
) -> Iterator[tuple[int, NDArray[np.float64]]]:
    if runner.config.causal:
        if pooling == "cls":  # the first token sees no other
            passages = [Passage(passage.ids[:1]) for passage in passages]
        every = read_forwards(runner, passages, result, only_last=pooling == "last")
    else:
        every = read_both_ways(runner, passages, result)
    for index, pieces in every:
        yield index, _pool(pieces, pooling)


def _pool(pieces: Iterable[NDArray[np.float32]], pooling: str) -> NDArray[np.float64]:
    total: Any = 0.0
    count = 0
    for rows in pieces:
        check_results(rows)
        total += rows.sum(axis=0, dtype=np.float64)
        count += len(rows)
    return total / count if pooling == "mean" else rows[0 if pooling == "cls" else -1].astype(np.float64)


class Embedding:
    """One way to embed with a model. `pooling` of None is the file's."""

    def __init__(self, runner: Runner, metadata: Mapping[str, Any], pooling: str | None = None) -> None:
        results = runner.network.results
        if not pooling and "scores" in results and "logits" not in results:
            raise InputError("this model is a reranker: it scores documents for a query, and was not made to embed")
        stated = _key(metadata, "pooling_type")
        self._pooling = pooling or (_POOLINGS.get(stated, "mean") if isinstance(stated, int) else "mean")
        if self._pooling not in _POOLINGS.values():
            raise InputError(f"pooling is one of {', '.join(_POOLINGS.values())}, not {pooling!r}")
        self._runner = runner
        self.width = results["embeddings"][0].width

    def vectors(self, passages: Sequence[Passage], *, normalize: bool) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Each with its passage's number, in the order in which they are ready."""
        for index, vector in _pooled(self._runner, passages, "embeddings", self._pooling):
            length = np.sqrt(np.square(vector).sum()) if normalize else 1
            yield index, (vector / (length or 1)).astype(np.float32)


class Ranking:
    """A model's head, as a judge of relevance: one logit, or those of "yes" and "no"."""

    def __init__(self, runner: Runner, metadata: Mapping[str, Any]) -> None:
        if "scores" not in runner.network.results:
            raise InputError("this model cannot rerank: its file has no classification head (cls.output.weight)")
        classes = runner.network.results["scores"][0].width
        labels = _key(metadata, "classifier.output_labels")
        self._is_yes_or_no = classes == 2 and labels == ["yes", "no"]
        if classes > 1 and not self._is_yes_or_no:
            raise InputError(f"this model cannot rerank: it sorts texts into {classes} classes, and gives no one score")
        self._runner = runner

    def scores(self, passages: Sequence[Passage]) -> Iterator[tuple[int, float]]:
        """Each with its passage's number, in the order in which they are ready."""
        pooling = "last" if self._runner.config.causal else "cls"
        for index, logits in _pooled(self._runner, passages, "scores", pooling):
            score = np.exp(logits[0] - np.logaddexp(*logits)) if self._is_yes_or_no else logits[0]
            yield index, float(np.float32(score))
