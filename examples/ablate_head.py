"""Silence each head of the first layer in turn, and see what it costs: `python examples/ablate_head.py FILE.gguf`."""

import sys

import numpy as np

import qcandle

PROMPT = "The capital of France is"
ANSWER = " Paris"
NAME = "blk.0.attn_output.weight"

with qcandle.open(sys.argv[1]) as file:
    heads = file.metadata[f"{file.metadata['general.architecture']}.attention.head_count"]
    weights = file.tensors[NAME].dequantize()


def logprob(projection: np.ndarray) -> float:
    with qcandle.load(sys.argv[1], tensors={NAME: projection}) as model:  # nothing is written
        return model.score(PROMPT, [ANSWER])[0].logprob


whole = logprob(weights)
for head, columns in enumerate(np.split(np.arange(weights.shape[1]), heads)):
    ablated = weights.copy()
    ablated[:, columns] = 0
    print(f"head {head}: {logprob(ablated) - whole:+.3f}")
