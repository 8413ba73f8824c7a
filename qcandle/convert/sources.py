"""From what a user names as a model to something that can be opened."""

import hashlib
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from qcandle.convert import hub, layout
from qcandle.convert.choosing import ORIGINAL_TAGS, USUAL_TAGS, adapter_as_model, choose
from qcandle.convert.recipes import recipe_named, usual_overrides
from qcandle.errors import access_error
from qcandle.files import model_file
from qcandle.progress import Progress
from qcandle.storage import cache_folder

Source = str | os.PathLike[str]
_CONVERSION_VERSION = 7  # raise it when the same folder must give another file
_USUAL = "usual"  # in place of a recipe's name


def _locate(source: Source, progress: Progress, tags: Sequence[str]) -> tuple[Path, str | None]:
    """A file or a folder of safetensors, and the tag that came with its name."""
    path = Path(os.path.expanduser(source))
    if isinstance(source, str) and not os.path.exists(path) and (name := hub.HubName.parse(source)):
        return hub.fetch(name, progress, partial(choose, tags=tags)), name.selector
    if path.name in layout.ADAPTER_FILES and os.path.exists(path):
        raise adapter_as_model(path)
    if os.path.isdir(path):
        try:
            first = choose(os.listdir(path), None, path, tags)[0]
        except PermissionError as error:
            raise access_error("open", path, error) from None
        return path / first if first.lower().endswith(".gguf") else path, None
    return path, None


def open_source(source: Source, progress: Progress, *, original: bool = False) -> model_file.ModelFile:
    """As it is: a folder's weights keep their precision. Of several GGUF files, `original` takes the most precise."""
    path, _ = _locate(source, progress, ORIGINAL_TAGS if original else USUAL_TAGS)
    if not os.path.isdir(path):
        return model_file.open(path)
    from qcandle.convert.folder import open_folder

    return open_folder(path)


def resolve(source: Source, progress: Progress, threads: int, *, original: bool = False) -> Path:
    """A file to run. Safetensors are converted once: to a tag's recipe, or else to Q8_0 unless `original`."""
    path, tag = _locate(source, progress, ORIGINAL_TAGS if original else USUAL_TAGS)
    if not os.path.isdir(path):
        return path
    untagged = None if original else _USUAL
    return _converted(path.resolve(), recipe_named(tag) if tag else untagged, progress, threads)


def _converted(folder: Path, recipe: str | None, progress: Progress, threads: int) -> Path:
    """Without a recipe, each tensor keeps its type."""
    try:
        inputs = layout.source_files(folder)
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.exists()]
        title = layout.title(folder)
    except OSError as error:
        raise access_error("read", folder, error) from None
    key = hashlib.sha256(ascii((_CONVERSION_VERSION, folder, stamps, title)).encode()).hexdigest()[:16]
    target = cache_folder() / "converted" / f"{key}-{recipe or 'original'}.gguf"
    if not os.path.exists(target):
        from qcandle.convert.folder import open_folder
        from qcandle.convert.retype import quantized, retyped
        from qcandle.files.gguf_writer import save

        file = open_folder(folder)
        if recipe == _USUAL:
            overrides = usual_overrides(file.metadata)
            tensors, metadata = quantized(file, "Q8_0", progress=progress, threads=threads, overrides=overrides)
        elif recipe:
            tensors, metadata = quantized(file, recipe, progress=progress, threads=threads)
        else:
            tensors = retyped(file.tensors, {}, progress=progress)
            metadata = dict(file.metadata)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise access_error("keep the converted model (set QCANDLE_CACHE_DIR) in", target.parent, error) from None
        save(target, tensors, metadata)
    return target
