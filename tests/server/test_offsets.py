"""`text_offset`"""

import pytest
from support import talker, tiny
from support.serving import serving

from qcandle import Tokenizer
from qcandle.server.offsets import Offsets


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    contents = talker.contents(vocabulary=talker.sentence_piece_keys())
    with serving(tiny.write(tmp_path_factory.mktemp("pieces") / "model.gguf", *contents, matrices="Q8_0")) as running:
        yield running


@pytest.mark.parametrize(
    ("prompt", "text", "offsets"),
    [
        ("hello é hello", "hello é hellooo", [0, 0, 5, 6, 6, 7, 13, 14]),
        ("hello</s>hello", "hello</s>hellooo", [0, 0, 5, 9, 14, 15]),
        ("<s>hello", "<s>hellooo", [0, 3, 8, 9]),
        ([1, 268, 2, 3 + 0xC3, 3 + 0xA9, 268], "helloé hellooo", [0, 0, 5, 5, 5, 6, 12, 13]),
    ],
)
def test_offsets_point_into_the_text(server, prompt, text, offsets):
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {263: 100}}
    (choice,) = server.ask("/v1/completions", body)[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)


def test_a_character_that_is_cut_short_still_takes_a_place():
    offsets = Offsets(Tokenizer(talker.byte_pair_keys()))
    assert list(map(offsets.add, b"\xe2\x82\xaca\xe2b\x82c")) == [0, 0, 0, 1, 2, 3, 4, 5]
