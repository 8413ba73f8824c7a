"""sentence-transformers' files, which have an embedding model's pooling and what follows it."""

from typing import Any

from qcandle.convert import layout
from qcandle.convert.export.original import Original
from qcandle.convert.translation import Pooling
from qcandle.convert.weights import Weights

_FLAGS = {Pooling.MEAN.value: "mean_tokens", Pooling.CLS.value: "cls_token", Pooling.LAST.value: "lasttoken"}
_IDENTITY = "torch.nn.modules.linear.Identity"


def take_modules(model: Original, weights: Weights) -> tuple[dict[str, Any], dict[str, Weights]]:
    """JSON files and safetensors, by their paths. The Dense layers are taken out of `weights`."""
    dense = [name for name in ("dense_2", "dense_3") if f"{name}.weight" in weights]
    stated = model.key("pooling_type")
    pooling = _FLAGS.get(stated) if isinstance(stated, int) else None
    if not (pooling or dense):
        return {}, {}
    flags = {f"pooling_mode_{mode}": mode == (pooling or "mean_tokens") for mode in _FLAGS.values()}
    steps: list[tuple[str, dict[str, Any]]] = [("Pooling", {"word_embedding_dimension": model.config.width, **flags})]
    tensors = {}
    for index, name in enumerate(dense, 2):
        matrix = weights.pop(f"{name}.weight")
        sizes = {"out_features": matrix.shape[0], "in_features": matrix.shape[1]}
        steps.append(("Dense", sizes | {"bias": False, "activation_function": _IDENTITY}))
        tensors[f"{index}_Dense/{layout.WEIGHTS}"] = {"linear.weight": matrix}

    files: dict[str, Any] = {}
    listing = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(steps, 1):
        path = f"{index}_{kind}"
        listing.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        files[f"{path}/{layout.CONFIG}"] = settings
    return files | {layout.MODULES: listing}, tensors
