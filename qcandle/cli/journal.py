"""The output of `qcandle batch`: a line is added as each answer ends, so a run that is killed can go on."""

import hashlib
import json
from pathlib import Path
from typing import Any

from qcandle.errors import InputError, access_error
from qcandle.storage import check_replaceable, replacing

VERSION = 2  # records of version 1 have no "version" and no "settings"
_OPENING = b'{"line": '


def _digest(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()[:12]


def _is_torn_record(line: bytes) -> bool:
    """A kill can cut a record anywhere, even just before its newline."""
    try:
        return "input_hash" in json.loads(line) and line.startswith(_OPENING)
    except (ValueError, TypeError, RecursionError):
        return line.startswith(_OPENING) or _OPENING.startswith(line)


class Journal:
    def __init__(self, path: Path, inputs: dict[int, bytes], settings: dict[str, str]) -> None:
        """`inputs` are by line number. Records of other inputs or settings are never overwritten."""
        self._path = path
        self._inputs = inputs
        self._settings = settings
        self.records: dict[int, bytes] = {}
        self.unchecked = 0  # records that do not say what they were made with
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file, so a run could not go on from it")
        check_replaceable(path)
        try:
            *whole, torn = (path.read_bytes() if path.exists() else b"").split(b"\n")
            if not all(map(self._restore, whole)) or not _is_torn_record(torn):
                raise InputError(
                    f"{path} holds something other than results for this input; remove it or choose another"
                )
            self._file = path.open("ab")
            self._file.truncate(sum(len(line) + 1 for line in whole))
        except OSError as error:
            raise access_error("write", path, error) from None

    def _restore(self, line: bytes) -> bool:
        try:
            record = json.loads(line)
            number = record["line"]
            version = record.get("version", 1)
            is_newer = version > VERSION
            if not is_newer and record["input_hash"] != _digest(self._inputs[number]):
                return False
            settings = dict(record["settings"]) if version == VERSION else self._settings
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if is_newer:
            raise InputError(f"{self._path} is in version {version} of the format; upgrade qcandle to go on with it")
        if changed := sorted(
            name for name in settings | self._settings if settings.get(name) != self._settings.get(name)
        ):
            raise InputError(
                f"{self._path} was made with another {', '.join(changed)}; use the same, or choose another output"
            )
        if version == 1:
            self.unchecked += 1
        self.records[number] = line + b"\n"
        return True

    def add(self, number: int, fields: dict[str, Any]) -> None:
        record = {"line": number, **fields, "input_hash": _digest(self._inputs[number])}
        record |= {"version": VERSION, "settings": self._settings}
        self.records[number] = json.dumps(record, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"
        self._file.write(self.records[number])
        self._file.flush()

    def finish(self) -> None:
        """Put the records in the order of the input."""
        self._file.close()
        with replacing(self._path) as file:
            file.writelines(self.records[number] for number in sorted(self.records))
