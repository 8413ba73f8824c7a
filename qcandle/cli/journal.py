"""The output of `qcandle batch`: a line is added as each answer ends, so a run that is killed can go on."""

import hashlib
import json
from pathlib import Path
from typing import Any

from qcandle.errors import InputError, access_error
from qcandle.storage import replacing

_OPENING = b'{"line": '


def _digest(line: bytes) -> str:
    return hashlib.sha256(line.strip()).hexdigest()[:12]


class Journal:
    def __init__(self, path: Path, inputs: dict[int, bytes]) -> None:
        """`inputs` are by line number. Records of other inputs are never overwritten."""
        self._path = path
        self._inputs = inputs
        self.records: dict[int, bytes] = {}
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file, so a run could not go on from it")
        try:
            *whole, torn = (path.read_bytes() if path.exists() else b"").split(b"\n")
            if not all(map(self._restore, whole)) or not (torn.startswith(_OPENING) or _OPENING.startswith(torn)):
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
            self.records[record["line"]] = line + b"\n"
            return bool(record["input_hash"] == _digest(self._inputs[record["line"]]))
        except (ValueError, KeyError, TypeError):
            return False

    def add(self, number: int, fields: dict[str, Any]) -> None:
        record = {"line": number, **fields, "input_hash": _digest(self._inputs[number])}
        self.records[number] = json.dumps(record, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"
        self._file.write(self.records[number])
        self._file.flush()

    def finish(self) -> None:
        """Put the records in the order of the input."""
        self._file.close()
        with replacing(self._path) as file:
            file.writelines(self.records[number] for number in sorted(self.records))
