"""What the flags of `qcandle serve` decide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qcandle.model import Model

USUAL_CONTEXT = 8192
USUAL_BODY_BYTES = 8 << 20


@dataclass(frozen=True)
class Settings:
    context_length: int | None = None  # by default each model's own, up to USUAL_CONTEXT
    parallel: int = 8  # for each model
    queue: int = 64
    body_bytes: int = USUAL_BODY_BYTES
    truncate: bool = False  # texts to embed or rerank, unless a request says otherwise
    speculate: bool = True
    reasoning_format: str | None = None
    api_key: str | None = None
    cors_origins: Sequence[str] = ()
    logs_requests: bool = False

    def context_length_of(self, model: "Model") -> int:
        """Only generation can go past the model's own length."""
        wanted = self.context_length or min(model.context_length, USUAL_CONTEXT)
        return wanted if model._generates else min(wanted, model.context_length)
