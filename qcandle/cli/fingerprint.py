"""What the answers of a batch depend on beside its lines, as short hashes that its records carry."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qcandle.cli import options
from qcandle.errors import access_error
from qcandle.progress import silent

_CHANGE_NO_ANSWER = ("threads", "mmap", "speculate")


def contents(paths: Iterable[str | Path]) -> list[str]:
    """A model may be moved or copied, and another may take its name."""
    digests = []
    for path in paths:
        try:
            with Path(path).expanduser().open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise access_error("read", path, error) from None
    return digests


def model_files(model: Path) -> list[Path]:
    from qcandle.files.shards import siblings

    return [file for file in siblings(model) or [model] if file.exists()]  # a whole file may have a shard's name


def flag(field: str) -> str:
    return f"--{field.strip('_').replace('_', '-')}"


def fingerprint(
    model: Path, loading: options.Loading, generating: options.Generating, read: Mapping[str, Any]
) -> dict[str, str]:
    """By flag. `read` has the other flags, and what was read for those that name a file.

    Defaults are left out, so that a release with one more flag can go on with an older one's output.
    """
    from qcandle.convert.adapters import adapter_files

    given = {
        field.name: getattr(group, field.name)
        for group in (loading, generating)
        for field in dataclasses.fields(group)
        if field.name not in _CHANGE_NO_ANSWER and getattr(group, field.name) != field.default
    }
    if loading.lora:
        scales = options.adapter_scales(loading.lora)
        given["lora"] = [(contents(adapter_files(source, silent)), scale) for source, scale in scales.items()]
    flags = {flag(name): value for name, value in {**given, **read}.items()}
    settings = {"model": contents(model_files(model)), **flags}
    return {
        name: hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:12]
        for name, value in settings.items()
        if value is not None
    }
