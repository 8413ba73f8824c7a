"""`Config`: all that tells one decoder from another."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from qcandle.graph.operations import DeltaShape, Function, Gating, Heads
from qcandle.graph.rope import RopeConfig

if TYPE_CHECKING:
    from qcandle.models.decoder import Decoder


class Mixer(Enum):
    """How a layer passes information between positions."""

    ATTENTION = auto()
    SHORT_CONVOLUTION = auto()
    DELTA_RULE = auto()


class QueryKeyNorm(Enum):
    """What is normalized of the queries and keys."""

    NOTHING = auto()
    HEADS = auto()
    HEADS_IF_STORED = auto()  # only the tensors' names tell
    HEADS_AFTER_ROPE = auto()
    WHOLE_ROWS = auto()


@dataclass(frozen=True)
class LayerConfig:
    rope: RopeConfig | None
    window: int | None = None
    mixer: Mixer = Mixer.ATTENTION


@dataclass(frozen=True)
class Config:
    """The defaults are Llama's."""

    layers: tuple[LayerConfig, ...]
    width: int
    heads: Heads
    context_length: int
    original_length: int  # of the context that it was first trained on
    norm_epsilon: float
    query_scale: float

    network: type[Decoder] | None = None  # for a family with a block of its own
    causal: bool = True  # or else it is an encoder, and a window is how far a token sees on each side
    layer_norm: bool = False  # in place of RMS norm
    pre_norms: bool = True  # on each branch's input
    post_norms: bool = False  # on each branch's result, before it is added
    parallel: bool = False  # the mixer and the feed-forward network share one input
    learned_positions: bool = False
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of each branch's result, before it is added
    logit_scale: float = 1.0
    logit_cap: float | None = None

    query_key_norm: QueryKeyNorm = QueryKeyNorm.NOTHING
    attention_cap: float | None = None
    attention_gate: bool = False  # each head's query is followed by a gate for its result
    query_sharpening: float = 0.0

    activation: Function = "silu"
    gated: bool = True
    experts: int = 0
    experts_used: int = 0
    expert_scale: float = 1.0
    expert_gating: Gating = "softmax"
    normalize_experts: bool = True
    dense_layers: int = 0  # the first so many have no experts

    convolution_length: int = 0
    delta: DeltaShape | None = None

    ffn_norm_name: str = "ffn_norm"
    output_norm_name: str = "output_norm"
    draft_layers: int = 0  # that follow the model's own in the file, for an engine that drafts tokens with them

    @property
    def attention_layers(self) -> int:
        return sum(layer.mixer is Mixer.ATTENTION for layer in self.layers)

    @property
    def cache_bytes_per_token(self) -> int:
        return self.attention_layers * self.heads.key_value * self.heads.size * 4 if self.causal else 0
