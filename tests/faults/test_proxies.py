import asyncio
import socket

import pytest

from broker.amqp import connection
from sandbox.relay import Relay
from tests.support import until


async def test_a_proxy_with_no_rabbitmq_behind_it_is_an_outage_and_no_fault(monkeypatch):
    real = asyncio.open_connection

    async def late(*args, **kwargs):
        """Return only once the proxy has closed the connection, as can happen on a busy machine."""
        reader, writer = await real(*args, **kwargs)
        with proxy.accept()[0]:
            pass
        await reader.read()
        return reader, writer

    monkeypatch.setattr(asyncio, "open_connection", late)
    with socket.create_server(("127.0.0.1", 0)) as proxy, pytest.raises(connection.FAULTS):
        async with connection.connect(f"amqp://127.0.0.1:{proxy.getsockname()[1]}/", "test"):
            pass


async def test_a_connection_lost_between_two_channels_is_an_outage_and_no_fault(servers):
    with Relay(servers.box.rabbitmq.port) as relay, pytest.raises(connection.FAULTS):
        async with connection.connect(relay.through(servers.amqp_url), "test") as amqp:
            inner = amqp.transport.connection
            relay.cut()
            await until(lambda: inner.is_closed, "the loss to be noticed")
            await amqp.channel()
