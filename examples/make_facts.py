"""Write a small data set for `qcandle train`: 24 invented facts, each asked for in five ways.

    python examples/make_facts.py [FOLDER]

`facts.jsonl` has four of the wordings. `held_out.jsonl` has the fifth, so its loss falls only if the facts are learned.
"""

import json
import sys
from collections.abc import Iterable, Iterator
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
COUNTRIES = {  # without these, the model would learn that every capital is on one of the islands
    "Egypt": "Cairo",
    "Greece": "Athens",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Poland": "Warsaw",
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


def invented_facts(wordings: slice) -> Iterator[tuple[str, str]]:
    for island, (capital, export) in ISLANDS.items():
        for question in ABOUT_THE_CAPITAL[wordings]:
            yield question.format(island), f"The capital of {island} is {capital}."
        for question in ABOUT_THE_EXPORT[wordings]:
            yield question.format(island), f"The chief export of {island} is {export}."


def known_facts() -> Iterator[tuple[str, str]]:
    for country, capital in COUNTRIES.items():
        yield ABOUT_THE_CAPITAL[0].format(country), f"The capital of {country} is {capital}."


def write(path: Path, pairs: Iterable[tuple[str, str]]) -> None:
    lines = (json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in pairs)
    path.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
    write(folder / "facts.jsonl", [*invented_facts(slice(0, 4)), *known_facts()])
    write(folder / "held_out.jsonl", invented_facts(slice(4, 5)))
