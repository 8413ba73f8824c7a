"""`qcandle quantize`, `dequantize` and `edit`: the commands that write a file."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

import qcandle
from qcandle.cli import console, options, settings
from qcandle.errors import InputError
from qcandle.progress import Progress

if TYPE_CHECKING:
    from qcandle.files.model_file import ModelFile

Out = Annotated[Path, Argument(help="The file to write. It may be the source itself.", show_default=False)]
ShardSize = Annotated[str | None, Option("--split-size", help="Write shards of at most this much, such as 500M or 4G.")]
_ROW_ORDER = "names and row order are GGUF's: a Llama's query and key rows are permuted from the published ones"


def _bytes(size: str | None) -> int | None:
    if size is None:
        return None
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG]?)B?", size.upper())):
        raise BadParameter(f"--split-size takes a size such as 500M or 4G, not {size!r}")
    return int(float(parts[1]) * 1000 ** " KMG".index(parts[2] or " "))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise BadParameter(f"{text!r} is no regular expression: {error}") from None


def _report(paths: list[Path], quiet: bool) -> None:
    if quiet:
        return
    for path in paths:
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        console.notice(f"wrote {path} ({console.size(sum(file.stat().st_size for file in files))})")


def quantize(
    source: options.Model,
    out: Out,
    type: Annotated[str, Option(help="One of llama.cpp's recipes, such as Q8_0, Q5_K_M or IQ4_XS.")] = "Q4_K_M",
    tensor_type: Annotated[
        list[str] | None, Option(metavar="PATTERN=TYPE", help="For tensors whose names hold this regular expression.")
    ] = None,
    imatrix: Annotated[Path | None, Option(help="An importance matrix from llama-imatrix.")] = None,
    lora: options.Lora = None,
    split_size: ShardSize = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Write a model as a quantized GGUF file, with any adapters merged into it."""
    from qcandle.convert.adapters import locate_adapters
    from qcandle.convert.merge import merged
    from qcandle.convert.recipes import is_weight_matrix, recipe_named
    from qcandle.convert.retype import quantized
    from qcandle.convert.sources import open_source
    from qcandle.files.imatrix import read_imatrix
    from qcandle.quant.format import Quantized
    from qcandle.quant.formats import writable

    recipe = recipe_named(type)
    limit = _bytes(split_size)
    importance = read_imatrix(imatrix) if imatrix else None
    overrides = [(_pattern(text), writable(name)) for text, name in settings.pairs(tensor_type, "--tensor-type")]
    with console.Reporter(quiet=quiet) as progress:
        adapters = locate_adapters(options.adapter_scales(lora), progress)
        base = open_source(source, progress, original=True)
        file = merged(base, adapters)
        progress.clear()
        for pattern, _ in overrides:
            if not any(pattern.search(name) and is_weight_matrix(name, t) for name, t in file.tensors.items()):
                raise InputError(f"no weight matrix has {pattern.pattern!r} in its name")
        tensors, metadata = quantized(
            file, recipe, progress=progress, threads=threads, overrides=overrides, importance=importance
        )
        if kinds := sorted({t.dtype.name for t in base.tensors.values() if isinstance(t.dtype, Quantized)}):
            action = "merging or changing a type" if lora else "changing a type"
            console.notice(f"warning: the source is already quantized ({', '.join(kinds)}); {action} adds to its error")
        written = qcandle.save(out, tensors, metadata, max_shard_bytes=limit)
    _report(written, quiet)


def _means_folder(out: str) -> bool:
    """A name such as model-1.5B is a folder's. One such as model.bin asks for a format that is not written."""
    if out.endswith(("/", os.sep)):
        return True
    suffix = Path(out).suffix
    if suffix in (".safetensors", ".gguf"):
        return False
    if not out or (suffix[1:].isalpha() and not os.path.isdir(out)):
        raise BadParameter("the file to write must end in .safetensors or .gguf; end a folder's name with a slash")
    return True


def _save_expanded(out: Path, file: "ModelFile", type_name: str, progress: Progress, threads: int | None) -> None:
    from qcandle.convert.recipes import FILE_TYPES, is_weight_matrix
    from qcandle.convert.retype import retyped
    from qcandle.files.safetensors_writer import save_safetensors
    from qcandle.quant.formats import named
    from qcandle.quant.formats.plain import Plain

    floats = {name: tensor for name, tensor in file.tensors.items() if not isinstance(tensor.dtype, Plain)}
    types = {name: named(type_name if is_weight_matrix(name, tensor) else "F32") for name, tensor in floats.items()}
    tensors = retyped(file.tensors, types, progress=progress, threads=threads)
    if out.suffix == ".gguf":
        qcandle.save(out, tensors, {**file.metadata, "general.file_type": FILE_TYPES[type_name]})
    else:
        save_safetensors(out, tensors, {"note": _ROW_ORDER})


def dequantize(
    source: options.Model,
    out: Annotated[
        str, Argument(help="A new folder for transformers, or a .safetensors or .gguf file.", show_default=False)
    ],
    type: Annotated[str, Option(help="F32, which is exact, or F16 or BF16.")] = "F32",
    lora: options.Lora = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Expand the weights to floats: as a checkpoint that transformers loads, or in one file under GGUF's names."""
    from qcandle.convert.adapters import locate_adapters
    from qcandle.convert.export.folder import save_checkpoint
    from qcandle.convert.merge import merged
    from qcandle.convert.sources import open_source
    from qcandle.storage import check_free

    if type.upper() not in ("F32", "F16", "BF16"):
        raise BadParameter(f"--type is F32, F16 or BF16, not {type!r}")
    path = Path(out)
    is_folder = _means_folder(out)
    if is_folder:
        check_free(path)  # before a download
    with console.Reporter(quiet=quiet) as progress:
        adapters = locate_adapters(options.adapter_scales(lora), progress)
        file = merged(open_source(source, progress), adapters)
        save = save_checkpoint if is_folder else _save_expanded
        save(path, file, type.upper(), progress, threads)
    if not (quiet or is_folder):
        console.notice(f"note: {_ROW_ORDER}; write a folder for transformers")
    _report([path], quiet)


def edit(
    source: options.Model,
    out: Out,
    set_: options.Set = None,
    remove: Annotated[list[str] | None, Option(metavar="KEY", help="Leave this key out. May be repeated.")] = None,
    chat_template: options.ChatTemplate = None,
    split_size: ShardSize = None,
    quiet: options.Quiet = False,
) -> None:
    """Change a file's metadata. The tensors' bytes stay the same."""
    from qcandle.convert.retype import retyped
    from qcandle.convert.sources import open_source

    with console.Reporter(quiet=quiet) as progress:
        file = open_source(source, progress)
        for key in remove or []:
            if key not in file.metadata:
                raise InputError(f"{source} has no key {key!r} to remove")
        kept = {key: value for key, value in file.metadata.items() if key not in (remove or [])}
        metadata = kept | settings.metadata_changes(kept, set_, chat_template)
        written = qcandle.save(
            out, retyped(file.tensors, {}, progress=progress), metadata, max_shard_bytes=_bytes(split_size)
        )
    _report(written, quiet)
