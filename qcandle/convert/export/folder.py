"""A GGUF model as a folder that transformers loads."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from qcandle.convert import layout
from qcandle.convert.export.checking import check_expressed
from qcandle.convert.export.families import Description, describe
from qcandle.convert.export.modules import take_modules
from qcandle.convert.export.original import Original
from qcandle.convert.export.rotary import rope_settings
from qcandle.convert.export.tensors import usual_weights
from qcandle.convert.export.text_files import generation_config, token_ids, tokenizer_files
from qcandle.convert.retype import retyped
from qcandle.convert.weights import Weight, Weights
from qcandle.errors import FormatError
from qcandle.files.adapters import HEAD
from qcandle.files.model_file import ModelFile
from qcandle.files.safetensors_writer import save_safetensors
from qcandle.models.decoder import Decoder, build
from qcandle.progress import Progress
from qcandle.quant.formats import named
from qcandle.storage import new_folder
from qcandle.tensor.qtensor import Deferred, QTensor, from_array
from qcandle.text.tokenizer import Tokenizer

_TORCH_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ANSWERS = "cls.output.weight"


class Checkpoint(NamedTuple):
    """By their paths in the folder."""

    files: dict[str, Any]  # a text, or what to write as JSON
    tensors: dict[str, Weights]


def _class_name(description: Description, network: Decoder) -> str:
    stem = description.stem
    if "logits" in network.results:
        return "GPT2LMHeadModel" if stem == "GPT2" else f"{stem}ForCausalLM"
    if "scores" in network.results:
        return f"{stem}ForSequenceClassification"
    return f"{stem}TextModel" if description.settings["model_type"].endswith("_text") else f"{stem}Model"


def _settle_heads(model: Original, network: Decoder, weights: Weights) -> dict[str, Any]:
    """Leave in `weights` the one head that the class has, and return its settings."""
    is_tied = HEAD not in weights and model.config.predicts_tokens
    answers = weights.pop(_ANSWERS, None) if model.config.causal else None
    if "logits" in network.results:  # of which a reranker's yes and no are two
        return {"tie_word_embeddings": is_tied}
    weights.pop(HEAD, None)
    if not answers:
        return {"tie_word_embeddings": is_tied}
    rows = answers.load()
    if model.key("classifier.output_labels") == ["yes", "no"] and len(rows) == 2:
        rows = rows[:1] - rows[1:]  # whose sigmoid is the chance of yes
    weights[_ANSWERS] = Weight.of(rows)
    return {"tie_word_embeddings": False, "id2label": {str(index): f"LABEL_{index}" for index in range(len(rows))}}


def _checkpoint(file: ModelFile, type_name: str, threads: int | None) -> Checkpoint:
    model = Original.read(file.metadata, file.tensors)
    description = describe(model)
    network = build(model.config, model.tensors)  # which checks every tensor's shape
    description = description._replace(settings=description.settings | rope_settings(model))
    translation = description.translation()
    check_expressed(model, translation)
    if model.config.causal:
        translation = translation.extended(names={"score": "cls.output"})

    weights = usual_weights(model, network, description.biased, threads)
    files, tensors = take_modules(model, weights)
    tokenizer = Tokenizer(model.metadata)
    files[layout.CONFIG] = {
        "architectures": [_class_name(description, network)],
        **description.settings,
        **_settle_heads(model, network, weights),
        **token_ids(tokenizer),
        "vocab_size": network.vocabulary_size,
        "dtype": _TORCH_TYPES[type_name],
    }
    if "logits" in network.results:
        files["generation_config.json"] = generation_config(model, tokenizer)
    tensors[layout.WEIGHTS] = translation.stored(weights)
    return Checkpoint(files | tokenizer_files(model, tokenizer), tensors)


def _tensor(weight: Weight) -> QTensor:
    return Deferred(named("F32"), weight.shape, lambda: from_array(weight.load()))


def save_checkpoint(path: Path, file: ModelFile, type_name: str, progress: Progress, threads: int | None) -> None:
    """Matrices get that type, and vectors stay in float32."""
    try:
        checkpoint = _checkpoint(file, type_name, threads)
    except FormatError as error:
        raise FormatError(f"cannot write this model as a checkpoint: {error}") from None
    with new_folder(path) as folder:
        for name, content in checkpoint.files.items():
            text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(text.encode("utf-8", "surrogateescape"))
        for name, weights in checkpoint.tensors.items():
            floats = {key: _tensor(weight) for key, weight in weights.items()}
            types = {key: named(type_name) for key, weight in weights.items() if len(weight.shape) > 1}
            tensors = retyped(floats, types, progress=progress, threads=threads)
            save_safetensors(folder / name, tensors, {"format": "pt"})
