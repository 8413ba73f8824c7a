"""GLM-4."""

from qcandle.models.config import Config
from qcandle.models.keys import Keys


def glm4(keys: Keys) -> Config:
    """The text side of a vision model has rotary sections, and was converted to half-split pairs."""
    sections = keys.raw("rope.dimension_sections")
    return keys.config(half_split=isinstance(sections, list) and any(sections), post_norms=True)
