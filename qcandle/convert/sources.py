"""From what a user names as a model to something that can be opened."""

import hashlib
import os
from pathlib import Path

from qcandle.convert import hub
from qcandle.convert.recipes import recipe_named
from qcandle.errors import access_error
from qcandle.files import model_file
from qcandle.progress import Progress
from qcandle.storage import cache_folder

Source = str | os.PathLike[str]
_CONVERSION_VERSION = 2  # raise it when the same folder must give another file


def _locate(source: Source, progress: Progress) -> tuple[Path, str | None]:
    """A file or a folder of safetensors, and the tag that came with its name."""
    path = Path(os.path.expanduser(source))
    if isinstance(source, str) and not os.path.exists(path) and (name := hub.HubName.parse(source)):
        return hub.fetch(name, progress), name.selector
    if os.path.isdir(path):
        try:
            first = hub.choose(os.listdir(path), None, path)[0]
        except PermissionError as error:
            raise access_error("open", path, error) from None
        return path / first if first.lower().endswith(".gguf") else path, None
    return path, None


def open_source(source: Source, progress: Progress) -> model_file.ModelFile:
    """As it is: a folder's weights keep their precision."""
    path, _ = _locate(source, progress)
    if not os.path.isdir(path):
        return model_file.open(path)
    from qcandle.convert.folder import open_folder

    return open_folder(path)


def resolve(source: Source, progress: Progress, threads: int) -> Path:
    """A file to run. A folder of safetensors is converted the first time, to Q8_0 unless a tag names a recipe."""
    path, tag = _locate(source, progress)
    return _converted(path.resolve(), tag or "Q8_0", progress, threads) if os.path.isdir(path) else path


def _converted(folder: Path, tag: str, progress: Progress, threads: int) -> Path:
    recipe = recipe_named(tag)
    inputs = [path for path in sorted(folder.iterdir()) if hub.is_converted(path.name)]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.exists()]
    key = hashlib.sha256(ascii((_CONVERSION_VERSION, folder, stamps)).encode()).hexdigest()[:16]
    target = cache_folder() / "converted" / f"{key}-{recipe}.gguf"
    if not os.path.exists(target):
        from qcandle.convert.folder import open_folder
        from qcandle.convert.retype import quantized
        from qcandle.files.gguf_writer import save

        contents = quantized(open_folder(folder), recipe, progress=progress, threads=threads)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise access_error("keep the converted model (set QCANDLE_CACHE_DIR) in", target.parent, error) from None
        save(target, *contents)
    return target
