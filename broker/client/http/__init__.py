"""The client's transport over the HTTP API."""

import asyncio
from collections.abc import Callable, Mapping

import msgspec

from broker.client.http.connection import Connection, Token
from broker.client.http.feed import HttpFeed
from broker.client.http.submits import Submits
from broker.messages.http import Identity
from broker.messages.replies import Reply

_REPLIES = msgspec.json.Decoder(Reply)


class HttpTransport:
    def __init__(
        self,
        url: str,
        token: Token,
        tenant: str | None,
        timeout: float,
        on_identity: Callable[[Identity], None],
    ) -> None:
        self._connection = Connection(url, token, tenant, timeout)
        self._submits = Submits(self._connection)
        self._on_identity = on_identity
        self._feeds: set[HttpFeed] = set()

    async def open(self) -> None:
        self._on_identity(await self._connection.open())

    async def close(self) -> None:
        await asyncio.gather(*(feed.close() for feed in list(self._feeds)))
        await self._connection.close()

    async def request(self, kind: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        if kind == "submit":
            return await self._submits.send(body, headers)
        reply: Reply = await self._connection.post("requests", body, headers, _REPLIES)
        return reply

    def feed(self) -> HttpFeed:
        feed = HttpFeed(self._connection, self._feeds.discard)
        self._feeds.add(feed)
        return feed
