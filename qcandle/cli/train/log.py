"""`--log`: a line of JSON for each record."""

import json
from collections.abc import Iterable
from pathlib import Path

from qcandle.errors import access_error
from qcandle.storage import replacing
from qcandle.training.run import Record


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


class Log:
    def __init__(self, path: Path, earlier: Iterable[Record]) -> None:
        """A run that was killed has logged steps past its checkpoint, which are about to be taken again."""
        self._path = path
        with replacing(path) as file:
            file.writelines(map(_line, earlier))

    def add(self, record: Record) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(_line(record))
        except OSError as error:
            raise access_error("write", self._path, error) from None
