"""From what a user names as a model to something that can be opened."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from qcandle.convert import hub, layout
from qcandle.convert.addresses import hint
from qcandle.convert.choosing import ORIGINAL_TAGS, USUAL_TAGS, adapter_as_model, choose
from qcandle.convert.recipes import recipe_named, usual_overrides
from qcandle.errors import MissingError, access_error
from qcandle.files import model_file
from qcandle.progress import Progress
from qcandle.storage import cache_folder, replacing

Source = str | os.PathLike[str]
_CONVERSION_VERSION = 8  # raise it when the same folder must give another file
_USUAL = "usual"  # this and the next stand in place of a recipe's name
_ORIGINAL = "original"


def _locate(
    source: Source, progress: Progress, tags: Sequence[str], *, refresh: bool = False
) -> tuple[Path, str | None]:
    """A file or a folder of safetensors, and the tag that came with its name."""
    path = Path(os.path.expanduser(source))
    if isinstance(source, str) and not os.path.exists(path):
        if name := hub.HubName.parse(source):
            return hub.fetch(name, progress, partial(choose, tags=tags), refresh=refresh), name.selector
        if advice := hint(source):
            raise MissingError(f"cannot open {source}: No such file or directory; {advice}")
    if path.name in layout.ADAPTER_FILES and os.path.exists(path):
        raise adapter_as_model(path)
    if os.path.isdir(path):
        try:
            first = choose(os.listdir(path), None, path, tags)[0]
        except PermissionError as error:
            raise access_error("open", path, error) from None
        return path / first if first.lower().endswith(".gguf") else path, None
    return path, None


def locate(source: Source, progress: Progress, *, original: bool = False) -> Path:
    """A file or a folder of safetensors. Of several GGUF files, `original` takes the most precise."""
    return _locate(source, progress, ORIGINAL_TAGS if original else USUAL_TAGS)[0]


def open_source(source: Source, progress: Progress, *, original: bool = False) -> model_file.ModelFile:
    """As it is: a folder's weights keep their precision."""
    path = locate(source, progress, original=original)
    if not os.path.isdir(path):
        return model_file.open(path)
    if layout.CARD in hub.kept_listing(path) and not (path / layout.CARD).exists():
        warnings.warn(f"the licence is left out until `qcandle pull {source}` has fetched the card", stacklevel=2)
    from qcandle.convert.folder import open_folder

    return open_folder(path)


def resolve(source: Source, progress: Progress, threads: int, *, original: bool = False, refresh: bool = False) -> Path:
    """A file to run. Safetensors are converted once: to a tag's recipe, or else to Q8_0 unless `original`."""
    path, tag = _locate(source, progress, ORIGINAL_TAGS if original else USUAL_TAGS, refresh=refresh)
    if not os.path.isdir(path):
        return path
    untagged = None if original else _USUAL
    return _converted(path.resolve(), recipe_named(tag) if tag else untagged, progress, threads)


def conversions_folder() -> Path:
    return cache_folder() / "converted"


def _note_of(key: str) -> Path:
    """It holds the path of the folder that the files with this key were converted from."""
    return cache_folder() / "origins" / key


def conversions() -> Iterator[tuple[Path, Path | None, str | None]]:
    """Each file, its folder if that is known, and the tag that asks for it."""
    for file in sorted(conversions_folder().glob("*-*.gguf")):
        key, _, recipe = file.stem.partition("-")
        folder = Path(os.fsdecode(_note_of(key).read_bytes())) if _note_of(key).exists() else None
        yield file, folder, None if recipe in (_USUAL, _ORIGINAL) else recipe


def _converted(folder: Path, recipe: str | None, progress: Progress, threads: int) -> Path:
    """Without a recipe, each tensor keeps its type."""
    try:
        inputs = layout.source_files(folder)
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.exists()]
    except OSError as error:
        raise access_error("read", folder, error) from None
    key = hashlib.sha256(ascii((_CONVERSION_VERSION, folder, stamps)).encode()).hexdigest()[:16]
    target = conversions_folder() / f"{key}-{recipe or _ORIGINAL}.gguf"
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
    if not (note := _note_of(key)).exists():
        with suppress(OSError):
            note.parent.mkdir(exist_ok=True)
            with replacing(note, durable=False) as out:
                out.write(os.fsencode(folder))
    return target
