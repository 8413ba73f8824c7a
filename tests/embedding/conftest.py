from functools import cache

import pytest
from support import encoders, tiny

import qcandle


@pytest.fixture(scope="session")
def path_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")

    @cache
    def path_of(variant, matrices="F32"):
        return tiny.write(folder / f"{variant}-{matrices}.gguf", *encoders.contents(variant), matrices=matrices)

    return path_of


@pytest.fixture(scope="session")
def loaded(path_of):
    return cache(lambda variant, matrices="F32", device="cpu": qcandle.load(path_of(variant, matrices), device=device))
