"""`qcandle quantize` and `imatrix`"""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

import qcandle
from qcandle.cli import console, options, rewrite, settings
from qcandle.errors import InputError
from qcandle.storage import check_apart, check_replaceable

if TYPE_CHECKING:
    from qcandle.calibration.parts import CutModel
    from qcandle.calibration.quantizing import Calibration, Types
    from qcandle.files.model_file import ModelFile

_SHARD_HEADER_BYTES = 256  # at most, beside its tensors' descriptions


@dataclasses.dataclass
class Reading:
    window: Annotated[int | None, Option("--window", "-c", min=4, help="Tokens in a window of the text: 512.")] = None
    windows: Annotated[int | None, Option("--windows", "--chunks", min=1, help="Read only so many.")] = None
    parse_special: Annotated[bool, Option("--parse-special", help="Read control tokens in the text.")] = False

    def cut(self, words: str, file: "ModelFile", threads: int | None) -> tuple["CutModel", list[list[int]]]:
        from qcandle.calibration.parts import CutModel
        from qcandle.calibration.texts import windows_of
        from qcandle.cores import thread_count

        model = CutModel(file, thread_count(threads))
        return model, windows_of(words, file, model, self.window, self.windows, parse_special=self.parse_special)


def _warn(warnings: Any) -> None:
    for warning in warnings:
        console.notice(f"warning: {warning}")


def imatrix(
    model: options.Model,
    text: Annotated[str, Argument(help="A UTF-8 text file; - for standard input.", show_default=False)],
    out: Annotated[Path, Argument(help="The GGUF file to write.", show_default=False)],
    threads: options.Threads = None,
    quiet: options.Quiet = False,
    *,
    reading: Reading,
) -> None:
    """Measure how much each column of each matrix matters on a text, for `quantize --imatrix` or llama.cpp."""
    from qcandle.calibration.importance import sums_of_squares
    from qcandle.cli.fingerprint import model_files
    from qcandle.convert.layout import source_files
    from qcandle.convert.plan import unseen_warnings
    from qcandle.convert.sources import locate, open_source
    from qcandle.files.imatrix import write_imatrix

    check_replaceable(out)
    words = console.read_corpus(text)
    with console.Reporter(quiet=quiet) as progress:
        path = locate(model, progress, original=True)
        check_apart([out], [text, *(source_files(path) if path.is_dir() else model_files(path))])
        file = open_source(path, progress)
        cut, windows = reading.cut(words, file, threads)
        sums = sums_of_squares(cut, file.tensors, windows, out.parent, progress)
    write_imatrix(out, sums, Path(text).name, len(windows), len(windows[0]))
    _warn(unseen_warnings({name: int((found.counts == 0).sum()) for name, found in sums.items()}))
    rewrite.report([out], quiet)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise BadParameter(f"{text!r} is no regular expression: {error}") from None


def _check_aim(aims: dict[str, object], calibrate: str | None, imatrix: Path | None, reading: Reading) -> None:
    given = [flag for flag, value in aims.items() if value is not None]
    if len(given) > 1:
        raise BadParameter(f"{given[0]} and {given[1]} each decide the types: give one of them")
    if calibrate is None and given and given != ["--type"]:
        raise BadParameter(f"{given[0]} needs --calibrate, with a text to measure the types on")
    if calibrate is None and reading != Reading():
        raise BadParameter("--window, --windows and --parse-special are for the text of --calibrate")
    if calibrate is not None and imatrix is not None:
        raise BadParameter("--calibrate measures all that --imatrix has, and more: give one of them")


