"""A GGUF model, as the way back reads it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qcandle.models.config import Config, Mixer
from qcandle.models.families import read_config
from qcandle.runtime.tensors import runnable_tensors
from qcandle.tensor.qtensor import QTensor


@dataclass(frozen=True)
class Original:
    """Its config and tensors are those that would run, so the format's defaults and older layouts are dealt with."""

    metadata: Mapping[str, Any]
    config: Config
    tensors: Mapping[str, QTensor]

    @classmethod
    def read(cls, metadata: Mapping[str, Any], stored: Mapping[str, QTensor]) -> "Original":
        config = read_config(metadata)
        return cls(metadata, config, runnable_tensors(stored, config))

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def key(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}", default)

    def has(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.tensors)

    def columns(self, matrix: str, layer: int = 0) -> int:
        """0 if the layer has no such matrix."""
        tensor = self.tensors.get(f"blk.{layer}.{matrix}.weight")
        return 0 if tensor is None else tensor.shape[-1]

    def attention_layers(self) -> list[int]:
        return [index for index, layer in enumerate(self.config.layers) if layer.mixer is Mixer.ATTENTION]

    def fused_rows(self, layer: int) -> dict[str, range]:
        """Where queries, keys and values lie in the layer's `attn_qkv`."""
        heads = self.config.of_layer(layer).heads
        queries = heads.query * heads.size * (2 if self.config.attention_gate else 1)
        keys = heads.key_value * heads.size
        return {
            "attn_q": range(queries),
            "attn_k": range(queries, queries + keys),
            "attn_v": range(queries + keys, queries + 2 * keys),
        }
