"""The client's transport over RabbitMQ."""

from collections.abc import Mapping

from broker.amqp.topology import Names
from broker.client.amqp.connection import Connection
from broker.client.amqp.feed import AmqpFeed
from broker.client.amqp.requester import Requester
from broker.messages.replies import Reply


class AmqpTransport:
    def __init__(self, url: str, namespace: str, tenant: str, timeout: float) -> None:
        self._connection = Connection(url, Names(namespace), tenant)
        self._requester = Requester(self._connection, timeout)
        self._timeout = timeout

    async def open(self) -> None:
        await self._connection.open()

    async def close(self) -> None:
        await self._connection.close()

    async def request(self, kind: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        return await self._requester.send(kind, body, headers)

    def feed(self) -> AmqpFeed:
        return AmqpFeed(self._connection, self._timeout)
