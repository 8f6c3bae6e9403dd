"""Unit tests use no server, except to make the recordings that they replay."""

import os

import pytest

from sandbox.server import Server


def _refuse(*_, **__):
    pytest.fail("a test that needs a server belongs in tests/integration or tests/faults")


@pytest.fixture(scope="session")
def box():
    _refuse()


@pytest.fixture(scope="module", autouse=True)
def _no_servers():
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("RECORD"):
            patch.setattr(Server, "__init__", _refuse)
        yield
