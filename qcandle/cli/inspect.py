"""`qcandle inspect`"""

from collections import Counter
from contextlib import suppress
from math import isfinite, prod
from typing import Annotated, Any

from typer import Argument, Option

import qcandle
from qcandle.cli import console, options
from qcandle.errors import InputError, QcandleError

_SHOWN_ITEMS = 6
_SHOWN_CHARACTERS = 100
_WEIGHTS_AT_ONCE = 1 << 22


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as text."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not isfinite(value) else value


def _brief(value: Any) -> str:
    if isinstance(value, list):
        more = f", ...] ({len(value)} items)" if len(value) > _SHOWN_ITEMS else "]"
        return f"[{', '.join(map(_brief, value[:_SHOWN_ITEMS]))}{more}"
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        return f"{value[:_SHOWN_CHARACTERS]!r}... ({len(value)} characters)"
    return f"{value:.7g}" if isinstance(value, float) else repr(value)


def _bits(size: int, weights: int) -> float:
    return round(8 * size / max(1, weights), 4)


def _entry(name: str, tensor: "qcandle.QTensor") -> dict[str, Any]:
    kind = getattr(tensor.dtype, "name", tensor.dtype)
    bits = _bits(tensor.nbytes, prod(tensor.shape))
    return {"name": name, "type": kind, "shape": list(tensor.shape), "bytes": tensor.nbytes, "bits_per_weight": bits}


def _overview(file: "qcandle.ModelFile") -> dict[str, Any]:
    from qcandle.models.families import read_config

    size = sum(t.nbytes for t in file.tensors.values())
    weights = sum(prod(t.shape) for t in file.tensors.values())
    memory = {"weights_bytes": size}
    with suppress(QcandleError):  # the cache's size is known for the architectures that qcandle runs
        config = read_config(file.metadata)
        memory |= {"cache_bytes_per_token": config.cache_bytes_per_token, "context_length": config.context_length}
        memory["full_cache_bytes"] = config.cache_bytes(config.context_length)
    tensors = [_entry(name, tensor) for name, tensor in file.tensors.items()]
    totals = {"parameters": weights, "bits_per_weight": _bits(size, weights)}
    return {"metadata": dict(file.metadata), "tensors": tensors, **totals, "memory": memory}


def _print_overview(found: dict[str, Any]) -> None:
    print("Metadata")
    console.write_table([(key, _brief(value)) for key, value in found["metadata"].items()], "  ")
    print("\nTensors")
    rows = [
        (t["name"], t["type"], " x ".join(map(str, t["shape"])), console.size(t["bytes"])) for t in found["tensors"]
    ]
    console.write_table(rows, "  ")
    types = ", ".join(f"{count} {kind}" for kind, count in Counter(t["type"] for t in found["tensors"]).most_common())
    totals = f"{found['parameters']:,} parameters at {found['bits_per_weight']:.2f} bits per weight"
    print(f"\n{totals} ({types or 'no tensors'})")
    memory = found["memory"]
    print(f"Memory needed: {console.size(memory['weights_bytes'])} for the weights", end="")
    if per_token := memory.get("cache_bytes_per_token"):
        full = f"{console.size(memory['full_cache_bytes'])} at {memory['context_length']} tokens"
        print(f", and {console.size(per_token)} of cache for each token ({full})", end="")
    print()


def _statistics(name: str, tensor: "qcandle.QTensor") -> dict[str, Any]:
    import numpy as np

    data = tensor.data
    columns = tensor.shape[-1]
    rows = qcandle.QTensor(data, tensor.dtype, (len(data), columns))
    step = max(1, _WEIGHTS_AT_ONCE // max(1, columns))
    parts = []  # (count, mean, variance, least, greatest) of the finite values in each run of rows
    zeros = 0
    for start in range(0, len(rows) if columns else 0, step):
        values = np.asarray(rows[start : start + step], np.float64)
        values = values[np.isfinite(values)]
        zeros += int(np.count_nonzero(values == 0))
        parts += [(values.size, values.mean(), values.var(), values.min(), values.max())] if values.size else []
    found = _entry(name, tensor) | {"zeros": zeros, "not_finite": prod(tensor.shape) - sum(part[0] for part in parts)}
    if parts:
        counts, means, variances, least, greatest = np.array(parts).T
        mean = float(np.average(means, weights=counts))
        deviation = float(np.average(variances + (means - mean) ** 2, weights=counts)) ** 0.5
        found |= {"min": float(least.min()), "max": float(greatest.max()), "mean": mean, "std": deviation}
    return found | {"first_values": np.asarray(rows[:4])[:, :_SHOWN_ITEMS].tolist()}


def inspect(
    file: options.Model,
    name: Annotated[str | None, Argument(metavar="[TENSOR]", help="Show this tensor's values and statistics.")] = None,
    tensor: Annotated[str | None, Option(help="The same, as an option.")] = None,
    json: options.Json = False,
) -> None:
    """Show a file's metadata, its tensors and the memory that it needs."""
    from qcandle.convert.sources import open_source

    with console.Reporter() as progress:
        opened = open_source(file, progress)
        name = name or tensor
    if name is not None and name not in opened.tensors:
        raise InputError(f"{file} has no tensor {name!r}; `qcandle inspect` without a tensor lists them")
    found = _overview(opened) if name is None else _statistics(name, opened.tensors[name])
    if json:
        console.write_json(_for_json(found))
    elif name is None:
        _print_overview(found)
    else:
        first = found.pop("first_values")
        console.write_table([(key, value if isinstance(value, str) else _brief(value)) for key, value in found.items()])
        print("first values")
        console.write_table([tuple(f"{value: .6g}" for value in row) for row in first], "  ")
