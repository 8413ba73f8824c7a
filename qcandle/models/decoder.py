"""The decoder that most families are a configuration of. An unusual one overrides its block."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from qcandle.errors import FormatError
from qcandle.graph.operations import Embed, Given, Linear, SoftCap
from qcandle.graph.rope import Rope, RopeConfig
from qcandle.graph.values import Parameter, Value
from qcandle.models import feed_forward, mixers
from qcandle.models.config import Config, Mixer
from qcandle.models.weights import Weights

if TYPE_CHECKING:
    from qcandle.tensor.qtensor import QTensor


class Decoder:
    """Making one builds its graph, from the tokens to the `results`, which a step asks for by name."""

    def __init__(self, config: Config, tensors: Mapping[str, QTensor]) -> None:
        taken: dict[str, Parameter] = {}
        weights = Weights(config, tensors, taken)
        self._taken = taken
        self.config = config
        self.vocabulary_size = weights.shape("token_embd.weight")[0]
        self._table = weights.parameter("token_embd.weight", self.vocabulary_size, config.width)
        self._ropes = {rope: self._rope(rope, weights) for rope in {layer.rope for layer in config.layers}}

        layer_inputs = []
        x = self._embeddings(weights)
        for index in range(len(config.layers)):
            layer_inputs.append(x)
            x = self._block(x, weights.within(f"blk.{index}"), index)
        self.layer_inputs = layer_inputs
        self.results = self._results(layer_inputs, x, weights)

        _refuse_unused([name for name in tensors if name not in taken], config)

    def results_for_prediction(self, tensors: Mapping[str, QTensor]) -> dict[str, list[Value]]:
        """What a multi-token-prediction layer needs of the model. They have the same parameters as the `results`."""
        weights = Weights(self.config, tensors, self._taken)
        return {
            "logits and embeddings": [*self.results["logits"], *self.results["embeddings"]],
            "token embeddings": [self._embeddings(weights)],
            "logits of states": [self._logits(Given(0, self.config.width), weights)],
        }

    def _embeddings(self, weights: Weights) -> Value:
        config = self.config
        x = _scaled(Embed(self._table), config.embedding_scale)
        if config.learned_positions:
            x = x + Embed(weights.parameter("position_embd.weight", config.context_length, config.width), "positions")
        return x

    def _block(self, x: Value, weights: Weights, index: int) -> Value:
        normalized = self._before_branch("attn_norm", x, weights)
        if self.config.parallel:
            return x + self._feed_forward(normalized, weights, index) + self._mix(normalized, weights, index)
        x = x + self._mix(normalized, weights, index)
        return x + self._feed_forward(self._before_branch(self.config.ffn_norm_name, x, weights), weights, index)

    def _mix(self, x: Value, weights: Weights, index: int) -> Value:
        match self.config.layers[index].mixer:
            case Mixer.ATTENTION:
                x = self._attention(x, weights, index)
            case Mixer.SHORT_CONVOLUTION:
                x = mixers.short_convolution(x, weights, self.config)
            case Mixer.DELTA_RULE:
                x = mixers.gated_delta_net(x, weights, self.config)
            case Mixer.STATE_SPACE:
                x = mixers.state_space(x, weights, self.config)
        return self._after_branch("post_attention_norm", x, weights)

    def _attention(self, x: Value, weights: Weights, index: int) -> Value:
        layer = self.config.layers[index]
        return mixers.attention(x, weights, self.config.of_layer(index), self._ropes[layer.rope], layer.window)

    def _feed_forward(self, x: Value, weights: Weights, index: int) -> Value:
        if self.config.experts and index >= self.config.dense_layers:
            x = feed_forward.mixture_of_experts(x, weights, self.config.of_layer(index))
        else:
            x = feed_forward.dense(x, weights, self.config)
        return self._after_branch("post_ffw_norm", x, weights)

    def _before_branch(self, norm_name: str, x: Value, weights: Weights) -> Value:
        return weights.norm(norm_name, x) if self.config.pre_norms else x

    def _after_branch(self, norm_name: str, x: Value, weights: Weights) -> Value:
        if self.config.post_norms:
            x = weights.norm(norm_name, x)
        return _scaled(x, self.config.branch_scale)

    def _results(self, layer_inputs: list[Value], x: Value, weights: Weights) -> dict[str, list[Value]]:
        x = weights.norm(self.config.output_norm_name, x)
        if not self.config.predicts_tokens:
            return {"embeddings": [x]}
        return {"logits": [self._logits(x, weights)], "embeddings": [x], "hidden states": [*layer_inputs, x]}

    def _logits(self, x: Value, weights: Weights) -> Value:
        if "output.weight" in weights:
            logits = weights.linear("output", x, self.vocabulary_size)
        else:  # tied
            logits = Linear(x, self._table, weights.optional("output.bias", self.vocabulary_size))
        logits = _scaled(logits, self.config.logit_scale)
        return SoftCap(logits, self.config.logit_cap) if self.config.logit_cap else logits

    def _rope(self, rope: RopeConfig | None, weights: Weights) -> Rope | None:
        if rope is None:
            return None
        names = ["rope_factors_short.weight", "rope_factors_long.weight"]
        if "rope_freqs.weight" in weights:
            names = ["rope_freqs.weight"] * 2
        plain = rope.frequencies()
        short, long = (
            plain * (1 / weights.constants(name, len(plain))) if rope.takes_factors and name in weights else plain
            for name in names
        )
        return Rope(rope, short, long, self.config.original_length)


def build(config: Config, tensors: Mapping[str, QTensor]) -> Decoder:
    return (config.network or Decoder)(config, tensors)


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _refuse_unused(names: list[str], config: Config) -> None:
    layers = len(config.layers)
    drafting = "|".join(str(index) for index in range(layers, layers + config.draft_layers))
    if unused := [name for name in names if not re.match(rf"blk\.({drafting})\.", name)]:
        listed = ", ".join(map(repr, unused[:3]))
        raise FormatError(f"{len(unused)} of the tensors have no place in this architecture: {listed}")
