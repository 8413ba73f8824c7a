"""Names on the Hugging Face hub: `owner/name`, with `@revision` and with `:TAG` or `:file.gguf`."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from qcandle.convert import layout
from qcandle.convert.addresses import as_hub_name
from qcandle.convert.choosing import Chooser
from qcandle.convert.settings import Settings
from qcandle.errors import AccessError, MissingError, QcandleError
from qcandle.progress import Progress
from qcandle.storage import cache_folder, replacing

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?(:(?P<selector>.+))?", re.ASCII)
_FILE_ENDINGS = (".gguf", ".ggml", ".bin", ".safetensors")
TYPE_TAG = re.compile(r"(UD-)?([IT]?Q\d|B?FP?\d\d|(MX|NV)FP4)\w*", re.IGNORECASE)


class HubName(NamedTuple):
    repository: str
    revision: str
    selector: str | None

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        """None for anything that looks like a local path: the mistyped name of a file must not go online."""
        from_address = as_hub_name(text)
        parts = _NAME.fullmatch(from_address or text)
        if (
            not parts
            or (not from_address and text.lower().endswith(_FILE_ENDINGS) and not parts["selector"])
            or (not from_address and Path(text.split("/")[0]).is_dir())
        ):
            return None
        return cls(parts["repository"], parts["revision"] or "main", parts["selector"])

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return self.repository + revision + (f":{self.selector}" if self.selector else "")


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


def _note_path(kind: str, subject: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(os.fsencode(subject)).hexdigest()[:32]


def _read_note(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _write_note(path: Path, content: object) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as out:
            out.write(json.dumps(content).encode())


def _snapshot(name: HubName) -> Path | None:
    """The revision's folder in the hub library's cache, which holds whatever has been downloaded so far.

    The library takes longer to import than qcandle, so its answer is kept until the folders beside that one change.
    """
    from huggingface_hub import constants

    note = _note_path("snapshots", f"{constants.HF_HUB_CACHE}:{name.repository}@{name.revision}")
    with suppress(OSError, TypeError, ValueError):
        folder, neighbours = _read_note(note)
        if sorted(os.listdir(Path(folder).parent)) == neighbours:
            return Path(folder)
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        folder = snapshot_download(name.repository, revision=name.revision, local_files_only=True, ignore_patterns="*")
        _write_note(note, [folder, sorted(os.listdir(Path(folder).parent))])
        return Path(folder)
    return None


def kept_listing(snapshot: Path) -> list[str]:
    listing = _read_note(_note_path("listings", str(snapshot)))
    return listing if isinstance(listing, list) else []


def present(snapshot: Path) -> set[str]:
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def _entry(snapshot: Path, files: list[str]) -> Path:
    return snapshot if layout.is_checkpoint(files) else snapshot / files[0]


def _if_complete(name: HubName, snapshot: Path, listing: Collection[str], choose: Chooser) -> Path | None:
    with suppress(QcandleError):
        files = choose(listing, name.selector, name.repository)
        needed = files + layout.weight_files(snapshot) if layout.is_checkpoint(files) else files
        if all((snapshot / file).is_file() for file in needed):
            return _entry(snapshot, files)
    return None


def _cached(name: HubName, snapshot: Path, choose: Chooser) -> Path | None:
    """Only the repository's whole listing shows that a tag is ambiguous, or that a file is still to come."""
    if name.selector and (snapshot / name.selector).is_file() and name.selector.lower().endswith(".gguf"):
        return _if_complete(name, snapshot, [name.selector], choose)
    return _if_complete(name, snapshot, set(kept_listing(snapshot)) - {layout.CARD}, choose)  # it runs without one


def _best_at_hand(name: HubName, snapshot: Path, choose: Chooser) -> Path | None:
    """When the hub cannot be asked."""
    if listing := kept_listing(snapshot):  # this file nearly always repeats what the tokenizer's others say
        return _if_complete(name, snapshot, set(listing) - {"added_tokens.json", layout.CARD}, choose)
    if name.selector and not TYPE_TAG.fullmatch(name.selector):  # it could be the end of another, as in I-Compact
        return None
    files = present(snapshot)
    found = _if_complete(name, snapshot, files, choose)
    if found == snapshot and (layout.CONFIG not in files or files.isdisjoint(layout.TOKENIZERS)):
        return None
    return found


def _with_earlier(name: HubName, snapshot: Path | None) -> list[Path]:
    """Pulling one file moves `main` on, and leaves the repository's others in the revision that they came with."""
    if snapshot is None or name.revision != "main":
        return [snapshot] if snapshot else []
    named = {ref.read_text() for ref in (snapshot.parents[1] / "refs").rglob("*") if ref.is_file()}
    earlier = [folder for folder in snapshot.parent.iterdir() if folder.name not in named and kept_listing(folder)]
    return [snapshot, *sorted(earlier, key=lambda folder: -folder.stat().st_mtime)]


def _bar(progress: Progress) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress("download", int(self.n), int(self.total or 0))

    return Bar


def _download(name: HubName, file: str, progress: Progress) -> Path:
    """Return the snapshot that the file went into."""
    from huggingface_hub import hf_hub_download

    with _explained(name):
        path = Path(hf_hub_download(name.repository, file, revision=name.revision, tqdm_class=_bar(progress)))
    return path.parents[len(PurePosixPath(file).parts) - 1]


def _listing(name: HubName) -> list[str]:
    from huggingface_hub import HfApi

    with _explained(name):
        found = HfApi().model_info(name.repository, revision=name.revision, timeout=30)
    return [file.rfilename for file in found.siblings or []]


def fetch(name: HubName, progress: Progress, choose: Chooser, *, refresh: bool = False) -> Path:
    """A folder of safetensors, or else the first file. If all is known to be here, only `refresh` makes a request."""
    snapshot = None if refresh else _snapshot(name)
    if snapshot and (cached := _cached(name, snapshot, choose)):
        return cached
    try:
        listing = _listing(name)
    except AccessError:
        at_hand = (_best_at_hand(name, folder, choose) for folder in _with_earlier(name, snapshot))
        if not (found := next(filter(None, at_hand), None)):
            raise
        warnings.warn(f"the hub cannot be asked what else {name.repository} has; using {found}", stacklevel=2)
        return found

    from qcandle.convert.families import translate

    files = choose(listing, name.selector, name.repository)
    for file in files:
        snapshot = _download(name, file, progress)
        _write_note(_note_path("listings", str(snapshot)), listing)
        if file == layout.CONFIG:  # it comes first, so an unsupported model costs no download either
            translate(Settings.read(snapshot / file))
    assert snapshot
    if layout.WEIGHTS_INDEX in files:
        for file in layout.weight_files(snapshot):
            if file not in listing:
                raise MissingError(f"{name.repository} has no {file}, which {layout.WEIGHTS_INDEX} names")
            _download(name, file, progress)
    _snapshot(name)  # so that the next start finds the note
    return _entry(snapshot, files)
