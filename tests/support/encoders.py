"""Tiny random encoders and rerankers, as llama.cpp's converter lays them out, and each in plain float64."""

import math
import string
import zlib

import numpy as np

from support import talker

WIDTH, HIDDEN, HEADS, SIZE, LAYERS = 96, 128, 6, 16, 2
CONTEXT_LENGTH = 200
CLS, SEP = 2, 3
WINDOW = 10
TEMPLATE = "<|im_start|>Does the document answer this question? {query}\nIt says: {document}<|im_end|>\n<think>"
VARIANTS = {  # the architecture, and its pooling
    "bert": ("bert", 1),
    "cross-encoder": ("bert", None),
    "roberta cross-encoder": ("bert", None),  # with one type of token
    "nomic-bert": ("nomic-bert", 2),
    "jina-bert-v3": ("jina-bert-v3", 1),
    "modern-bert": ("modern-bert", 2),
    "eurobert": ("eurobert", 3),
    "gemma-embedding": ("gemma-embedding", 1),
    "qwen3 embedder": ("qwen3", 3),
    "qwen3 reranker": ("qwen3", 4),
}


def _word_piece_keys():
    """A letter is a token."""
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"▁{letter}" for letter in letters), *letters]
    keys = {"model": "bert", "tokens": tokens, "token_type": [3] * 4 + [1] * 52, "token_type_count": 2}
    keys |= {"unknown_token_id": 1, "bos_token_id": CLS, "seperator_token_id": SEP}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _bert(variant):
    keys = {"attention.layer_norm_epsilon": 1e-12, "attention.causal": False}
    types = (WIDTH,) if variant.startswith("roberta") else (2, WIDTH)  # llama.cpp writes one row as a vector
    shapes = {"token_types.weight": types, "token_embd_norm.weight": (WIDTH,), "token_embd_norm.bias": (WIDTH,)}
    layer = {"attn_output_norm": (WIDTH,), "layer_output_norm": (WIDTH,)}
    matrices = {"attn_output": (WIDTH, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    if variant == "nomic-bert":
        keys["rope.freq_base"] = 1000.0
        biased = list(layer)
        layer |= matrices | {"attn_qkv": (3 * WIDTH, WIDTH), "ffn_gate": (HIDDEN, WIDTH)}
    else:
        if variant == "jina-bert-v3":
            keys["rope.freq_base"] = 1000.0
        else:
            shapes["position_embd.weight"] = CONTEXT_LENGTH, WIDTH
        layer |= matrices | {f"attn_{part}": (WIDTH, WIDTH) for part in "qkv"}
        biased = list(layer)
    if variant.endswith("cross-encoder"):
        head = (WIDTH,) if variant.startswith("roberta") else (1, WIDTH)
        shapes |= {
            "cls.weight": (WIDTH, WIDTH),
            "cls.bias": (WIDTH,),
            "cls.output.weight": head,
            "cls.output.bias": (1,),
        }
    each = {f"{name}.weight": shape for name, shape in layer.items()} | {
        f"{name}.bias": layer[name][:1] for name in biased
    }
    return keys, shapes, each


def _modern_bert():
    keys = {"attention.layer_norm_epsilon": 1e-12, "rope.freq_base": 5000.0, "rope.freq_base_swa": 50.0}
    keys |= {"attention.causal": False, "attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 3}
    shapes = {f"{name}_norm.weight": (WIDTH,) for name in ("token_embd", "output", "blk.1.attn")}
    layer = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH), "ffn_norm": (WIDTH,)}
    layer |= {"ffn_up": (2 * HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    return keys, shapes, {f"{name}.weight": shape for name, shape in layer.items()}


def _decoder(variant):
    keys = {"attention.layer_norm_rms_epsilon": 1e-6, "attention.head_count_kv": 2, "rope.freq_base": 5000.0}
    shapes = {"output_norm.weight": (WIDTH,)}
    layer = {"attn_q": (WIDTH, WIDTH), "attn_k": (2 * SIZE, WIDTH), "attn_v": (2 * SIZE, WIDTH)}
    layer |= {"attn_output": (WIDTH, WIDTH), "attn_q_norm": (SIZE,), "attn_k_norm": (SIZE,)}
    layer |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    layer |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    if variant == "gemma-embedding":
        keys |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": 50.0}
        keys |= {
            "dense_2_feat_in": WIDTH,
            "dense_2_feat_out": HIDDEN,
            "dense_3_feat_in": HIDDEN,
            "dense_3_feat_out": WIDTH,
        }
        layer |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
        shapes |= {"dense_2.weight": (HIDDEN, WIDTH), "dense_3.weight": (WIDTH, HIDDEN)}
    if variant == "eurobert":
        keys["attention.causal"] = False
        del layer["attn_q_norm"], layer["attn_k_norm"]
    if variant == "qwen3 reranker":
        keys["classifier.output_labels"] = ["yes", "no"]
        shapes["cls.output.weight"] = 2, WIDTH
    return keys, shapes, {f"{name}.weight": shape for name, shape in layer.items()}


def _random(name, shape):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith("norm.weight"):
        return random.uniform(0.7, 1.3, shape)
    is_table = name.startswith(("token_", "position_"))
    return random.normal(0, 0.3 if is_table or name.endswith("bias") else shape[-1] ** -0.5, shape)


def contents(variant):
    """(metadata, tensors)"""
    architecture, pooling = VARIANTS[variant]
    if "bert" in architecture and variant != "eurobert":
        keys, shapes, each = _modern_bert() if variant == "modern-bert" else _bert(variant)
        vocabulary = _word_piece_keys()
        if variant.startswith("roberta"):
            vocabulary["tokenizer.ggml.token_type_count"] = 1
    else:
        keys, shapes, each = _decoder(variant)
        vocabulary = talker.byte_pair_keys() | {"tokenizer.ggml.add_eos_token": pooling != 4}
        vocabulary |= {"tokenizer.chat_template.rerank": TEMPLATE} if pooling == 4 else {}
    keys |= {"block_count": LAYERS, "embedding_length": WIDTH, "feed_forward_length": HIDDEN}
    keys |= {"context_length": CONTEXT_LENGTH, "attention.head_count": HEADS}
    keys |= {"pooling_type": pooling} if pooling else {}
    shapes["token_embd.weight"] = len(vocabulary["tokenizer.ggml.tokens"]), WIDTH
    shapes |= {f"blk.{index}.{name}": shape for index in range(LAYERS) for name, shape in each.items()}
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata | vocabulary, {name: _random(name, shape).astype("f4") for name, shape in shapes.items()}


def attention(q, k, v, is_seen):
    """(tokens, heads, size) each. `is_seen` is (queries, keys)."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.where(is_seen, np.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(len(q), -1)


def _rotated(x, base):
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * base ** (-np.arange(0, SIZE, 2) / SIZE))
    pairs = (x[..., : SIZE // 2] + 1j * x[..., SIZE // 2 :]) * turns
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def _silu(x):
    return x / (1 + np.exp(-x))


def _gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


class Reference:
    def __init__(self, variant, tensors):
        self._variant = variant
        self._tensors = {name: np.asarray(tensor, np.float64) for name, tensor in tensors.items()}

    def linear(self, name, x):
        return x @ np.atleast_2d(self._tensors[f"{name}.weight"]).T + self._tensors.get(f"{name}.bias", 0)

    def _norm(self, name, x):
        weight = self._tensors[f"{name}.weight"]
        if "token_embd_norm.weight" not in self._tensors:
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
        centred = x - x.mean(-1, keepdims=True)
        return centred / x.std(-1, keepdims=True) * weight + self._tensors.get(f"{name}.bias", 0)

    def _bert(self, x, second_text):
        types = np.atleast_2d(self._tensors["token_types.weight"])
        x = x + np.array([types[0 if position < second_text else -1] for position in range(len(x))])
        is_nomic = self._variant == "nomic-bert"
        positions = self._tensors.get("position_embd.weight")
        x = self._norm("token_embd_norm", x if positions is None else x + positions[: len(x)])
        for at in (f"blk.{index}." for index in range(LAYERS)):
            if is_nomic:
                q, k, v = np.split(self.linear(at + "attn_qkv", x).reshape(len(x), -1, SIZE), 3, axis=1)
            else:
                q, k, v = (self.linear(f"{at}attn_{part}", x).reshape(len(x), -1, SIZE) for part in "qkv")
            if positions is None:
                q, k = _rotated(q, 1000), _rotated(k, 1000)
            x = self._norm(at + "attn_output_norm", x + self.linear(at + "attn_output", attention(q, k, v, True)))
            up = self.linear(at + "ffn_up", x)
            hidden = up * _silu(self.linear(at + "ffn_gate", x)) if is_nomic else _gelu(up)
            x = self._norm(at + "layer_output_norm", x + self.linear(at + "ffn_down", hidden))
        return x

    def _modern_bert(self, x):
        is_near = abs(np.arange(len(x))[:, None] - np.arange(len(x))) <= WINDOW // 2
        x = self._norm("token_embd_norm", x)
        for at, base, is_seen in [("blk.0.", 5000, True), ("blk.1.", 50, is_near)]:
            y = x if at == "blk.0." else self._norm(at + "attn_norm", x)
            q, k, v = np.split(self.linear(at + "attn_qkv", y).reshape(len(x), -1, SIZE), 3, axis=1)
            x = x + self.linear(at + "attn_output", attention(_rotated(q, base), _rotated(k, base), v, is_seen))
            gate, up = np.split(self.linear(at + "ffn_up", self._norm(at + "ffn_norm", x)), 2, axis=1)
            x = x + self.linear(at + "ffn_down", _gelu(gate) * up)
        return self._norm("output_norm", x)

    def _decoder(self, x):
        is_gemma = self._variant == "gemma-embedding"
        behind = np.arange(len(x))[:, None] - np.arange(len(x))
        x = x * WIDTH**0.5 if is_gemma else x
        for index, at in enumerate(f"blk.{index}." for index in range(LAYERS)):
            is_local = is_gemma and index == 0
            y = self._norm(at + "attn_norm", x)
            q, k, v = (self.linear(f"{at}attn_{part}", y).reshape(len(x), -1, SIZE) for part in "qkv")
            if self._variant != "eurobert":
                q, k = self._norm(at + "attn_q_norm", q), self._norm(at + "attn_k_norm", k)
            q, k = (_rotated(part, 50 if is_local else 5000) for part in (q, k))
            is_seen = abs(behind) <= WINDOW // 2 if is_local else ("qwen3" not in self._variant) | (behind >= 0)
            y = self.linear(at + "attn_output", attention(q, k, v, is_seen))
            x = x + (self._norm(at + "post_attention_norm", y) if is_gemma else y)
            y = self._norm(at + "ffn_norm", x)
            gate = self.linear(at + "ffn_gate", y)
            gelu = gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
            y = self.linear(at + "ffn_down", (gelu if is_gemma else _silu(gate)) * self.linear(at + "ffn_up", y))
            x = x + (self._norm(at + "post_ffw_norm", y) if is_gemma else y)
        return self._norm("output_norm", x)

    def states(self, ids, second_text=math.inf):
        x = self._tensors["token_embd.weight"][ids]
        if self._variant == "modern-bert":
            return self._modern_bert(x)
        return self._bert(x, second_text) if "token_types.weight" in self._tensors else self._decoder(x)

    def vector(self, states, pooling):
        pooled = {"mean": states.mean(axis=0), "cls": states[0], "last": states[-1]}[pooling]
        return self.linear("dense_3", self.linear("dense_2", pooled)) if "dense_2.weight" in self._tensors else pooled
