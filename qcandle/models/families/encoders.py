"""Models whose tokens see the whole text. They give embeddings and scores, and cannot generate."""

from collections.abc import Callable

from qcandle.models.config import Config
from qcandle.models.keys import Keys

ENCODERS: dict[str, Callable[[Keys], Config]] = {}
