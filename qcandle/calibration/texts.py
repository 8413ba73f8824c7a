"""A text as windows of ids."""

from qcandle.calibration.parts import CutModel
from qcandle.files.model_file import ModelFile
from qcandle.generation.perplexity import check_window, cut_into_windows
from qcandle.text.tokenizer import Tokenizer, checked_ids

USUAL_WINDOW = 512


def windows_of(
    text: str, file: ModelFile, model: CutModel, window: int | None, most: int | None, *, parse_special: bool = False
) -> list[list[int]]:
    """As llama.cpp cuts it: what does not fill a window is left out."""
    longest = model.config.context_length
    window = window or min(USUAL_WINDOW, longest)
    check_window(window, longest)
    tokenizer = Tokenizer(file.metadata)
    ids = checked_ids(tokenizer.encode(text, parse_special=parse_special), model.vocabulary_size)
    return cut_into_windows(ids, tokenizer._opening, window)[:most]
