from contextlib import AsyncExitStack

import pytest

from broker.database import schema
from broker.database.engine import open_database


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, servers, tmp_path):
    """Of an empty database."""
    return f"sqlite:///{tmp_path}/broker.db" if request.param == "sqlite" else servers.new_postgres_url()


@pytest.fixture
async def opened():
    """Opens databases, and closes them after the test."""
    async with AsyncExitStack() as stack:

        def open_one(url):
            stack.push_async_callback((database := open_database(url)).close)
            return database

        yield open_one


@pytest.fixture
async def database(url, opened):
    await (database := opened(url)).write(schema.migrate)
    return database
