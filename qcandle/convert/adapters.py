"""From what a user names as an adapter to its updates: a GGUF file, a PEFT folder, or either on the hub."""

import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from qcandle.convert import hub, layout
from qcandle.convert.choosing import choose_adapter
from qcandle.convert.sources import Source
from qcandle.errors import FormatError, InputError, MissingError, QcandleError, access_error
from qcandle.files.adapters import Adapter, read_adapter
from qcandle.files.values import setting
from qcandle.progress import Progress
from qcandle.tensor.qtensor import QTensor

_MAX_SCALE = 3e38


def adapter_files(source: Source, progress: Progress) -> list[Path]:
    """One GGUF file, or PEFT's config and weights. Either of those stands for its folder."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(f"an adapter is a path or a hub name, not {source!r}")
    path = Path(os.path.expanduser(source))
    if isinstance(source, str) and not os.path.exists(path) and (name := hub.HubName.parse(source)):
        path = hub.fetch(name, progress, choose_adapter)
    if path.name in layout.ADAPTER_FILES and os.path.exists(path):
        path = path.parent
    if os.path.isdir(path):
        try:
            inner = path.glob(f"*/{layout.ADAPTER_WEIGHTS}")  # such as a trainer's checkpoints, to name in an error
            listing = os.listdir(path) + [file.relative_to(path).as_posix() for file in inner]
        except OSError as error:
            raise access_error("open", path, error) from None
        return [path / file for file in choose_adapter(listing, None, path)]
    if path.name == layout.WEIGHTS and os.path.exists(path):
        raise FormatError(f"{path} is a whole model, not a LoRA adapter")
    if path.suffix == ".safetensors" and os.path.exists(path):
        raise MissingError(f"a PEFT adapter is named {layout.ADAPTER_WEIGHTS}, beside its config, and {path} is not")
    return [path]


def locate_adapters(scales: Mapping[Any, float], progress: Progress) -> list[tuple[Path, float]]:
    """The first file of each. This needs no model, so a mistake shows before one is fetched."""
    for source, scale in scales.items():
        if not (isinstance(scale, Real) and abs(scale) <= _MAX_SCALE):
            raise InputError(f"the scale of {source} must be a number that float32 holds, not {scale!r}")
    return [(adapter_files(source, progress)[0], scale) for source, scale in scales.items()]


def open_adapter(path: Path, scale: float, metadata: Mapping[str, Any], tensors: Mapping[str, QTensor]) -> Adapter:
    """For the model that has those keys and tensors."""
    if path.name != layout.ADAPTER_CONFIG:
        return read_adapter(path, scale, setting(metadata, "general.architecture", str))
    from qcandle.convert.export.original import Original
    from qcandle.convert.peft import read_peft

    model = Original.read(metadata, tensors)
    folder = path.parent
    try:
        updates = read_peft(folder, model)
    except FormatError as error:
        raise FormatError(f"cannot use the adapter {folder}: {error}") from None
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("read", folder, error) from None
    return Adapter(folder, scale, {name: factors.scaled(scale) for name, factors in updates.items()}, {})
