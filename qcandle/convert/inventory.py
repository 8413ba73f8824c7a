"""The models on this machine: what the hub's cache holds, and the files that were converted from it or from folders."""

import re
import shutil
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
    for first, parts in gguf_models(present).items():
        files = [snapshot / part for part in parts if part in present]
        yield Entry(f"{name}:{_selector(first, listing or list(present))}", files)
    if listing and layout.is_checkpoint(present):  # without a listing it is another program's, and may be of any kind
        with suppress(QcandleError):
            yield Entry(name, sorted(filter(Path.exists, set(layout.source_files(snapshot)))), is_checkpoint=True)


def _revision_name(repository: Any, revision: Any) -> str:
    if "main" in revision.refs:
        return repository.repo_id
    return f"{repository.repo_id}@{min(revision.refs, default=revision.commit_hash)}"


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


def named(text: str) -> list[Entry]:
    """The entry of that name. A checkpoint takes the files that were converted from it along."""
    everything = entries()
    parsed = hub.HubName.parse(text)
    spellings = {text.lower(), str(parsed or Path(text).expanduser().resolve()).lower()}
    exact = [entry for entry in everything if entry.name.lower() in spellings]
    if parsed and parsed.selector and not exact:
        exact = [entry for entry in everything if entry.files[0].as_posix().endswith(f"/{parsed.selector}")]
        exact = [entry for entry in exact if entry.name.startswith(f"{parsed._replace(selector=None)}:")]
    tagged = [entry for entry in everything if entry.name.lower().rpartition(":")[0] in spellings]
    if exact:
        converted = [entry for entry in tagged if entry.files[0].parent == sources.conversions_folder()]
        return exact + (converted if exact[0].is_checkpoint else [])
    if len(tagged) == 1:
        return tagged
    offer = f"name one of {', '.join(entry.name for entry in tagged)}" if tagged else "`qcandle list` shows what is"
    raise MissingError(f"{text} is not a model in the cache: {offer}")


def remove(entry: Entry) -> None:
    """A blob stays while another revision links to it."""
    repositories = _repositories()
    links = {file.file_path: file.blob_path for each in repositories for r in each.revisions for file in r.files}
    kept = {blob for link, blob in links.items() if link not in entry.files}
    try:
        for file in entry.files:
            file.unlink()
            if file in links and links[file] not in kept:
                links[file].unlink(missing_ok=True)
        for repository in repositories:
            is_touched = any(repository.repo_path in file.parents for file in entry.files)
            if is_touched and not hub.present(repository.repo_path / "snapshots"):
                shutil.rmtree(repository.repo_path)
    except OSError as error:
        raise access_error("remove", entry.name, error) from None
