import pytest

from tests.episodes import save_calling_model


@pytest.fixture(scope="session")
def calling_model(tmp_path_factory):
    return save_calling_model(tmp_path_factory.mktemp("calling"))
