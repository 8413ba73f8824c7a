"""Names of models as people bring them: a page's address, or a name that only another program knows."""

import re
from urllib.parse import parse_qs, quote_plus, unquote

_ADDRESS = re.compile(
    r"""(?: (?:https?://)? (?:www\.)? (?:hf|huggingface)\.co/ | hf:// )
    (?P<name> [^/?\#]+ / [^/?\#]+ )
    (?: / (?:tree|blob|resolve) / (?P<revision> refs/pr/\d+ | [^/?\#]+ ) )?
    (?: / (?P<file> [^?\#]* ) )?
    (?: \? (?P<query> [^\#]* ) )? (?: \#.* )?""",
    re.VERBOSE | re.IGNORECASE,
)
_SHORT_NAME = re.compile(r"(?P<family>[a-z][a-z0-9-]*(?:\.\d[a-z0-9-]*)?)(?::(?P<size>[\w.-]+))?", re.IGNORECASE)
# Where the makers' own files follow a rule.
_REPOSITORIES = {
    r"gpt2(-medium|-large|-xl)?": r"openai-community/gpt2\1",
    r"qwen3:(0\.6|1\.7|4|8|14|32)b": r"Qwen/Qwen3-\1B-GGUF",
    r"qwen2\.5:(0\.5|1\.5|3|7|14|32|72)b": r"Qwen/Qwen2.5-\1B-Instruct-GGUF",
    r"smollm2:(135|360)m": r"HuggingFaceTB/SmolLM2-\1M-Instruct",
}


def as_hub_name(text: str) -> str | None:
    """`owner/name@revision:file` for an address on the hub. Its tag `latest` is Ollama's word for none."""
    found = _ADDRESS.fullmatch(text)
    if not found:
        return None
    name = found["name"].removesuffix(":latest")
    file = unquote(found["file"] or "") or parse_qs(found["query"] or "").get("show_file_info", [""])[0]
    revision = f"@{unquote(found['revision'])}" if found["revision"] else ""
    if file.lower().endswith(".gguf"):
        return f"{name}{revision}:{file}"
    return name + revision + (f":{file.strip('/')}" if file and "/tree/" in text else "")  # a folder, named for its tag


def hint(text: str) -> str | None:
    """For a name that is no file here. None if it looks like a file's."""
    text = re.sub(r"^https?://(?:hf|huggingface)\.co/|/$", "", text)  # the oldest models' addresses have no owner
    if re.match("https?://", text):
        return "only addresses on the Hugging Face hub can be fetched; download the file, and name that"
    if not (short := _SHORT_NAME.fullmatch(text)):
        return None
    for pattern, repository in _REPOSITORIES.items():
        if known := re.fullmatch(pattern, text.lower()):
            return f"a model on the Hugging Face hub is named owner/name: try {known.expand(repository)}"
    words = quote_plus(f"{short['family']} {short['size'] or ''}".removesuffix("latest").strip())
    return f"a model on the hub is named owner/name: look at https://huggingface.co/models?library=gguf&search={words}"
