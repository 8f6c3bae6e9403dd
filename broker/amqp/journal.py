"""The journal: a stream in RabbitMQ that holds a copy of each change of state that was announced.

It is bound to the events exchange, so one confirm covers the subscribers' copies and this one. A database
that has been restored learns from it exactly what subscribers have been told.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, cast

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage
from pamqp.common import FieldTable

from broker.amqp.connection import BLOCKED, TIMEOUT, is_blocked
from broker.amqp.topology import Names

PAGE = 500
# The header of a job's first event that describes its request.
REQUEST = "hpc-request"
# These are fixed for the stream's life. The limit on bytes keeps it from filling RabbitMQ's disk.
_ARGUMENTS: FieldTable = {
    "x-queue-type": "stream",
    "x-max-age": "30D",
    "x-max-length-bytes": 1_000_000_000,
    "x-stream-max-segment-size-bytes": 20_000_000,
}


class Marker(NamedTuple):
    """A message that we append to the stream, to give a position in it a name.

    If its offset no longer holds its token, the stream has been truncated or replaced.
    """

    offset: int
    token: str


class Entry(NamedTuple):
    key: str
    request: str | None
    body: bytes


def name(names: Names) -> str:
    return f"{names.namespace}.journal"


async def declare(amqp: AbstractConnection, names: Names) -> None:
    async with amqp.channel() as channel:
        await channel.declare_exchange(names.events, aio_pika.ExchangeType.TOPIC, durable=True)
        stream = await channel.declare_queue(name(names), durable=True, arguments=_ARGUMENTS)
        for key in ("*.job.#", "*.task.#"):
            await stream.bind(names.events, key)


async def delete(amqp: AbstractConnection, names: Names) -> None:
    async with amqp.channel() as channel:
        await channel.queue_delete(name(names))


@asynccontextmanager
async def _in_time(amqp: AbstractConnection, names: Names) -> AsyncIterator[None]:
    """During an alarm, RabbitMQ never answers on a connection that has published."""
    try:
        async with asyncio.timeout(TIMEOUT):
            yield
    except TimeoutError:
        raise ConnectionError(
            BLOCKED if await is_blocked(amqp) else f"{name(names)} does not answer"
        ) from None


class _Reader:
    def __init__(self, amqp: AbstractConnection, names: Names, channel: AbstractChannel) -> None:
        self._amqp, self._names, self.channel = amqp, names, channel
        self.delivered: asyncio.Queue[AbstractIncomingMessage] = asyncio.Queue()

    async def next(self) -> AbstractIncomingMessage:
        async with _in_time(self._amqp, self._names):
            message = await self.delivered.get()
            if (message.delivery_tag or 0) % PAGE == 0:
                await message.ack(multiple=True)  # This only asks for more. A stream keeps what was read.
        return message


@asynccontextmanager
async def _reading(amqp: AbstractConnection, names: Names, start: int | str) -> AsyncIterator[_Reader]:
    async with _in_time(amqp, names):
        channel = await amqp.channel()
    try:
        reader = _Reader(amqp, names, channel)
        async with _in_time(amqp, names):
            await channel.set_qos(prefetch_count=2 * PAGE)
            stream = await channel.get_queue(name(names), ensure=False)
            await stream.consume(reader.delivered.put, arguments={"x-stream-offset": start})
        yield reader
    finally:
        # On a blocked connection, the channel ends when the caller drops the connection.
        if not await is_blocked(amqp):
            async with _in_time(amqp, names):
                await channel.close()


def _offset(message: AbstractIncomingMessage) -> int:
    return cast(int, message.headers["x-stream-offset"])


async def mark(amqp: AbstractConnection, names: Names) -> Marker:
    """Append a marker. AMQP has no other way to tell where a stream ends."""
    token = secrets.token_hex(8)
    async with _reading(amqp, names, "next") as reader:
        marker = aio_pika.Message(b"", message_id=token, delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
        async with _in_time(amqp, names):
            await reader.channel.default_exchange.publish(marker, name(names))
        while (message := await reader.next()).message_id != token:
            pass
        return Marker(_offset(message), token)


async def holds(amqp: AbstractConnection, names: Names, marker: Marker, end: Marker) -> bool:
    """Whether the stream still reaches back to this marker."""
    if marker.offset > end.offset:
        return False
    async with _reading(amqp, names, marker.offset) as reader:
        return (await reader.next()).message_id == marker.token


async def read(
    amqp: AbstractConnection, names: Names, start: int, end: Marker
) -> AsyncGenerator[list[Entry]]:
    """Pages of the events from that offset, or from the oldest that is left, up to the marker."""
    page: list[Entry] = []
    async with _reading(amqp, names, start) as reader:
        while _offset(message := await reader.next()) < end.offset:
            if message.body and message.message_id:
                request = cast(str | None, message.headers.get(REQUEST))
                page.append(Entry(message.message_id, request, message.body))
            if len(page) == PAGE:
                yield page
                page = []
    if page:
        yield page
