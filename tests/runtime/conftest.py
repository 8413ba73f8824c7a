from functools import cache

import pytest
from support import talker, tiny

import qcandle


@pytest.fixture(scope="session")
def talker_of(tmp_path_factory):
    """The path of a tiny model of that variant which has a tokenizer, and room for a long text."""

    @cache
    def path(variant):
        metadata, tensors = talker.contents(variant)
        metadata[f"{metadata['general.architecture']}.context_length"] = 16384
        return tiny.write(tmp_path_factory.mktemp("talkers") / "m.gguf", metadata, tensors, matrices="Q8_0")

    return path


@pytest.fixture(scope="session")
def model_of(talker_of):
    return cache(lambda variant, **settings: qcandle.load(talker_of(variant), **settings))
