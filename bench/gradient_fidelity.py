"""How far an adapter's gradients on the `cpu` device are from the exact ones of `numba`, as TSV.

    python bench/gradient_fidelity.py smol-F16.gguf smol-Q4_K_M.gguf

An error is the length of the difference over that of the exact gradient, for all tensors as one, and for the worst.
"""

import argparse
from pathlib import Path

import numpy as np
from training_engines import prose

import qcandle
from qcandle.backends.cpu import machine


def relative_error(found: np.ndarray, exact: np.ndarray) -> float:
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def compare(model: Path, batch: int, length: int) -> tuple[float, float, float]:
    """The whole error, the worst tensor's, and the cosine."""
    fast = qcandle.Trainer(model)
    plain = qcandle.Trainer(model, device="numba")
    random = np.random.default_rng(0)
    for name, values in fast.parameters.items():
        if name.endswith(".lora_b"):  # while it is zero, the other factor has no gradient
            values[...] = random.normal(0, 0.01, values.shape)
    plain.parameters = fast.parameters

    ids = fast.tokenizer.encode(prose())[: batch * (length + 1)]
    examples = np.reshape(ids, (batch, length + 1)).tolist()
    _, found = fast.gradients(examples)
    _, exact = plain.gradients(examples)

    worst = max(relative_error(found[name], exact[name]) for name in exact)
    ours, theirs = (np.concatenate([side[name].ravel() for name in exact], dtype=float) for side in (found, exact))
    return relative_error(ours, theirs), worst, ours @ theirs / (np.linalg.norm(ours) * np.linalg.norm(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    given = parser.parse_args()

    print("model", "error", "worst", "cosine", "cpu", sep="\t")
    for model in given.models:
        error, worst, cosine = compare(model, given.batch, given.length)
        print(model.stem, f"{error:.2g}", f"{worst:.2g}", f"{cosine:.4f}", machine.describe(), sep="\t", flush=True)


if __name__ == "__main__":
    main()
