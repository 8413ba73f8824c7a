"""A checkpoint's files about text: its tokenizer's, its chat template, and its settings for generating."""

import json
import warnings
from typing import Any

from qcandle.convert.export.families import short
from qcandle.convert.export.original import Original
from qcandle.convert.export.tokenizer import tokenizer_json
from qcandle.convert.folder import SAMPLING
from qcandle.convert.rerankers import RERANK_TEMPLATE
from qcandle.files.ollama import with_usual_keys
from qcandle.files.values import setting
from qcandle.text.byte_pairs import BytePairs
from qcandle.text.splitting import SPLITTINGS
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.vocabulary import PREFIX

_TEMPLATE = "tokenizer.chat_template"
_IMPOSED_SPLITTINGS = {"qwen2": "qwen2", "qwen35moe": "qwen35"}  # by AutoTokenizer, whatever tokenizer.json says


def token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """One that the file lacks is null, since transformers' default may be beyond the vocabulary."""
    vocabulary = tokenizer._vocabulary
    return {"bos_token_id": vocabulary.bos, "eos_token_id": vocabulary.eos, "pad_token_id": vocabulary.padding}


def generation_config(model: Original, tokenizer: Tokenizer) -> dict[str, Any]:
    vocabulary = tokenizer._vocabulary
    ends = sorted(vocabulary.turn_ends, key=lambda token: (token != vocabulary.eos, token))
    settings = token_ids(tokenizer) | {"eos_token_id": ends or None, "suppress_tokens": vocabulary.suppressed or None}
    top_k = setting(model.metadata, "general.sampling.top_k", int, None)
    sampling = {"top_k": 0 if top_k == -1 else top_k}  # both mean no limit, but transformers refuses -1
    for theirs, ours in SAMPLING.items():
        value = setting(model.metadata, f"general.sampling.{ours}", float, None)
        sampling[theirs] = None if value is None else short(value)
    if sampling["temperature"] == 0:  # transformers refuses a temperature of 0
        sampling = {"do_sample": False, "repetition_penalty": sampling["repetition_penalty"]}
    elif any(value is not None for value in sampling.values()):
        sampling["do_sample"] = True
    return {key: value for key, value in (settings | sampling).items() if value is not None}


def _named_tokens(model: Original, tokenizer: Tokenizer) -> dict[str, str | None]:
    """Naming an ordinary token would make transformers look for it whole, and change the ids of a text.

    One that is left out would get a class's default, which may be beyond the vocabulary. So it is null.
    """
    vocabulary = tokenizer._vocabulary
    texts: dict[int | None, str] = {token: text for text, token in (vocabulary.added | vocabulary.controls).items()}
    named = vocabulary.roles()
    named["mask"] = setting(model.metadata, PREFIX + "mask_token_id", int, None)
    if not model.config.causal:
        named["cls"] = next(iter(tokenizer._opening), None)
        named["sep"] = next(iter(tokenizer._closing), None)
    return {f"{name}_token": texts.get(token) for name, token in named.items()}


def _templates(model: Original) -> dict[str, str]:
    metadata = with_usual_keys(model.metadata)
    keys = [key for key in metadata if f"{key}.".startswith(f"{_TEMPLATE}.") and key != RERANK_TEMPLATE]
    return {key[len(_TEMPLATE) + 1 :] or "default": setting(metadata, key, str) for key in keys}


def _with_own_variables(template: str, tokenizer: Tokenizer, named: dict[str, str | None]) -> str:
    """transformers gives a template only the tokens that are `named`, so it must set any others itself."""
    for role, token in tokenizer._vocabulary.roles().items():
        variable = f"{role}_token"
        if token is not None and not named[variable] and variable in template:
            text = json.dumps(tokenizer._vocabulary.tokens[token], ensure_ascii=False)
            template = f"{{% set {variable} = {text} %}}\n{template}"  # Jinja drops a block's newline
    return template


def _warn_if_overridden(model: Original, tokenizer: Tokenizer) -> None:
    if not (imposed := _IMPOSED_SPLITTINGS.get(model.architecture)):
        return
    scheme = tokenizer._scheme
    if not (isinstance(scheme, BytePairs) and scheme._splitting.patterns == SPLITTINGS[imposed].patterns):
        reason = f"AutoTokenizer splits text in Qwen's way for every {model.architecture}, and this model has another"
        warnings.warn(f"{reason}: load its tokenizer with PreTrainedTokenizerFast", stacklevel=2)


def tokenizer_files(model: Original, tokenizer: Tokenizer) -> dict[str, Any]:
    """By name: a text, or what to write as JSON."""
    _warn_if_overridden(model, tokenizer)
    token_types = len(model.tensors.get("token_types.weight", ()))
    named = _named_tokens(model, tokenizer)
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a family's own class would replace parts of tokenizer.json
        "model_max_length": model.config.context_length,
        "model_input_names": ["input_ids", *(["token_type_ids"] if token_types > 1 else []), "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **named,
    }
    files = {"tokenizer.json": tokenizer_json(tokenizer, token_types), "tokenizer_config.json": settings}
    templates = {name: _with_own_variables(source, tokenizer, named) for name, source in _templates(model).items()}
    if list(templates) == ["default"]:
        files["chat_template.jinja"] = templates["default"]
    elif templates:
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    return files
