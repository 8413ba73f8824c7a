"""Ollama's Gemma 3 files give what llama.cpp's conversions of the same weights do."""

import numpy as np
import pytest
from support import talker, tiny

import qcandle

IDS = tiny.token_ids("gemma3")[:40]
ONE_B = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 300.0, "final_logit_softcapping": 30.0}


@pytest.mark.parametrize(
    ("layers", "usual", "ollamas", "vision"),
    [
        (26, {"rope.freq_base": 5e5, "rope.freq_base_swa": 300.0, "rope.scaling.factor": 1.0}, ONE_B, []),
        (34, {}, {"mm.tokens_per_image": 256}, ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"]),
    ],
)
def test_logits(tmp_path, layers, usual, ollamas, vision):
    metadata, tensors = tiny.contents("gemma3", block_count=layers, **usual)
    metadata["gemma3.attention.layer_norm_rms_epsilon"] = 1e-6
    expected = qcandle.load(tiny.write(tmp_path / "usual", metadata, tensors)).context().feed(IDS)

    metadata = {key: value for key, value in metadata.items() if ".rope." not in key and "epsilon" not in key}
    metadata |= {f"gemma3.{key}": value for key, value in ollamas.items()}
    tensors |= dict.fromkeys(vision, np.ones((4, 4), np.float32))
    found = qcandle.load(tiny.write(tmp_path / "ollama", metadata, tensors)).context().feed(IDS)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_text_gets_no_space_before_it_and_chats_get_gemmas_turns():
    marks = {"general.architecture": "gemma3", "tokenizer.ggml.add_padding_token": False}
    tokenizer = qcandle.Tokenizer(talker.sentence_piece_keys() | marks)
    assert tokenizer.encode("he") == [1, 264]
    turns = {"system": "Be brief.", "user": "hi ", "assistant": "ho"}
    ids = tokenizer.encode_chat([{"role": role, "content": content} for role, content in turns.items()])
    assert tokenizer.decode(ids, special=True) == (
        "<s><start_of_turn>user\nBe brief.\n\nhi<end_of_turn>\n"
        "<start_of_turn>model\nho<end_of_turn>\n<start_of_turn>model\n"
    )
