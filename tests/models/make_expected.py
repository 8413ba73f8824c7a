"""Remake expected.npz: llama.cpp's logits for the tiny models. Needs llama-cpp-python.

PYTHONPATH=tests python tests/models/make_expected.py
"""

import tempfile
from pathlib import Path

import llama_cpp
import numpy as np
from support import tiny, variants


def llama_cpp_logits(path, ids):
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = 4096 if len(ids) <= 4096 else 16384
    settings.flash_attn_type, settings.type_k, settings.type_v = 0, llama_cpp.GGML_TYPE_F32, llama_cpp.GGML_TYPE_F32
    context, batch = llama_cpp.llama_init_from_model(model, settings), llama_cpp.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for position, token in enumerate(ids):
        batch.token[position], batch.pos[position], batch.logits[position] = token, position, True
        batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
    assert llama_cpp.llama_decode(context, batch) == 0
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(ids), tiny.VOCABULARY)).copy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: tiny.write(Path(folder, name), *tiny.contents(name)) for name in variants.VARIANTS}
        logits = {
            name: llama_cpp_logits(path, tiny.token_ids(name))[tiny.kept_positions(name)]
            for name, path in paths.items()
        }
        logits["llama4-past-a-chunk"] = llama_cpp_logits(paths["llama4"], tiny.token_ids("llama4") * 28)[8180::10]
    np.savez(Path(__file__).with_name("expected.npz"), **logits)
