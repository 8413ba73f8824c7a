"""Choosing a model or an adapter among the files of a repository or a folder."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import PurePosixPath

from qcandle.convert import layout
from qcandle.convert.recipes import recipe_named
from qcandle.errors import FormatError, InputError, MissingError
from qcandle.files.shards import SHARD_NAME, shard_names

# From a listing, a selector, and a name for the place that was listed, to the files that are needed.
Chooser = Callable[[Collection[str], str | None, object], list[str]]

USUAL_TAGS = ("Q4_K_M", "Q8_0")
ORIGINAL_TAGS = ("BF16", "F16", "FP16", "F32", "FP32", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M")
_DRAFTER = "(mtp|dflash|dspark|eagle3)-"
_SIDE_FILE = re.compile(rf"mmproj|imatrix.gguf|(^|/){_DRAFTER}[^/]*$", re.IGNORECASE)
_PERHAPS_SIDE_FILE = re.compile(rf"[-._]{_DRAFTER}[^/]*$")  # in capitals, it is a model that holds its own drafter


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """Each GGUF model's first file, with all its files."""
    models = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _SIDE_FILE.search(file):
            shard = SHARD_NAME.fullmatch(file)
            parts = shard_names(shard["stem"], int(shard["count"])) if shard else [file]
            models[parts[0]] = parts
    return models


def _is_also_whole(first: str, models: Collection[str]) -> bool:
    """Shards lie beside the whole file, or in a folder of their own."""
    if not (shard := SHARD_NAME.fullmatch(first)):
        return False
    whole = PurePosixPath(re.sub(r"[-.]split$", "", shard["stem"]) + ".gguf")
    return str(whole) in models or str(whole.parent.parent / whole.name) in models


def _having(pattern: str, models: Iterable[str]) -> list[str]:
    return [first for first in models if re.search(rf"(^|[-._/]){pattern}", first, re.IGNORECASE)]


def _matching(models: Collection[str], selector: str | None, tags: Sequence[str]) -> list[str]:
    distinct = [first for first in models if not _is_also_whole(first, models)]
    for tag in [selector] if selector else tags:
        if tagged := _having(rf"{re.escape(tag)}[-./]", distinct):
            return tagged
    return _having(f"{re.escape(selector)}_", distinct) if selector else distinct  # such as Q4_K for Q4_K_M


def adapter_as_model(owner: object) -> FormatError:
    return FormatError(f"{owner} is a LoRA adapter, not a model: name its base model, and give it as --lora")


def choose(files: Collection[str], selector: str | None, owner: object, tags: Sequence[str] = USUAL_TAGS) -> list[str]:
    """The files of one GGUF model, or those that conversion knows by name.

    Without a selector, safetensors come first, then the first of `tags` that there is, then the only model.
    """
    models = gguf_models(files)
    if selector and selector in files:
        return next((parts for parts in models.values() if selector in parts), [selector])
    certain = [first for first in models if not _PERHAPS_SIDE_FILE.search(first)]
    matching = _matching(certain, selector, tags) or _matching(models, selector, tags)
    if layout.is_checkpoint(files) and not (selector and (matching or selector.endswith(".gguf"))):
        recipe_named(selector or "Q8_0")  # a mistyped tag should not cost a download
        return layout.named_files(files)
    if len(matching) == 1:
        return models[matching[0]]
    if matching:
        raise InputError(f"{owner} has several such files; name one of them: {', '.join(matching)}")
    if layout.ADAPTER_CONFIG in files and not models:
        raise adapter_as_model(owner)
    offer = f"; it has {', '.join(models)}" if models else ""
    raise MissingError(
        f"{owner} has no {f'file that matches {selector!r}' if selector else 'GGUF or safetensors'}{offer}"
    )


def choose_adapter(files: Collection[str], selector: str | None, owner: object) -> list[str]:
    """PEFT's config and weights, or else a GGUF file. A selector is a subfolder, a file or a tag."""
    folder = f"{selector.rstrip('/')}/" if selector else ""
    peft = [folder + layout.ADAPTER_CONFIG, folder + layout.ADAPTER_WEIGHTS]
    missing = [file for file in peft if file not in files]
    if not missing:
        return peft
    if ggufs := [file for file in files if file.lower().endswith(".gguf")]:
        return choose(ggufs, selector, owner, tags=())  # several are listed, since some may be whole models
    if folder + layout.ADAPTER_PICKLE in files:
        raise FormatError(
            f"{owner} has only {layout.ADAPTER_PICKLE}, a pickle, which could run code; save it again as safetensors"
        )
    if layout.is_checkpoint(files):
        raise FormatError(f"{owner} is a whole model, not a LoRA adapter")
    ending = f"/{layout.ADAPTER_WEIGHTS}"
    if inner := sorted(file.removesuffix(ending) for file in files if file.endswith(ending)):
        raise MissingError(f"{owner} has no {missing[0]}; name one of its subfolders: {', '.join(inner)}")
    raise MissingError(f"{owner} is no LoRA adapter: it has no {missing[0]}, and no GGUF file")
