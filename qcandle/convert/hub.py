"""Names on the Hugging Face hub: `owner/name`, with `@revision` and with `:TAG` or `:file.gguf`."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from qcandle.convert.hyperparameters import translate
from qcandle.convert.recipes import recipe_named
from qcandle.convert.settings import Settings
from qcandle.errors import AccessError, InputError, MissingError, QcandleError
from qcandle.files.shards import SHARD_NAME, shard_names
from qcandle.progress import Progress
from qcandle.storage import cache_folder, replacing

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_USUAL_TAG = "Q4_K_M"
_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?(:(?P<selector>.+))?", re.ASCII)
_FILE_ENDINGS = (".gguf", ".ggml", ".bin", ".safetensors")
_CONVERSION_NEEDS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(generation_|tokenizer_)?config\.json"
    r"|tokenizer\.(json|model)|(special_tokens_map|added_tokens)\.json|chat_template\.jinja"
)


class HubName(NamedTuple):
    repository: str
    revision: str
    selector: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        """None for anything that looks like a local path: the mistyped name of a file must not go online."""
        parts = _NAME.fullmatch(text)
        if (
            not parts
            or (text.lower().endswith(_FILE_ENDINGS) and not parts["selector"])
            or Path(text.split("/")[0]).is_dir()
        ):
            return None
        return cls(parts["repository"], parts["revision"] or "main", parts["selector"])


def is_converted(file: str) -> bool:
    """Whether conversion reads a file of this name."""
    return bool(_CONVERSION_NEEDS.fullmatch(file))


def _models(files: Collection[str]) -> dict[str, list[str]]:
    """Each GGUF model's first file, with all its files."""
    models = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not re.search("mmproj|imatrix.gguf", file.lower()):
            shard = SHARD_NAME.fullmatch(file)
            parts = shard_names(shard["stem"], int(shard["count"])) if shard else [file]
            models[parts[0]] = parts
    return models


def choose(files: Collection[str], selector: str | None, owner: object) -> list[str]:
    """The files of one GGUF model, or those that conversion needs. Without a selector, the originals come first."""
    models = _models(files)
    has_safetensors = _is_conversion(files)
    if selector and selector in files:
        return next((parts for parts in models.values() if selector in parts), [selector])
    tag = re.compile(rf"(^|[-._/]){re.escape(selector or _USUAL_TAG)}(\.gguf$|[-./])", re.IGNORECASE)
    matching = [first for first in models if tag.search(first)]
    if not matching and selector:  # such as Q4_K for Q4_K_M
        matching = [first for first in models if re.search(rf"(^|[-._/]){re.escape(selector)}_", first, re.IGNORECASE)]
    matching = matching or ([] if selector else list(models))
    if has_safetensors and not (selector and (matching or selector.endswith(".gguf"))):
        recipe_named(selector or "Q8_0")  # a mistyped tag should not cost a download
        return sorted(file for file in files if is_converted(file))
    if len(matching) == 1:
        return models[matching[0]]
    if matching:
        raise InputError(f"{owner} has several such files; name one of them: {', '.join(matching)}")
    offer = f"; it has {', '.join(models)}" if models else ""
    raise MissingError(
        f"{owner} has no {f'file that matches {selector!r}' if selector else 'GGUF or safetensors'}{offer}"
    )


@contextmanager
def _explained(name: HubName) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise AccessError(
            f"{name.repository} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise MissingError(
            f"{name.repository} is no local file, and no repository that you can see on the hub"
        ) from None
    except errors.RevisionNotFoundError:
        raise MissingError(f"{name.repository} has no revision {name.revision!r}") from None
    except Exception as error:  # network errors come from the hub's HTTP library, and share no base with OSError
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise AccessError(f"{name.repository} is not here, and cannot be fetched from the hub: {reason}") from error


def _snapshot(name: HubName) -> Path | None:
    """The revision's folder in the hub library's cache, which holds whatever has been downloaded so far."""
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE) / f"models--{name.repository.replace('/', '--')}"
    commit = name.revision
    with suppress(OSError):
        commit = (home / "refs" / name.revision).read_text().strip()
    return home / "snapshots" / commit if (home / "snapshots" / commit).is_dir() else None


def _listing_path(snapshot: Path) -> Path:
    return cache_folder() / "listings" / hashlib.sha256(bytes(snapshot)).hexdigest()[:32]


def _cached(name: HubName) -> Path | None:
    if not (snapshot := _snapshot(name)):
        return None
    present = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    listing = present
    with suppress(OSError, ValueError):  # only the whole listing shows that a tag is ambiguous, or a file still to come
        listing = set(json.loads(_listing_path(snapshot).read_bytes()))
    with suppress(QcandleError):
        files = choose(listing, name.selector, name.repository)
        has_tokenizer = "config.json" in files and any(file.startswith("tokenizer.") for file in files)
        if present.issuperset(files) and (has_tokenizer or not _is_conversion(files)):
            return _entry(snapshot, files)
    return None


def _is_conversion(files: Collection[str]) -> bool:
    return WEIGHTS in files or WEIGHTS_INDEX in files


def _entry(snapshot: Path, files: list[str]) -> Path:
    return snapshot if _is_conversion(files) else snapshot / files[0]


def _bar(progress: Progress) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress("download", int(self.n), int(self.total or 0))

    return Bar


def fetch(name: HubName, progress: Progress) -> Path:
    """A GGUF file, or a folder of safetensors. If it is all in the cache, no request is made."""
    if cached := _cached(name):
        return cached
    from huggingface_hub import HfApi, hf_hub_download

    with _explained(name):
        listing = [
            file.rfilename
            for file in HfApi().model_info(name.repository, revision=name.revision, timeout=30).siblings or []
        ]
    files = choose(listing, name.selector, name.repository)
    for file in files:
        with _explained(name):
            path = Path(hf_hub_download(name.repository, file, revision=name.revision, tqdm_class=_bar(progress)))
        if file == "config.json":  # it comes first, so an unsupported model costs no download either
            translate(Settings.read(path))
        snapshot = path.parents[len(PurePosixPath(file).parts) - 1]
        with suppress(OSError):
            _listing_path(snapshot).parent.mkdir(parents=True, exist_ok=True)
            with replacing(_listing_path(snapshot), durable=False) as out:
                out.write(json.dumps(listing).encode())
    return _entry(snapshot, files)
