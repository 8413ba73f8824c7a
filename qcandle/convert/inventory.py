"""The models on this machine: what the hub's cache holds, and the files that were converted from it or from folders."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qcandle.convert import hub, layout, sources
from qcandle.convert.choosing import choose, gguf_models
from qcandle.errors import MissingError, QcandleError, access_error


@dataclass
class Entry:
    """A model under the name that runs it."""

    name: str
    files: list[Path] = field(default_factory=list)  # in the hub's cache these are links, each to a blob
    is_checkpoint: bool = False
    selector: str = ""  # the first file, in a repository of GGUF files

    @property
    def size(self) -> int:
        return sum(blob.stat().st_size for blob in {file.resolve() for file in self.files})

    @property
    def modified(self) -> float:
        return max(file.stat().st_mtime for file in self.files)


def _repositories() -> list[Any]:
    from huggingface_hub import errors, scan_cache_dir

    with suppress(errors.CacheNotFound):
        return [repository for repository in scan_cache_dir().repos if repository.repo_type == "model"]
    return []


def _selector(first: str, listing: list[str]) -> str:
    """The file's tag, unless that would choose another."""
    for word in reversed(re.split("[-./]", first)):
        with suppress(QcandleError):
            if hub.TYPE_TAG.fullmatch(word) and choose(listing, word, "")[0] == first:
                return word
    return first


def _in_snapshot(name: str, snapshot: Path) -> Iterator[Entry]:
    present = hub.present(snapshot)
    listing = hub.kept_listing(snapshot)
    models = gguf_models(present)
    others = {file for file in present if file.lower().endswith(".gguf")}.difference(*models.values())
    for first, parts in (models | {file: [file] for file in others}).items():
        files = [snapshot / part for part in parts if part in present]
        yield Entry(f"{name}:{_selector(first, listing or list(present))}", files, selector=first)
    if listing and layout.is_checkpoint(present):  # without a listing it is another program's, and may be of any kind
        with suppress(QcandleError):
            yield Entry(name, sorted(filter(Path.exists, set(layout.source_files(snapshot)))), is_checkpoint=True)


def _revision_name(repository: Any, revision: Any) -> str:
    if "main" in revision.refs:
        return repository.repo_id
    return f"{repository.repo_id}@{min(revision.refs, default=revision.commit_hash[:12])}"


def entries() -> list[Entry]:
    found: dict[str, Entry] = {}
    names: dict[Path | None, str] = {None: "(unnamed conversions)"}
    for repository in _repositories():
        for revision in repository.revisions:
            name = names[revision.snapshot_path.resolve()] = _revision_name(repository, revision)
            found |= {entry.name: entry for entry in _in_snapshot(name, revision.snapshot_path)}
    for file, folder, tag in sources.conversions():
        name = names.get(folder, str(folder)) + (f":{tag}" if tag and folder else "")
        found.setdefault(name, Entry(name)).files.append(file)
    return sorted(found.values(), key=lambda entry: entry.name.lower())


def _selected(name: hub.HubName, tagged: list[Entry]) -> list[Entry]:
    """Of one repository's entries, the one whose files `run` would choose."""
    by_file = {entry.selector: entry for entry in tagged if entry.selector}
    with suppress(QcandleError):
        return [by_file[choose(by_file, name.selector, name.repository)[0]]]
    return []


def named(text: str) -> list[Entry]:
    """The entry of that name. A checkpoint takes the files that were converted from it along."""
    everything = entries()
    parsed = hub.HubName.parse(text)
    whole = str(parsed or Path(os.path.expanduser(text)).resolve()).lower()
    owner = str(parsed._replace(selector=None)).lower() if parsed else whole
    exact = [entry for entry in everything if entry.name.lower() in (text.lower(), whole)]
    tagged = [entry for entry in everything if entry.name.lower().startswith(f"{owner}:")]
    if exact:
        return exact + [entry for entry in tagged if exact[0].is_checkpoint and not entry.selector]
    if found := _selected(parsed, tagged) if parsed and parsed.selector else tagged if len(tagged) == 1 else []:
        return found
    offer = f"name one of {', '.join(entry.name for entry in tagged)}" if tagged else "`qcandle list` shows what is"
    raise MissingError(f"{text} is not a model in the cache: {offer}")


def _blob(link: Path) -> Path:
    """One step only: that blob may itself lead into a store that repositories share."""
    return Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link


def remove(entry: Entry) -> int:
    """Return the bytes that no other name holds on to. A blob stays while another revision links to it."""
    from huggingface_hub import DeleteCacheStrategy, constants

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    homes = {home for file in entry.files for home in file.parents if home.parent == cache}
    others = {link for home in homes for link in (home / "snapshots").rglob("*") if link.is_file()} - set(entry.files)
    unshared = set(map(_blob, entry.files)) - set(map(_blob, others))
    blobs = {blob for blob in unshared if blob.parent.name == "blobs" and blob.parent.parent in homes}
    freed = sum(path.stat().st_size for path in blobs | unshared.intersection(entry.files))
    try:
        for file in entry.files:
            file.unlink()
    except OSError as error:
        raise access_error("remove", entry.name, error) from None
    # The library also sweeps the shared store, in the versions that have one.
    store = {"cache_dir": cache} if hasattr(DeleteCacheStrategy, "cache_dir") else {}
    nothing = frozenset[Path]()
    repositories = nothing if others else frozenset(homes)
    DeleteCacheStrategy(freed, frozenset(blobs if others else ()), nothing, repositories, nothing, **store).execute()  # type: ignore[arg-type]
    return freed
