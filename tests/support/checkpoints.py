"""Tiny models in transformers' layout: the talker, and random ones that transformers makes."""

import json

import ml_dtypes
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import qcandle
from qcandle.convert.folder import open_folder
from support import talker

_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers"}
_NAMES |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
_NAMES |= {f"attn_{p}": f"self_attn.{p}_proj" for p in "qkv"} | {f"attn_{p}_norm": f"self_attn.{p}_norm" for p in "qk"}
_NAMES |= {f"ffn_{p}": f"mlp.{p}_proj" for p in ("gate", "up", "down")}
_LETTERS = "abcdefghijklmnopqrstuvwxyzH"


def write_checkpoint(folder, variant="llama", **config):
    """Return the GGUF metadata and tensors that it should convert to."""
    metadata, tensors = talker.contents(variant)
    tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    published = {
        ".".join(_NAMES.get(part, part) for part in name.split(".")): tensor for name, tensor in tensors.items()
    }
    for name, tensor in published.items():
        if variant == "llama" and ("q_proj" in name or "k_proj" in name):  # even rows of a head, then odd ones
            published[name] = tensor[
                [head + row for head in range(0, len(tensor), 16) for row in (*range(0, 16, 2), *range(1, 16, 2))]
            ]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(published, folder / "model.safetensors")

    tokens, merges = (
        metadata["tokenizer.ggml.tokens"],
        [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]],
    )
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(tokens[:260])}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(tokens[260:262])
    tokenizer.add_tokens(tokens[262:])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 96,
        "intermediate_size": 128,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
    }
    sizes |= {"model_type": variant, "rms_norm_eps": 1e-5, "max_position_embeddings": talker.CONTEXT_LENGTH}
    sizes |= {"head_dim": 16, "vocab_size": len(tokens), "tie_word_embeddings": "output.weight" not in tensors}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": talker.TEMPLATE})
    )
    return metadata, {name: tensor.astype("f4") for name, tensor in tensors.items()}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *modules):
    """sentence-transformers' steps after the model, each as its class and its settings."""
    listing = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(modules, 1):
        listing.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        write_json(folder / f"{index}_{kind}/config.json", settings)
    write_json(folder / "modules.json", listing)


def write_random(folder, class_name, settings, **options):
    """Return the model. No weight keeps its start, since a norm of ones or a bias of zeros would hide a mistake."""
    torch = pytest.importorskip("torch")
    kind = getattr(pytest.importorskip("transformers"), class_name)
    write_checkpoint(folder)  # for its tokenizer
    (folder / "model.safetensors").unlink()
    torch.manual_seed(0)
    model = kind(kind.config_class(**json.loads(json.dumps(settings)))).eval().requires_grad_(False)
    for weight in model.state_dict().values():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    model.save_pretrained(folder, **options)
    return model


def converted(folder):
    """A GGUF file in the checkpoint's own precision."""
    file = open_folder(folder)
    return qcandle.save(folder / "m.gguf", file.tensors, file.metadata)[0]


def word_piece(**normalizing):
    """A tokenizer like BERT's."""
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = ["hello", "the", "low", "##er", "##ll", ",", *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({text: n for n, text in enumerate(specials + words)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizing)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def unigram():
    """A tokenizer like XLM-RoBERTa's."""
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = ["▁", "▁the", "ll", "▁low", "er", "▁he", "llo", ",", *_LETTERS]
    scored = [(text, 0.0) for text in specials] + [(text, -3 - rank / 7) for rank, text in enumerate(pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    around = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", around)
    tokenizer.add_special_tokens(specials)
    return tokenizer
