"""Saying what a file is, when it is no model file."""

import re

_STAND_INS = {
    rb"version https://git-lfs": "is a git-lfs pointer, not the model; run `git lfs pull`, or download the file itself",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "is an HTML page, not a model; download the file's raw link",
}
_BY_CONTENT = _STAND_INS | {
    rb"(?s).{4}\0{4}\{": "is a safetensors file, not GGUF; pass its folder, with config.json or adapter_config.json",
    rb"PK\x03\x04": "is a zip archive or a PyTorch checkpoint, not GGUF; get the model as GGUF or safetensors",
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
}


def describe_part(name: str) -> str | None:
    if part := re.fullmatch(r"(.+)\.part\d+of\d+", name):
        return f"is one part of a file that was cut up; join the parts first: cat {part[1]}.part* > {part[1]}"
    return None


def _first_match(messages: dict[bytes, str], start: bytes) -> str | None:
    return next((message for pattern, message in messages.items() if re.match(pattern, start)), None)


def describe_stand_in(start: bytes) -> str | None:
    """For what a download that went wrong leaves, in place of a file of any format."""
    return _first_match(_STAND_INS, start)


def describe(start: bytes) -> str:
    return _first_match(_BY_CONTENT, start) or f"is not a GGUF or GGML file: it begins with {start[:8]!r}"
