import pytest
from support import formats
from support.replies import model_with
from support.scripted import scripted_server
from support.serving import KEY


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Its template opens a thought, and has arguments between tags."""
    with scripted_server(model_with(formats.TAGS, tmp_path_factory.mktemp("model")), api_key=KEY) as running:
        yield running
