"""The networks that give embeddings or scores.

A head is applied to every token, and the caller then pools. For a mean that is the same, since those heads are linear.
"""

import numpy as np

from qcandle.errors import FormatError
from qcandle.graph.operations import Embed, SoftCap
from qcandle.graph.values import Value
from qcandle.models.decoder import Decoder
from qcandle.models.weights import Weights

_NO_POOLER = (
    "this reranker has no pooler (cls.weight), which llama.cpp's converter drops from BERT, "
    "so its scores would mean nothing; load its safetensors instead"
)


class Bert(Decoder):
    """The original transformer's block, which normalizes each sum."""

    def _embeddings(self, weights: Weights) -> Value:
        x = super()._embeddings(weights)
        if "token_types.weight" in weights:
            count = weights.shape("token_types.weight")[0]
            types = weights.parameter("token_types.weight", count, x.width)
            if count == 1:  # it serves both texts of a pair
                types = types.part(np.array([0, 0]))
            x = x + Embed(types, "types")
        return weights.norm("token_embd_norm", x)

    def _block(self, x: Value, weights: Weights, index: int) -> Value:
        x = weights.norm("attn_output_norm", x + self._mix(x, weights, index))
        return weights.norm("layer_output_norm", x + self._feed_forward(x, weights, index))

    def _results(self, layer_inputs: list[Value], x: Value, weights: Weights) -> dict[str, list[Value]]:
        if "cls.output.weight" not in weights:
            return {"embeddings": [x]}
        if "cls.weight" not in weights:
            raise FormatError(_NO_POOLER)
        if "token_types.weight" not in weights:  # the one sign of DistilBERT, whose head has a ReLU
            raise FormatError("DistilBERT's classification heads are not supported, but its embedding models are")
        hidden = SoftCap(_projected("cls", x, weights), 1.0)  # the plain tanh
        return {"embeddings": [x], "scores": [_projected("cls.output", hidden, weights)]}


class Embedder(Decoder):
    """A decoder's blocks, and then the Dense layers of sentence-transformers, if the file has them."""

    def _results(self, layer_inputs: list[Value], x: Value, weights: Weights) -> dict[str, list[Value]]:
        x = weights.norm("output_norm", x)
        for name in ("dense_2", "dense_3"):
            if f"{name}.weight" in weights:
                x = _projected(name, x, weights)
        weights.optional("output.weight", *self._table.shape)  # of the language model that it was made from
        return {"embeddings": [x]}


class ModernBert(Embedder):
    """The first block's norm is moved before it, where the residual gets it too."""

    def _embeddings(self, weights: Weights) -> Value:
        if "cls.output.weight" in weights:
            raise FormatError("ModernBERT's classification heads are not supported, but its embedding models are")
        return weights.norm("token_embd_norm", super()._embeddings(weights))

    def _block(self, x: Value, weights: Weights, index: int) -> Value:
        x = x + self._mix(weights.norm("attn_norm", x) if index else x, weights, index)
        return x + self._feed_forward(weights.norm("ffn_norm", x), weights, index)


class Reranker(Decoder):
    """A decoder with a second head, cut down to the logits of "yes" and "no"."""

    def _results(self, layer_inputs: list[Value], x: Value, weights: Weights) -> dict[str, list[Value]]:
        return _with_scores(super()._results(layer_inputs, x, weights), weights)


class BareReranker(Embedder):
    """With only that head."""

    def _results(self, layer_inputs: list[Value], x: Value, weights: Weights) -> dict[str, list[Value]]:
        return _with_scores(super()._results(layer_inputs, x, weights), weights)


def _with_scores(results: dict[str, list[Value]], weights: Weights) -> dict[str, list[Value]]:
    return results | {"scores": [_projected("cls.output", results["embeddings"][0], weights)]}


def _projected(name: str, x: Value, weights: Weights) -> Value:
    """To as many columns as the tensor has rows."""
    return weights.linear(name, x, weights.shape(f"{name}.weight")[0])
