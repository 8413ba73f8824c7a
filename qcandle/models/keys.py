"""Reading an architecture's metadata, with the format's defaults, into the parts of a `Config`."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from math import isfinite, log
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import REQUIRED, setting
from qcandle.graph.operations import Gating, Groups, Heads
from qcandle.graph.rope import RopeConfig, Yarn
from qcandle.models.config import Config, LayerConfig

MAX_LAYERS = 4096
MAX_HEAD_SIZE = 1024
MAX_EXPERTS = 4096
MAX_CONVOLUTION = 16
MAX_COUNT = 1 << 30
_GATINGS: dict[int, Gating] = {1: "softmax", 2: "sigmoid"}


def checked_heads(query: int, key_value: int, size: int, value_size: int) -> Heads:
    if not (query and key_value) or query % key_value:
        raise FormatError(f"{query} query heads cannot share {key_value} key-value heads evenly")
    if size % 2 or not 0 < size <= MAX_HEAD_SIZE or value_size != size:
        raise FormatError(f"keys and values must have one even size, of at most {MAX_HEAD_SIZE}")
    return Heads(query, key_value, size)


class Keys:
    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata = metadata
        self._prefix = f"{architecture}."
        self.draft_layers = self.count("nextn_predict_layers", 0)
        self.layer_count = self.count("block_count", most=MAX_LAYERS) - self.draft_layers
        if self.layer_count < 1:
            raise FormatError("the file has only drafting layers, and no model")

    @property
    def vocabulary_size(self) -> int:
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        return int(self.count("vocab_size", len(tokens) if isinstance(tokens, Sized) else 0))

    def raw(self, key: str) -> Any:
        return self._metadata.get(self._prefix + key)

    def _positive(self, key: str, kind: type, default: Any, most: float) -> Any:
        """Files write 0 for a setting that is not in use, so that gives the default too."""
        value = setting(self._metadata, self._prefix + key, kind, REQUIRED if default is REQUIRED else 0)
        if value == 0 and default is not REQUIRED:
            return default
        if not (0 < value <= most and isfinite(value)):
            raise FormatError(f"{self._prefix}{key} must be above 0 and at most {most:g}, not {value}")
        return value

    def count(self, key: str, default: Any = REQUIRED, *, most: int = MAX_COUNT) -> Any:
        return self._positive(key, int, default, most)

    def real(self, key: str, default: Any = REQUIRED) -> Any:
        return self._positive(key, float, default, 1e30)

    def real_or_zero(self, key: str, default: float) -> float:
        """For a setting that is in use unless the file says 0."""
        return float(self.real(key, default if self.raw(key) is None else 0.0))

    def flag(self, key: str, default: bool) -> bool:
        return bool(setting(self._metadata, self._prefix + key, bool, default))

    def gating(self, default: Gating = "sigmoid") -> Gating:
        """For the families that state it."""
        if not (number := self.count("expert_gating_func", 0)):
            return default
        if number not in _GATINGS:
            raise FormatError(f"{self._prefix}expert_gating_func is {number}; only softmax and sigmoid are supported")
        return _GATINGS[number]

    def expert_groups(self, experts: int, used: int, judged_by: int) -> Groups | None:
        number = self.count("expert_group_count", 1)
        groups = Groups(number, self.count("expert_group_used_count", number), judged_by)
        if not experts or groups.used >= number:
            return None
        size = experts // number
        if experts % number or size < groups.judged_by or groups.used * size < used:
            raise FormatError(f"cannot choose {used} of {experts} experts within {groups.used} of {number} groups")
        return groups

    def each_layer(self, key: str, default: Any = REQUIRED) -> list[int]:
        """A count that may be an array, with one for each layer."""
        values = self.raw(key)
        if not isinstance(values, list):
            return [self.count(key, default)] * self.layer_count
        if len(values) < self.layer_count or not all(isinstance(value, int) and value >= 0 for value in values):
            raise FormatError(f"{self._prefix}{key} must have a count for each of the {self.layer_count} layers")
        return values[: self.layer_count]

    def all_but_every(self, period: int, period_key: str, list_key: str) -> list[bool]:
        """For each layer: as an array in the file says, or else True except for the last of each period."""
        if isinstance(self.raw(list_key), list):
            return [bool(flag) for flag in self.each_layer(list_key)]
        period = self.count(period_key, period)
        return [(index + 1) % period != 0 for index in range(self.layer_count)]

    def local_layers(self, period: int) -> list[bool]:
        """Which layers have the sliding window."""
        return self.all_but_every(period, "attention.sliding_window_pattern", "attention.sliding_window_pattern")

    def local_base(self, default: float) -> float:
        """RoPE's, in those layers."""
        base = float(self.real("rope.freq_base_swa", default))
        if base <= 1:
            raise FormatError(f"{self._prefix}rope.freq_base_swa must be above 1, not {base}")
        return base

    def windows(self) -> list[int | None]:
        """For a family that usually has none. A size alone means nothing: configs state one that they do not use."""
        if not isinstance(self.raw("attention.sliding_window_pattern"), list):
            return [None] * self.layer_count
        window = self.count("attention.sliding_window", None)
        return [window if flag else None for flag in self.each_layer("attention.sliding_window_pattern")]

    @property
    def original_length(self) -> int:
        return int(self.count("rope.scaling.original_context_length", self.count("context_length")))

    def heads(self) -> Heads:
        query = set(self.each_layer("attention.head_count")) - {0}
        key_value = set(self.each_layer("attention.head_count_kv", max(query, default=0))) - {0}
        if len(query) != 1 or len(key_value) != 1:
            raise FormatError("every attention layer must have the same number of heads")
        size = self.count("attention.key_length", self.count("embedding_length") // max(query))
        return checked_heads(query.pop(), key_value.pop(), size, self.count("attention.value_length", size))

    def recurrent_heads(self) -> tuple[int, int]:
        """Of keys, and of values."""
        keys, values = self.count("ssm.group_count"), self.count("ssm.time_step_rank")
        if values % keys:
            raise FormatError(f"{values} recurrent heads cannot share {keys} groups evenly")
        return keys, values

    def rope(self, *, half_split: bool, size: int | None = None) -> RopeConfig:
        """`size` is of a head, for a family whose `heads` are not the usual ones."""
        size = size or self.heads().size
        dimensions = self.count("rope.dimension_count", size, most=size)
        base = self.real("rope.freq_base", 10000.0)
        if dimensions % 2 or base <= 1:
            raise FormatError(f"cannot rotate {dimensions} dimensions in pairs, from a base of {base}")
        kind = setting(self._metadata, f"{self._prefix}rope.scaling.type", str, "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise FormatError(f"RoPE scaling of type {kind!r} is not supported")
        scale = 1.0 if kind == "none" else self.real("rope.scaling.factor", self.real("rope.scale_linear", 1.0))
        rope = RopeConfig(dimensions, base, half_split, scale, magnitude=self.real("rope.scaling.attn_factor", 1.0))
        if kind != "yarn":
            return rope
        turns = self.real("rope.scaling.yarn_beta_fast", 32.0), self.real("rope.scaling.yarn_beta_slow", 1.0)
        growth = 0.1 * log(max(scale, 1))
        damping = self.real("rope.scaling.yarn_log_multiplier", 0.0)
        magnitude = rope.magnitude * (1 + growth) / (1 + growth * damping)
        whole_pairs = self.flag("rope.scaling.yarn_truncate", True)
        return replace(rope, yarn=Yarn(self.original_length, *turns, whole_pairs), magnitude=magnitude)

    def config(
        self,
        *,
        half_split: bool = False,
        layer_norm: bool = False,
        usual_epsilon: float = REQUIRED,
        judged_by: int = 2,
        **changes: Any,
    ) -> Config:
        """A Llama of the file's dimensions, with the changes that make a family."""
        heads = changes.get("heads") or self.heads()
        experts = self.count("expert_count", 0, most=MAX_EXPERTS)
        used = changes.get("experts_used") or (self.count("expert_used_count", most=experts) if experts else 0)
        if not (layers := changes.get("layers")):
            rope = self.rope(half_split=half_split)
            layers = tuple(LayerConfig(rope, window) for window in self.windows())
        plain = Config(
            layers=layers,
            width=self.count("embedding_length"),
            heads=heads,
            context_length=self.count("context_length"),
            original_length=self.original_length,
            norm_epsilon=self.real(
                "attention.layer_norm_epsilon" if layer_norm else "attention.layer_norm_rms_epsilon", usual_epsilon
            ),
            query_scale=heads.size**-0.5,
            predicts_tokens=self.flag("predicts_tokens", True),
            layer_norm=layer_norm,
            experts=experts,
            experts_used=used,
            expert_groups=self.expert_groups(experts, used, judged_by),
            expert_scale=self.real("expert_weights_scale", 1.0),
            draft_layers=self.draft_layers,
        )
        return replace(plain, **changes)
