"""A conversation as a JSON file: {"version": 1, "messages": [...]}, with messages in OpenAI's form."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from qcandle.cli import console
from qcandle.errors import FormatError, QcandleError
from qcandle.storage import replacing

VERSION = 1


def load(path: Path) -> list[dict[str, Any]]:
    from qcandle.text.messages import plain

    try:
        content = json.loads(console.read_text(path.absolute()))
    except (json.JSONDecodeError, RecursionError) as error:
        raise FormatError(f"{path} is not a saved conversation: {error}") from None
    match content:
        case {"version": version} if version != VERSION:
            raise FormatError(f"{path} has version {version!r}, and this qcandle reads {VERSION}")
        case {"messages": list(messages)} | list(messages):
            return plain(messages) if messages else []
    raise FormatError(f'{path} is not a saved conversation: it has no "messages"')


def _is_saved_conversation(path: Path) -> bool:
    with suppress(QcandleError, ValueError, RecursionError):
        content = json.loads(console.read_text(path.absolute()))
        return isinstance(content, dict) and content.keys() == {"version", "messages"}
    return False


def save(path: Path, messages: list[dict[str, Any]]) -> None:
    if path.is_file() and not _is_saved_conversation(path):
        raise FormatError(f"{path} holds something other than a saved conversation, so it is not replaced")
    with replacing(path) as file:
        text = json.dumps({"version": VERSION, "messages": messages}, ensure_ascii=False, indent=2)
        file.write(f"{text}\n".encode(errors="backslashreplace"))
