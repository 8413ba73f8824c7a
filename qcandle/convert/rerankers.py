"""Qwen3's rerankers: decoders that are asked whether a document fits a query, and scored by their yes and no."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qcandle.convert import layout
from qcandle.convert.modules import Modules, default_prompt
from qcandle.convert.settings import Settings
from qcandle.convert.translation import Pooling, Translation
from qcandle.convert.weights import Weight, Weights
from qcandle.errors import FormatError

RERANK_TEMPLATE = "tokenizer.chat_template.rerank"
_NAME = "qwen3-reranker"
_HEAD = "cls.output.weight"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_PROMPT = (  # the one that they were trained on
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def is_reranker(folder: Path, config: Settings, modules: Modules) -> bool:
    """Their config is a chat model's, so only a name tells: the folder's, the hub's, or the title of the README."""
    names = [layout.repository_name(folder), config.get("_name_or_path", str, ""), layout.title(folder)]
    is_named = config.values["model_type"] == "qwen3" and any(_NAME in name.lower() for name in names)
    if modules.logit_score and not is_named:
        reason = f"the prompt of the LogitScore in {layout.MODULES} is known only for Qwen3-Reranker"
        warnings.warn(f"{reason}, so this model will predict tokens, but not rerank", stacklevel=2)
    return is_named and not modules.pooling


def reranking(translation: Translation, folder: Path) -> Translation:
    prompt = _PROMPT.replace("{instruction}", default_prompt(folder) or _INSTRUCTION)
    keys = {"pooling_type": Pooling.RANK.value, "classifier.output_labels": ["yes", "no"]}
    return translation.extended(keys, {"score": "cls.output"}, other_keys={RERANK_TEMPLATE: prompt})


def _yes_and_no(tokens: Sequence[str], modules: Modules) -> list[int]:
    if modules.logit_score:
        return [modules.logit_score.count(f"{answer}_token_id", least=0) for answer in ("true", "false")]
    if not {"yes", "no"} <= set(tokens):
        raise FormatError("the reranker's vocabulary has no tokens for yes and no")
    return [tokens.index("yes"), tokens.index("no")]


def with_answers(weights: Weights, tokens: Sequence[str], modules: Modules) -> Weights:
    """The head's two rows. A classifier made from a reranker has their difference, which scores the same beside 0."""
    if difference := weights.get(_HEAD):
        row = difference.reshaped(1, weights["token_embd.weight"].shape[1]).load()
        return weights | {_HEAD: Weight.of(np.concatenate([row, np.zeros_like(row)]))}
    head = weights.get("output.weight", weights["token_embd.weight"])
    return weights | {_HEAD: head.taken(_yes_and_no(tokens, modules))}
