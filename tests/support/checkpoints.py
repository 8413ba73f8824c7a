"""The tiny talker in transformers' layout."""

import json

import ml_dtypes
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from support import talker

_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers"}
_NAMES |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
_NAMES |= {f"attn_{p}": f"self_attn.{p}_proj" for p in "qkv"} | {f"attn_{p}_norm": f"self_attn.{p}_norm" for p in "qk"}
_NAMES |= {f"ffn_{p}": f"mlp.{p}_proj" for p in ("gate", "up", "down")}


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
