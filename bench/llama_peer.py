"""llama.cpp, through llama-cpp-python's C bindings, with its default settings."""

from collections.abc import Callable
from pathlib import Path

import llama_cpp

_quiet = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_quiet, None)
llama_cpp.llama_backend_init()


class LlamaCpp:
    def __init__(self, path: Path, *, length: int, threads: int, texts: int = 1) -> None:
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._contexts = {}
        for flash_attention in (True, False):
            settings = llama_cpp.llama_context_default_params()
            settings.n_ctx = settings.n_batch = length
            settings.n_threads = settings.n_threads_batch = threads
            settings.n_seq_max = texts
            settings.flash_attn_type = int(flash_attention)
            self._contexts[flash_attention] = llama_cpp.llama_init_from_model(self._model, settings)

    def fresh_feed(self, *, flash_attention: bool) -> Callable[[list[int]], object]:
        context = self._contexts[flash_attention]
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)

        def feed(ids: list[int]) -> object:
            tokens = (llama_cpp.llama_token * len(ids))(*ids)
            if status := llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
                raise SystemExit(f"llama_decode failed with {status}")
            return llama_cpp.llama_get_logits_ith(context, -1)

        return feed

    def decode_together(self, ids: list[int], steps: int, *, flash_attention: bool) -> None:
        """Feed each of several empty texts its token, in one batch, that many times."""
        context = self._contexts[flash_attention]
        batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        batch.n_tokens = len(ids)
        for position in range(steps):
            for text, token in enumerate(ids):
                batch.token[text] = token
                batch.pos[text] = position
                batch.logits[text] = True
                batch.n_seq_id[text] = 1
                batch.seq_id[text][0] = text
            if status := llama_cpp.llama_decode(context, batch):
                raise SystemExit(f"llama_decode failed with {status}")
        llama_cpp.llama_batch_free(batch)

    def close(self) -> None:
        for context in self._contexts.values():
            llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(self._model)
