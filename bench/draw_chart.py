"""Draw the chart of docs/performance.md: `draw_chart.py RESULTS.tsv OUT.svg`, from versus_llama_cpp.py's output."""

import csv
import sys

from matplotlib.figure import Figure

if len(sys.argv) != 3:
    sys.exit(__doc__)
with open(sys.argv[1], encoding="utf-8") as file:
    rows = list(csv.DictReader(file, delimiter="\t"))

figure = Figure(figsize=(9, 1 + 0.18 * len(rows)), layout="constrained")
for axes, phase in zip(figure.subplots(1, 2, sharey=True), ("prompt", "generation"), strict=True):
    own = [row for row in reversed(rows) if row["phase"] == phase]
    labels = [row["model"] + (f" at {row['depth']}" if row["depth"] != "0" else "") for row in own]
    axes.bar_label(axes.barh(labels, [float(row["ratio"]) for row in own], color="#2a6f97"), fmt="%.2f", padding=3)
    axes.axvline(1, color="#888888", linestyle="--")
    axes.set(title=phase, xlabel="times llama.cpp's rate", xmargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
figure.suptitle(f"{rows[0]['cpu']}, {rows[0]['threads']} threads", fontsize=10)
figure.savefig(sys.argv[2])
