"""The transformer. Attributes are named as the file's tensors are."""

import numpy as np
from numpy.typing import NDArray

from qcandle.cpu.plan import Plan
from qcandle.errors import FormatError
from qcandle.models.config import Config
from qcandle.models.weights import Weights
from qcandle.nn.attention import attention
from qcandle.nn.batch import Batch, embed, keep_outputs
from qcandle.nn.cache import KeyValueCache
from qcandle.nn.linear import add_linear, linear
from qcandle.nn.norm import normalize
from qcandle.nn.rope import Rope
from qcandle.quant.matmul import swiglu


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        name, width, heads = f"blk.{index}", config.width, config.heads
        self.attn_norm = weights.norm(f"{name}.attn_norm", width, config.norm_epsilon)
        self.attn_q = weights.matrix(f"{name}.attn_q", heads.query * heads.size, width)
        self.attn_k = weights.matrix(f"{name}.attn_k", heads.key_value * heads.size, width)
        self.attn_v = weights.matrix(f"{name}.attn_v", heads.key_value * heads.size, width)
        self.attn_output = weights.matrix(f"{name}.attn_output", width, heads.query * heads.size)
        self.ffn_norm = weights.norm(f"{name}.ffn_norm", width, config.norm_epsilon)
        self.ffn_gate = weights.matrix(f"{name}.ffn_gate", config.feed_forward, width)
        self.ffn_up = weights.matrix(f"{name}.ffn_up", config.feed_forward, width)
        self.ffn_down = weights.matrix(f"{name}.ffn_down", width, config.feed_forward)


def _rope(config: Config, weights: Weights) -> Rope:
    pairs = config.rope_dimensions // 2
    frequencies = config.rope_base ** (-np.arange(pairs) / pairs) / config.rope_scale
    if "rope_freqs.weight" in weights:
        frequencies /= weights.vector("rope_freqs.weight", pairs)[:pairs]
    return Rope(frequencies)


class Decoder:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.vocabulary_size = config, weights.shape("token_embd.weight")[0]
        if not self.vocabulary_size:
            raise FormatError("tensor 'token_embd.weight' has no rows")
        shape, is_tied = (self.vocabulary_size, config.width), "output.weight" not in weights
        self.token_embd = weights.matrix("token_embd", *shape, only_looked_up=not is_tied)
        self.layers = [Layer(config, weights, index) for index in range(config.layers)]
        self.output_norm = weights.norm("output_norm", config.width, config.norm_epsilon)
        self.output = self.token_embd if is_tied else weights.matrix("output", *shape)
        self.rope = _rope(config, weights)
        weights.finish()

    def new_cache(self) -> KeyValueCache:
        return KeyValueCache(self.config.layers, self.config.heads)

    def forward(self, plan: Plan, batch: Batch) -> NDArray[np.float32]:
        """Record one step, and return where it will leave its logits."""
        x = embed(plan, batch, self.token_embd)  # (tokens, width)
        for index, layer in enumerate(self.layers):
            normed = normalize(plan, x, layer.attn_norm)
            q, k, v = linear(plan, "q, k and v", normed, layer.attn_q, layer.attn_k, layer.attn_v)
            attended = attention(plan, batch, index, self.config.heads, self.rope, q, k, v)
            if layer is self.layers[-1]:  # the cache is complete, so only rows that give logits matter now
                if not batch.output_rows:
                    return np.empty((0, self.vocabulary_size), np.float32)
                x, attended = keep_outputs(plan, batch, x, attended)
            add_linear(plan, "attention output", x, attended, layer.attn_output)
            hidden = swiglu(plan, normalize(plan, x, layer.ffn_norm), layer.ffn_gate, layer.ffn_up)
            add_linear(plan, "down", x, hidden, layer.ffn_down)
        (logits,) = linear(plan, "logits", normalize(plan, x, self.output_norm), self.output)
        return logits[:, : self.vocabulary_size]
