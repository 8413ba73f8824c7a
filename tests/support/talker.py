"""A tiny random Llama with a real tokenizer and chat template."""

from gguf.vocab import bytes_to_unicode

from support import tiny

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if mood is defined %}[{{ mood }}]{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
START, END, THINK = 260, 261, 262
CONTEXT_LENGTH = 700


def byte_pair_keys():
    merges = ["h e", "l l", "he ll", "Ġ w"]
    letters = [letter for _, letter in sorted(bytes_to_unicode().items())]
    tokens = [*letters, *(merge.replace(" ", "") for merge in merges), "<|im_start|>", "<|im_end|>", "<think>"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": merges, "token_type": [1] * 260 + [3, 3, 4]}
    return {
        f"tokenizer.ggml.{key}": value for key, value in (keys | {"bos_token_id": START, "eos_token_id": END}).items()
    }


def sentence_piece_keys():
    pieces = ["▁", "h", "e", "l", "o", "he", "ll", "▁he", "▁hell", "▁hello"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces)}
    keys["scores"] = [-float(token) for token in range(len(tokens))]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def contents(variant="llama", vocabulary=None):
    vocabulary = vocabulary or byte_pair_keys() | {"tokenizer.chat_template": TEMPLATE}
    size = len(vocabulary["tokenizer.ggml.tokens"])
    metadata, tensors = tiny.contents(
        variant, embedding_length=96, feed_forward_length=128, vocab_size=size, context_length=CONTEXT_LENGTH
    )
    return metadata | vocabulary, tensors
