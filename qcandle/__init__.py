"""Quantized GGUF models in Python: open them, compute with them, run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qcandle.errors import QcandleError
    from qcandle.files.gguf_writer import save
    from qcandle.files.model_file import ModelFile, open
    from qcandle.generation.answer import Completion
    from qcandle.generation.scoring import Score
    from qcandle.generation.stream import Stream
    from qcandle.model import Model, load
    from qcandle.quant.format import GgmlDType
    from qcandle.runtime.context import Context
    from qcandle.tensor.qtensor import QTensor
    from qcandle.tensor.quantize import quantize
    from qcandle.text.tokenizer import Tokenizer
    from qcandle.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Context",
    "GgmlDType",
    "Model",
    "ModelFile",
    "QTensor",
    "QcandleError",
    "Score",
    "Stream",
    "Tokenizer",
    "Trainer",
    "load",
    "open",
    "quantize",
    "save",
]

_HOMES = {
    "Completion": "generation.answer",
    "Context": "runtime.context",
    "GgmlDType": "quant.format",
    "Model": "model",
    "ModelFile": "files.model_file",
    "QTensor": "tensor.qtensor",
    "QcandleError": "errors",
    "Score": "generation.scoring",
    "Stream": "generation.stream",
    "Tokenizer": "text.tokenizer",
    "Trainer": "training.trainer",
    "load": "model",
    "open": "files.model_file",
    "quantize": "tensor.quantize",
    "save": "files.gguf_writer",
}


def __getattr__(name: str) -> Any:
    """Each name imports only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'qcandle' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"qcandle.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
