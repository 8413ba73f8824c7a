"""The figures of `qcandle perplexity`, as a summary, as a table for a model card, or as a picture."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from typer import BadParameter

from qcandle.cli import console
from qcandle.errors import InputError
from qcandle.storage import check_replaceable, replacing

Row = dict[str, Any]
_PICTURES = (".png", ".svg", ".pdf")
_OF_DIVERGENCE = {"Mean KL": "kl_divergence", "Median KL": "kl_median", "99th percentile KL": "kl_99th_percentile"}


def summary(row: Row, baseline: Row | None) -> list[tuple[Any, ...]]:
    lines = [
        ("perplexity", f"{row['perplexity']:.4f} +/- {row['uncertainty']:.4f}"),
        ("scored", f"{row['scored_tokens']} tokens in {row['windows']} windows"),
    ]
    if baseline:
        lines += [
            ("the other's perplexity", f"{baseline['perplexity']:.4f}"),
            ("KL divergence", f"{row['kl_divergence']:.6f}"),
            ("its median; 99th percentile", f"{row['kl_median']:.6f}; {row['kl_99th_percentile']:.6f}"),
            ("same top token", f"{row['top_token_agreement']:.2%}"),
        ]
    return lines


def _labels(rows: list[Row]) -> list[str]:
    """Without the folders of this machine, unless only they tell two files apart."""
    names = [row["model"] for row in rows]
    short = [Path(name).name or name if Path(name).exists() else name for name in names]
    return [console.harmless(label, keep="") for label in (short if len(set(short)) == len(set(names)) else names)]


def markdown(rows: list[Row], baseline: Row | None) -> str:
    heads = [
        "Model",
        "Size",
        "Bits per weight",
        "Perplexity",
        *([*_OF_DIVERGENCE, "Same top token"] if baseline else []),
    ]
    lines = [heads, ["---", *["---:"] * (len(heads) - 1)]]
    every = [baseline, *rows] if baseline else rows
    for row, label in zip(every, _labels(every), strict=True):
        cells = [re.sub(r"([|<*`\[\\])", r"\\\1", label), console.size(row["bytes"]), f"{row['bits_per_weight']:.2f}"]
        cells.append(f"{row['perplexity']:.3f} ± {row['uncertainty']:.3f}")
        if "kl_divergence" in row:
            cells += [*(f"{row[key]:.5f}" for key in _OF_DIVERGENCE.values()), f"{row['top_token_agreement']:.1%}"]
        lines.append(cells + [""] * (len(heads) - len(cells)))
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def check_plot(path: Path, *, has_baseline: bool) -> None:
    """Before the work."""
    if not has_baseline:
        raise BadParameter("--plot draws the KL divergence, so it needs --against")
    if path.suffix.lower() not in _PICTURES:
        raise BadParameter(f"--plot writes a file that ends in {', '.join(_PICTURES)}")
    if not find_spec("matplotlib"):
        raise InputError('--plot needs matplotlib: install qcandle with its extra, pip install ".[plot]"')
    check_replaceable(path)


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    points = [(row["bytes"] / 1e6, row["kl_divergence"]) for row in rows]
    for point, label in zip(points, _labels(rows), strict=True):
        axes.plot(*point, "o", color="#2a6f97")
        text = label.removesuffix(".gguf")
        axes.annotate(text, point, xytext=(5, 4), textcoords="offset points", fontsize=8, parse_math=False)
    scale = "log" if all(divergence > 0 for _, divergence in points) else "linear"
    axes.set(xlabel="Size, MB", ylabel="Mean KL divergence, nats", yscale=scale, xmargin=0.2, ymargin=0.1)
    axes.grid(alpha=0.3, which="both")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