def _within(
    calibration: "Calibration",
    file: "ModelFile",
    pinned: "Types",
    bits: float | None,
    size: int | None,
    shard: int | None,
) -> "Types":
    from qcandle.calibration.quantizing import TooSmall
    from qcandle.convert.plan import weights_in
    from qcandle.convert.retype import described
    from qcandle.files.gguf_writer import header_bytes

    weights = weights_in(file.tensors)
    header = header_bytes(file.tensors, described(file.metadata, "F16"))
    if size and shard:  # of two shards in a row, one is at least half full
        header += _SHARD_HEADER_BYTES * (2 * size // shard + 2)
    budget = int(bits * weights / 8) if bits is not None else (size or 0) - header
    try:
        return calibration.choose_types(budget, pinned)
    except TooSmall as error:
        least = budget + error.missing
        smallest = f"{least + header} bytes, and {8 * least / weights + 0.005:.2f} bits for each weight"
        raise InputError(f"that is too small: the smallest types that fit this model's rows take {smallest}") from None


def _show_plan(tensors: dict[str, "qcandle.QTensor"], file: "ModelFile", size: int) -> None:
    from qcandle.convert.plan import bits_per_weight

    rows: list[tuple[Any, ...]] = [("TENSOR", "SHAPE", "FROM", "TO", "SIZE")]
    for name, tensor in tensors.items():
        shape = " x ".join(map(str, tensor.shape))
        rows.append((name, shape, file.tensors[name].dtype, tensor.dtype, console.size(tensor.nbytes)))
    console.write_table(rows)
    console.write(f"{size} bytes ({console.size(size)}), {bits_per_weight(tensors):.2f} bits per weight\n")


def quantize(
    source: options.Model,
    out: Annotated[Path | None, Argument(help="The file to write. It may be the source itself.")] = None,
    type: Annotated[
        str | None, Option(help="One of llama.cpp's recipes, such as Q8_0, IQ4_XS or IQ2_M. Default: Q4_K_M.")
    ] = None,
    bits: Annotated[
        float | None, Option(min=1, max=32, help="Choose each tensor's type, for at most so many bits per weight.")
    ] = None,
    size: Annotated[str | None, Option(help="The same, for a file of at most this size, such as 4G.")] = None,
    calibrate: Annotated[
        str | None,
        Option(metavar="TEXT", help="Round the weights, and choose any types, by their effect on this file."),
    ] = None,
    tensor_type: Annotated[
        list[str] | None, Option(metavar="PATTERN=TYPE", help="For tensors whose names hold this regular expression.")
    ] = None,
    imatrix: Annotated[Path | None, Option(help="An importance matrix, from `qcandle imatrix` or llama.cpp.")] = None,
    lora: options.Lora = None,
    split_size: rewrite.ShardSize = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Give each tensor's type and the size, and write nothing.")
    ] = False,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
    *,
    reading: Reading,
) -> None:
    """Write a model as a quantized GGUF file, with any adapters merged into it."""
    from qcandle.convert import plan, recipes
    from qcandle.convert.adapters import locate_adapters
    from qcandle.convert.merge import merged
    from qcandle.convert.retype import described, retyped
    from qcandle.convert.sources import open_source
    from qcandle.files.gguf_writer import file_bytes
    from qcandle.files.imatrix import read_imatrix
    from qcandle.quant.format import Quantized
    from qcandle.quant.formats import writable

    if out is None and not dry_run:
        raise BadParameter("name the file to write, or give --dry-run")
    if bits != bits:
        raise BadParameter("--bits takes a number")
    _check_aim({"--type": type, "--bits": bits, "--size": size}, calibrate, imatrix, reading)
    if out:
        check_replaceable(out)
        check_apart([out], [imatrix, calibrate])
    recipe = recipes.recipe_named(type or "Q4_K_M")
    limit = rewrite.byte_count(split_size, "--split-size")
    most_bytes = rewrite.byte_count(size, "--size")
    importance = read_imatrix(imatrix) if imatrix else None
    words = None if calibrate is None else console.read_corpus(calibrate)
    overrides = [(_pattern(text), writable(name)) for text, name in settings.pairs(tensor_type, "--tensor-type")]
    with console.Reporter(quiet=quiet) as progress:
        adapters = locate_adapters(options.adapter_scales(lora), progress)
        base = open_source(source, progress, original=True)
        file = merged(base, adapters)
        progress.clear()
        has_importance = importance is not None or words is not None
        wanted = recipes.wanted_types(
            recipe, file.tensors, file.metadata, overrides=overrides, has_importance=has_importance
        )
        for pattern, _ in overrides:
            if not any(map(pattern.search, wanted)):
                raise InputError(f"no weight matrix has {pattern.pattern!r} in its name")
        if importance and not importance.means.keys() & wanted.keys():
            raise InputError("the importance matrix is for another model: it names none of these tensors")
        if kinds := sorted({t.dtype.name for t in base.tensors.values() if isinstance(t.dtype, Quantized)}):
            action = "merging or changing a type" if lora else "changing a type"
            _warn([f"the source is already quantized ({', '.join(kinds)}); {action} adds to its error"])

        is_measured = bits is not None or most_bytes is not None
        if is_measured:
            wanted = {name: dtype for name, dtype in wanted.items() if any(p.search(name) for p, _ in overrides)}
        types = {name: recipes.fitting(dtype, file.tensors[name].shape[-1]) for name, dtype in wanted.items()}
        for notice in plan.fallback_notices(recipe, wanted, types, file.tensors):
            if not quiet or notice.startswith("warning"):
                console.notice(notice)
        calibration = None
        if words is None:
            _warn(plan.importance_warnings(importance, types))
        else:
            from qcandle.calibration.quantizing import Calibration

            calibration = Calibration(file, *reading.cut(words, file, threads), out.parent if out else Path(), progress)
            if is_measured:
                types = _within(calibration, file, types, bits, most_bytes, limit)
                recipe = plan.nearest_recipe(types, file.tensors)

        metadata = described(file.metadata, recipe) | (
            importance.described(imatrix.name) if importance and imatrix else {}
        )
        tensors = retyped(
            file.tensors, types, progress=progress, threads=threads, importance=importance and importance.means
        )
        if dry_run or out is None:
            progress.clear()
            _show_plan(tensors, file, file_bytes(tensors, metadata))
            return
        if calibration:
            tensors |= calibration.rounded(types)
            changed = {name: dtype for name, dtype in types.items() if dtype != file.tensors[name].dtype}
            _warn(plan.coverage_warnings("text", calibration.unseen, changed))
        written = qcandle.save(out, tensors, metadata, max_shard_bytes=limit)
    rewrite.report(written, quiet)
