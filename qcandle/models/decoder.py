"""The one decoder that every family is a configuration of. Attributes are named as the file's tensors are."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from qcandle.backends.cpu.batch import Batch
from qcandle.backends.cpu.cache import Cache
from qcandle.backends.cpu.layers.experts import Experts, add_experts
from qcandle.backends.cpu.layers.linear import add_linear, linear
from qcandle.backends.cpu.layers.norm import add_normalized, normalize
from qcandle.backends.cpu.layers.rope import Rope, RopeConfig
from qcandle.backends.cpu.layers.rows import assign, look_up, take
from qcandle.backends.cpu.plan import Plan
from qcandle.backends.cpu.products.activations import Activations, prepare
from qcandle.backends.cpu.products.matmul import activate
from qcandle.backends.cpu.products.matrix import Matrix
from qcandle.models.config import Config
from qcandle.models.mixers import mixer
from qcandle.models.weights import Weights
from qcandle.tensor.qtensor import from_array

Rows = NDArray[np.float32]  # (tokens, width, padded to whole groups)


class FeedForward:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        width = config.width
        hidden = weights.shape(f"{name}.ffn_down.weight")[-1]
        self.activation = config.activation
        self.ffn_gate: Matrix | None = None
        if config.gated and f"{name}.ffn_gate.weight" not in weights:
            self.ffn_gate, self.ffn_up = weights.stacked(f"{name}.ffn_up", [hidden, hidden], width)
        else:
            self.ffn_gate = weights.matrix(f"{name}.ffn_gate", hidden, width) if config.gated else None
            self.ffn_up = weights.matrix(f"{name}.ffn_up", hidden, width)
        self.ffn_down = weights.matrix(f"{name}.ffn_down", width, hidden)
        self.post_ffw_norm = weights.norm(f"{name}.post_ffw_norm", width) if config.post_norms else None

    def add_to(self, plan: Plan, residual: Rows, x: Activations) -> None:
        hidden = activate(plan, x, self.activation, self.ffn_gate, self.ffn_up)
        add_linear(plan, "down", residual, hidden, self.ffn_down, self.post_ffw_norm)


class MixtureOfExperts:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        stacked = f"{name}.ffn_down_exps.weight"
        width = config.width
        hidden = weights.shape(f"{name}.ffn_down.0.weight" if f"{name}.ffn_down.0.weight" in weights else stacked)[-1]
        self.activation = config.activation
        self.experts = Experts(
            router=weights.matrix(f"{name}.ffn_gate_inp", config.experts, width),
            gate=weights.experts(f"{name}.ffn_gate", hidden, width),
            up=weights.experts(f"{name}.ffn_up", hidden, width),
            down=weights.experts(f"{name}.ffn_down", width, hidden),
            used=config.experts_used,
            scale=config.expert_scale,
        )

    def add_to(self, plan: Plan, residual: Rows, x: Activations) -> None:
        add_experts(plan, residual, x, self.experts, self.activation)


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int, rope: Rope | None) -> None:
        name = f"blk.{index}"
        width = config.width
        self.attn_norm = weights.norm(f"{name}.attn_norm", width)
        self.mixer = mixer(config, weights, index, rope)
        self.post_attention_norm = weights.norm(f"{name}.post_attention_norm", width) if config.post_norms else None
        self.ffn_norm = None if config.parallel else weights.norm(f"{name}.{config.ffn_norm_name}", width)
        self.ffn = (MixtureOfExperts if config.experts else FeedForward)(config, weights, name)

    def add_to(self, plan: Plan, x: Rows, mixed: Activations) -> None:
        """All that follows the mixer, which no longer connects one token with another."""
        if self.ffn_norm is None:  # parallel: it reads `x` as the mixer did
            self.ffn.add_to(plan, x, normalize(plan, x, self.attn_norm))
        add_linear(plan, "mixer output", x, mixed, self.mixer.output, self.post_attention_norm)
        if self.ffn_norm is not None:
            self.ffn.add_to(plan, x, normalize(plan, x, self.ffn_norm))


class Embeddings:
    def __init__(self, config: Config, weights: Weights, is_tied: bool) -> None:
        shape = (weights.shape("token_embd.weight")[0], config.width)
        factors = weights.adapters.pop("token_embd.weight", None)
        self.token_embd = (weights.matrix if is_tied else weights.table)("token_embd", *shape)  # held once either way
        self.update = factors and (from_array(factors.b)._matrix(), from_array(factors.a.T)._matrix())
        self.scale = config.embedding_scale
        self.position_embd = None
        if config.learned_positions:
            self.position_embd = weights.table("position_embd", config.context_length, config.width)

    def __call__(self, plan: Plan, batch: Batch) -> Rows:
        x = look_up(plan, "residual", self.token_embd, batch.ids)
        if self.update:
            add_linear(
                plan, "adapters", x, prepare(plan, look_up(plan, "rank", self.update[0], batch.ids)), self.update[1]
            )
        if self.position_embd or self.scale != 1:
            assign(
                plan,
                x,
                x,
                self.scale,
                self.position_embd and look_up(plan, "positions", self.position_embd, batch.positions),
            )
        return x


def _rope(config: Config, weights: Weights, rope: RopeConfig) -> Rope:
    names = ("rope_freqs",) * 2 if "rope_freqs.weight" in weights else ("rope_factors_short", "rope_factors_long")
    pairs = rope.dimensions // 2
    divisors = [
        weights.array(f"{name}.weight", pairs) if f"{name}.weight" in weights else np.ones(pairs) for name in names
    ]
    return Rope(rope, np.array(divisors, np.float32), config.original_length)


class Decoder:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config
        is_tied = "output.weight" not in weights
        self.embeddings = Embeddings(config, weights, is_tied)
        self.vocabulary_size = self.embeddings.token_embd.rows
        ropes = {
            rope: _rope(config, weights, rope) if rope else None
            for rope in dict.fromkeys(layer.rope for layer in config.layers)
        }
        self.layers = [Layer(config, weights, index, ropes[layer.rope]) for index, layer in enumerate(config.layers)]
        self.output_norm = weights.norm(config.output_norm_name, config.width)
        if is_tied:
            self.output = replace(self.embeddings.token_embd, bias=weights.bias("output", self.vocabulary_size))
        else:
            self.output = weights.matrix("output", self.vocabulary_size, config.width)
        self._state_floats = weights.reserve_state(0)
        weights.finish()

    def new_cache(self) -> Cache:
        return Cache(self.config.attention_layers, self.config.heads, self._state_floats)

    def forward(self, plan: Plan, batch: Batch) -> NDArray[np.float32]:
        """Record one step, and return where it will leave its result: a row for each token that wants one."""
        x = self.embeddings(plan, batch)
        result = batch.shape.result
        earlier_states = len(self.layers) if result == "hidden states" else 0
        states = np.zeros((batch.tokens, earlier_states + 1, x.shape[1] * (result != "logits")), np.float32)
        for index, layer in enumerate(self.layers):
            if earlier_states:
                assign(plan, states[:, index], x)
            mixed = layer.mixer(plan, batch, normalize(plan, x, layer.attn_norm))
            if layer is self.layers[-1]:  # the cache is complete, so only the rows that are wanted matter now
                if not batch.output_rows:
                    return np.empty((0, self.vocabulary_size), np.float32)
                x, mixed = take(plan, batch.output_rows, x, mixed)
            layer.add_to(plan, x, mixed)
        if result != "logits":
            assign(plan, states[:, -1], x, 0.0)
            add_normalized(plan, states[:, -1], x, self.output_norm)
            return states[:, :, : self.config.width]
        (logits,) = linear(plan, "logits", normalize(plan, x, self.output_norm), self.output, cap=self.config.logit_cap)
        return logits[:, : self.vocabulary_size]
