"""Embed 1,000 sentences with qcandle, llama.cpp and PyTorch, in alternating rounds. Tokenizing is included.

    python bench/embedding.py sentence-transformers/all-MiniLM-L6-v2 --threads 2

qcandle has its default precision, and PyTorch float32. llama.cpp gets the fastest of Q8_0, F16 and several settings.
The model must be one that pools by the mean.
"""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import llama_peer  # noqa: F401  (it starts llama.cpp, quietly)
import numpy as np
import torch
import transformers

import qcandle
from qcandle.convert.sources import resolve
from qcandle.integers import round_up
from qcandle.progress import silent

Embed = Callable[[list[str]], np.ndarray]
TORCH_BATCH = 32  # sentence-transformers' default
LLAMA_BATCHES = 128, 256, 512  # tokens. Its attention spans the whole batch, so the largest is not the best.
LLAMA_TEXTS = 64


def sentences(count: int) -> list[str]:
    """English prose that every Python has: its own language reference."""
    prose = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][^.=*+|<>]{20,300}\.(?= )", prose)
    return list(dict.fromkeys(found))[:count]


def with_torch(name: str) -> Embed:
    """As sentence-transformers does it: sorted by length, in padded batches."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort([-len(text) for text in texts])
        sums = []
        for start in range(0, len(texts), TORCH_BATCH):
            batch = tokenizer([texts[i] for i in order[start : start + TORCH_BATCH]], padding=True, return_tensors="pt")
            sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()[np.argsort(order)]

    return embed


class WithLlamaCpp:
    """As its own embedding example does it: each batch is filled with whole texts."""

    def __init__(self, path: Path, tokens: int, flash_attention: bool, *, threads: int, longest: int) -> None:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = round_up(max(tokens, longest), LLAMA_TEXTS)
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_seq_max = LLAMA_TEXTS
        settings.embeddings = settings.kv_unified = True
        settings.flash_attn_type = int(flash_attention)
        self.name = f"{path.name}, batches of {tokens} tokens, flash attention {'on' if flash_attention else 'off'}"
        self._tokens = tokens
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_model_get_vocab(model)
        self._width = llama_cpp.llama_model_n_embd(model)
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)
        self._ids = (llama_cpp.llama_token * settings.n_batch)()

    def _encode(self, text: str) -> list[int]:
        raw = text.encode()
        return self._ids[: llama_cpp.llama_tokenize(self._vocabulary, raw, len(raw), self._ids, len(self._ids), 1, 0)]

    def _read(self, texts: list[list[int]]) -> list[np.ndarray]:
        batch = self._batch
        tokens, positions, counts, owners, wanted = batch.token, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits
        row = 0
        for text, ids in enumerate(texts):
            for position, token in enumerate(ids):
                tokens[row], positions[row], counts[row], owners[row][0], wanted[row] = token, position, 1, text, True
                row += 1
        batch.n_tokens = row
        if memory := llama_cpp.llama_get_memory(self._context):
            llama_cpp.llama_memory_clear(memory, False)
        if status := llama_cpp.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode failed with {status}")
        pooled = (llama_cpp.llama_get_embeddings_seq(self._context, text) for text in range(len(texts)))
        return [np.ctypeslib.as_array(vector, (self._width,)).copy() for vector in pooled]

    def __call__(self, texts: list[str]) -> np.ndarray:
        vectors, waiting = [], []
        for ids in map(self._encode, texts):
            if waiting and (sum(map(len, waiting)) + len(ids) > self._tokens or len(waiting) == LLAMA_TEXTS):
                vectors += self._read(waiting)
                waiting = []
            waiting.append(ids)
        vectors += self._read(waiting)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def seconds(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.1)  # for the last engine's threads to stop spinning
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the hub's name for a model in safetensors")
    parser.add_argument("--texts", type=Path, help="a file with a text on each line, in place of the sentences")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    os.environ["RAYON_NUM_THREADS"] = str(given.threads)

    texts = given.texts.read_text(encoding="utf-8").splitlines() if given.texts else sentences(1000)
    ours = qcandle.load(given.model, threads=given.threads)
    lengths = [len(ours.tokenizer.encode(text)) for text in texts]
    paths = [resolve(f"{given.model}:{recipe}", silent, given.threads) for recipe in ("Q8_0", "F16")]
    settings = product(paths, LLAMA_BATCHES, (True, False))
    candidates = (WithLlamaCpp(*each, threads=given.threads, longest=max(lengths)) for each in settings)
    peer = min(candidates, key=lambda embed: min(seconds(embed, texts[::25]) for _ in range(2)))
    engines = {"qcandle": ours.embed, "llama.cpp": peer, "PyTorch": with_torch(given.model)}

    vectors = {name: embed(texts[::8]) for name, embed in engines.items()}  # which also warms each up
    rounds = [{name: seconds(embed, texts) for name, embed in engines.items()} for _ in range(given.rounds)]
    print(f"{len(texts)} texts, {sum(lengths)} tokens, {given.threads} threads; llama.cpp with {peer.name}")
    print(f"{'':10} {'seconds':>8} {'texts/s':>8} {'ratio':>6} {'its spread':>13} {'least cosine to PyTorch':>24}")
    for name in engines:
        taken = statistics.median(times[name] for times in rounds)
        ratios = [times[name] / times["qcandle"] for times in rounds]
        cosine = np.sum(vectors[name] * vectors["PyTorch"], axis=1).min()
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        ratio = statistics.median(ratios)
        print(f"{name:10} {taken:8.3f} {len(texts) / taken:8.0f} {ratio:6.2f} {spread:>13} {cosine:24.5f}")


if __name__ == "__main__":
    main()
