"""A model's nearest words, searched in its quantized table by Numba: `python examples/numba_search.py FILE.gguf WORD`.

The same serves any store of vectors that `qcandle.quantize` has made small. No float copy of it is ever made.
"""

import sys

import numba
import numpy as np

import qcandle


@numba.njit(cache=True, parallel=True)
def lengths(table: qcandle.QTensor) -> np.ndarray:
    out = np.empty(table.shape[0], np.float32)
    for row in numba.prange(table.shape[0]):
        vector = np.empty(table.shape[1], np.float32)
        table.dequantize_row(row, vector)
        out[row] = np.sqrt(table.dot(row, vector))
    return out


@numba.njit(cache=True, parallel=True)
def cosines(table: qcandle.QTensor, lengths: np.ndarray, query: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Rows that are no candidates are not even read, which a matrix product could not do."""
    out = np.empty(len(candidates), np.float32)
    for index in numba.prange(len(candidates)):
        out[index] = table.dot(candidates[index], query) / lengths[candidates[index]]
    return out


path, word = sys.argv[1:]
tokenizer = qcandle.Tokenizer.from_file(path)
table = qcandle.open(path).tensors["token_embd.weight"]

query = table[tokenizer.encode(word, add_special=False)].dequantize().mean(axis=0)
words = np.array([token for token in range(len(tokenizer)) if tokenizer.decode([token]).strip().isalpha()])
scores = cosines(table, lengths(table), query / np.linalg.norm(query), words)
for index in np.argsort(-scores)[:8]:
    print(f"{scores[index]:.3f} {tokenizer.decode([words[index]])!r}")
