"""A model in transformers' layout, presented as a GGUF file would be."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from qcandle.convert import layout, rerankers
from qcandle.convert.card import card_metadata
from qcandle.convert.drafts import with_draft_layers
from qcandle.convert.families import text_config, translate
from qcandle.convert.modules import casing, check_attention, check_other_steps, pooled, read_modules
from qcandle.convert.settings import Settings
from qcandle.convert.vocabularies import vocabulary_metadata
from qcandle.convert.weights import Weight, Weights, read_weights
from qcandle.errors import FormatError, MissingError, QcandleError, access_error
from qcandle.files.model_file import ModelFile
from qcandle.quant.formats import named
from qcandle.tensor.qtensor import Deferred, QTensor, from_array
from qcandle.text.special_tokens import IGNORES_NAME, is_named_as_phi3
from qcandle.text.vocabulary import PREFIX

SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
_FLOAT32 = r"_norm\.weight|ffn_gate_inp|position_embd|token_types|ssm_conv1d"  # as llama.cpp wants them


def _tensor(name: str, weight: Weight) -> QTensor:
    if len(weight.shape) == 1 or not name.endswith(".weight") or re.search(_FLOAT32, name):
        weight = weight.mapped(np.asarray)
    return Deferred(named(weight.dtype), weight.shape, lambda: from_array(weight.load()))


def _with_both_ends(weights: Weights, *, needs_head: bool) -> Weights:
    """GGUF ties the head to the embeddings by leaving it out. A tied checkpoint may have kept either one."""
    if needs_head:
        if "output.weight" not in weights:
            raise FormatError(
                f"the checkpoint has no lm_head.weight, and {layout.CONFIG} lacks tie_word_embeddings: true"
            )
    elif "token_embd.weight" not in weights:
        weights = {"token_embd.weight" if name == "output.weight" else name: w for name, w in weights.items()}
    if "token_embd.weight" not in weights:
        raise FormatError("the checkpoint has no token embeddings")
    return weights


def _sampling_defaults(generation: Settings) -> dict[str, Any]:
    given = {ours: generation.number(theirs, None, above=-1) for theirs, ours in SAMPLING.items()}
    given["top_k"] = generation.count("top_k", None, least=-1)
    return {f"general.sampling.{key}": value for key, value in given.items() if value is not None}


def _converted(folder: Path) -> ModelFile:
    if not (folder / layout.CONFIG).exists():
        raise MissingError(f"{folder} has no {layout.CONFIG}")
    config = text_config(Settings.read(folder / layout.CONFIG))
    generation = Settings.read(folder / "generation_config.json")
    modules = read_modules(folder)
    translation = pooled(translate(config), modules)
    if modules.pooling and translation.is_causal:
        check_attention(config)
    is_reranker = rerankers.is_reranker(folder.resolve(), config, modules)
    if is_reranker:
        translation = rerankers.reranking(translation, folder)

    stored = Weights()
    for shard in layout.weight_files(folder):
        stored |= read_weights(folder / shard)
    translation, stored = with_draft_layers(translation, stored)
    weights = translation.weights(stored)
    is_tied = config.get("tie_word_embeddings", bool, translation.is_tied)
    predicts_tokens = translation.is_causal and not modules.pooling and "cls.output.weight" not in weights
    weights = _with_both_ends(weights, needs_head=predicts_tokens and not is_tied)

    card = card_metadata(folder, {name: weight.shape for name, weight in weights.items()})
    metadata = translation.metadata() | card | _sampling_defaults(generation)
    size = weights["token_embd.weight"].shape[0]
    metadata |= vocabulary_metadata(folder, size, config, generation, is_gemma4=translation.architecture == "gemma4")
    if is_named_as_phi3(metadata):
        metadata[IGNORES_NAME] = True
    if modules.pooling:
        check_other_steps(folder)
        metadata |= casing(folder, is_word_piece=metadata[PREFIX + "model"] == "bert")
    if is_reranker:
        weights = rerankers.with_answers(weights, metadata[PREFIX + "tokens"], modules)
        metadata["qwen3.predicts_tokens"] = predicts_tokens
    elif translation.is_causal and not is_tied and "output.weight" not in weights:
        metadata[f"{translation.architecture}.predicts_tokens"] = False  # or it would pass for tied
    return ModelFile(metadata, {name: _tensor(name, weight) for name, weight in weights.items()})


def open_folder(folder: Path) -> ModelFile:
    try:
        return _converted(folder)
    except QcandleError:
        raise
    except OSError as error:
        raise access_error("read", folder, error) from None
    except KeyError as error:
        raise FormatError(f"cannot convert {folder}: it has no {error}") from None
    except (SafetensorError, TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        raise FormatError(f"cannot convert {folder}: a file is truncated or damaged: {error}") from None
