"""`qcandle dequantize` and `edit`, and what they share with the other commands that write a file."""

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


def byte_count(size: str | None, flag: str) -> int | None:
    if size is None:
        return None
    if not (parts := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMG])(I)?)?B?", size.upper())):
        raise BadParameter(f"{flag} takes a size such as 500M or 4G, not {size!r}")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** " KMG".index(parts[2] or " "))


def report(paths: list[Path], quiet: bool) -> None:
    if quiet:
        return
    for path in paths:
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        console.notice(f"wrote {path} ({console.size(sum(file.stat().st_size for file in files))})")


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
    report([path], quiet)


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
            out,
            retyped(file.tensors, {}, progress=progress),
            metadata,
            max_shard_bytes=byte_count(split_size, "--split-size"),
        )
    report(written, quiet)
