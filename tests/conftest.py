import pytest

from tests.support import models


@pytest.fixture(autouse=True)
def close_opened_models():
    """A file left to the garbage collector would raise its ResourceWarning in some later test."""
    with models.OPENED:
        yield
