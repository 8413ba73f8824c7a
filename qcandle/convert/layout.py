"""Which files make up a checkpoint in transformers' layout."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from qcandle.convert.settings import Settings
from qcandle.errors import FormatError

CONFIG = "config.json"
CARD = "README.md"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"  # this and the next three are PEFT's
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PICKLE = "adapter_model.bin"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_PICKLE)
WORD_LIST = "vocab.txt"
TOKENIZERS = ("tokenizer.json", "tokenizer.model", WORD_LIST)
MODULES = "modules.json"  # this and the next two are sentence-transformers'
INPUT_SETTINGS = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
_DESCRIPTIONS = (
    *(CONFIG, "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *(*TOKENIZERS, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(MODULES, INPUT_SETTINGS, PROMPTS, CARD),
)


def is_checkpoint(files: Collection[str]) -> bool:
    return WEIGHTS in files or WEIGHTS_INDEX in files


def named_files(files: Collection[str]) -> list[str]:
    """Those that conversion knows by name, with the config first. The index names the rest."""
    descriptions = [file for file in _DESCRIPTIONS if file in files]
    if "tokenizer.json" in files:  # which says all that it does
        descriptions = [file for file in descriptions if file != WORD_LIST]
    of_modules = sorted(filter(_MODULE_FILE.fullmatch, files)) if MODULES in files else []
    return [*descriptions, *of_modules, WEIGHTS if WEIGHTS in files else WEIGHTS_INDEX]


def source_files(folder: Path) -> list[Path]:
    """All that a conversion depends on."""
    listing = [path.relative_to(folder).as_posix() for path in (*folder.iterdir(), *folder.glob("[0-9]*/*"))]
    return [folder / file for file in named_files(listing) + weight_files(folder)]


def weight_files(folder: Path) -> list[str]:
    """As in transformers, a whole file comes before an index."""
    if (folder / WEIGHTS).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [WEIGHTS]
    files = Settings.read(folder / WEIGHTS_INDEX).get("weight_map", dict).values()
    for file in files:
        if not isinstance(file, str) or not stays_inside(file):
            raise FormatError(f"{WEIGHTS_INDEX} names {file!r}, which is no file of the checkpoint")
    return sorted(set(files))


def repository_name(folder: Path) -> str:
    """In the hub's cache, a revision's folder is models--OWNER--NAME/snapshots/COMMIT."""
    folder = folder.resolve()
    return folder.parent.parent.name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name


def title(folder: Path) -> str:
    """The first word of the README's first heading, or nothing."""
    readme = folder / CARD
    heading = readme.is_file() and re.search(r"^# (\S+)", readme.read_text("utf-8", "replace"), re.MULTILINE)
    return heading[1] if heading else ""


def stays_inside(file: str) -> bool:
    return not (Path(file).anchor or "\\" in file or "\0" in file or ".." in PurePosixPath(file).parts)
