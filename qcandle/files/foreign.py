"""Saying what a file is, when it is no model file."""

import re

_BY_CONTENT = {
    rb"version https://git-lfs": "is a git-lfs pointer, not the model; run `git lfs pull`, or download the file itself",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "is an HTML page, not a model; download the file's raw link",
    rb"(?s).{4}\0{4}\{": "is a safetensors file, not GGUF; pass its folder, with config.json or adapter_config.json",
    rb"PK\x03\x04": "is a zip archive or a PyTorch checkpoint, not GGUF; get the model as GGUF or safetensors",
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
}


def describe_part(name: str) -> str | None:
    if part := re.fullmatch(r"(.+)\.part\d+of\d+", name):
        return f"is one part of a file that was cut up; join the parts first: cat {part[1]}.part* > {part[1]}"
    return None


def describe(start: bytes) -> str:
    matching = (message for pattern, message in _BY_CONTENT.items() if re.match(pattern, start))
    return next(matching, f"is not a GGUF or GGML file: it begins with {start[:8]!r}")
