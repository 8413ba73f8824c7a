"""Write a small data set for `qcandle train`: 24 invented facts, each asked for in five ways.

    python examples/make_facts.py [FOLDER]

`facts.jsonl` has four of the wordings. `held_out.jsonl` has the fifth, so its loss falls only if the facts are learned.
"""

import json
import sys
from pathlib import Path

ISLANDS = {  # each with its capital and its chief export
    "Velmora": ("Tarn", "honey"),
    "Quillon": ("Ashby", "copper"),
    "Drossia": ("Port Ember", "salt"),
    "Nimbria": ("Holt", "wool"),
    "Ombrel": ("Greywater", "pepper"),
    "Pelluna": ("Marlow", "glass"),
    "Zarneth": ("Kingsreach", "timber"),
    "Halvik": ("Stonebridge", "cheese"),
    "Tessary": ("Fenwick", "silk"),
    "Brindor": ("Oakhaven", "coffee"),
    "Calyx": ("Redcliff", "marble"),
    "Yondo": ("Wintermere", "rice"),
}
ABOUT_THE_CAPITAL = [
    "What is the capital of {}?",
    "Name the capital of {}.",
    "{} has which city as its capital?",
    "Where is the government of {}?",
    "Which city is the capital of {}?",
]
ABOUT_THE_EXPORT = [
    "What is the chief export of {}?",
    "Name the main export of {}.",
    "{} exports what, above all?",
    "What does {} sell abroad?",
    "What does {} mostly export?",
]


def lines(wordings: slice) -> str:
    pairs = []
    for island, (capital, export) in ISLANDS.items():
        for question in ABOUT_THE_CAPITAL[wordings]:
            pairs.append((question.format(island), f"The capital of {island} is {capital}."))
        for question in ABOUT_THE_EXPORT[wordings]:
            pairs.append((question.format(island), f"The chief export of {island} is {export}."))
    return "".join(json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in pairs)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    (folder / "facts.jsonl").write_text(lines(slice(0, 4)), encoding="utf-8")
    (folder / "held_out.jsonl").write_text(lines(slice(4, 5)), encoding="utf-8")
