import pytest

from tests.model.fakes import fakes


@pytest.fixture
def log():
    with fakes() as entries:
        yield entries
