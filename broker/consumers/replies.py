"""Sending replies in the background, so that requests are still taken while RabbitMQ takes no messages.

Under a memory or disk alarm RabbitMQ stops reading from publishers. Taking requests is what ends the alarm.
"""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

import structlog
from aio_pika.abc import AbstractConnection
from aiormq import Channel
from pamqp.commands import Basic

from broker import metrics
from broker.amqp import codec, connection
from broker.amqp.size_limit import SizeLimit
from broker.consumers.delivery import Delivery, short
from broker.consumers.direct_replies import DirectReplies
from broker.database.wakeups import Wakeup
from broker.messages.replies import Error
from broker.messages.states import Code

log = structlog.get_logger()

# RabbitMQ 4 takes 16 MiB by default. The same limit on every version keeps programs portable.
MAX_REPLY_BYTES = 15 * 1024**2
# Replies that wait for RabbitMQ are dropped beyond this many bytes. Any request can be sent again.
_MAX_WAITING_BYTES = 64 * 1024**2
# About what a waiting reply takes in memory besides its body.
_OVERHEAD = 500
# How long a request's acknowledgement waits for its reply to be written.
_WRITE_TIMEOUT = 1


class _Reply(NamedTuple):
    address: str
    body: bytes
    properties: Basic.Properties


def reply_properties(delivery: Delivery) -> Basic.Properties:
    return Basic.Properties(
        content_type=delivery.encoding,
        correlation_id=short(delivery.properties.correlation_id),
        delivery_mode=2,
    )


class Replies:
    def __init__(self, amqp: AbstractConnection, channel: Channel, direct: DirectReplies) -> None:
        self._amqp, self._channel, self._direct = amqp, channel, direct
        self._limit = SizeLimit(amqp)
        self._waiting: list[_Reply] = []
        self._waiting_written = asyncio.get_running_loop().create_future()
        self._bytes = 0
        self._wakeup = Wakeup()
        self._stalled = False

    async def send(self, deliveries: Iterable[Delivery]) -> None:
        """Return once the replies are written, or as soon as it is clear that RabbitMQ is not taking them."""
        for delivery in deliveries:
            if not delivery.reply_to:
                continue
            if self._bytes > _MAX_WAITING_BYTES:
                metrics.REPLIES_DROPPED.inc()
                continue
            body = codec.encode(delivery.reply, delivery.encoding)
            self._waiting.append(_Reply(delivery.reply_to, body, reply_properties(delivery)))
            self._bytes += len(body) + _OVERHEAD
        if self._waiting:
            self._wakeup.notify()
            if not self._stalled:
                written, _ = await asyncio.wait([self._waiting_written], timeout=_WRITE_TIMEOUT)
                if not written and not self._stalled:
                    self._stalled = True
                    if await connection.is_blocked(self._amqp):
                        log.warning("replies are held back", cause=connection.BLOCKED)

    async def run(self) -> None:
        while True:
            await self._wakeup.wait(None)
            batch, self._waiting = self._waiting, []
            written, self._waiting_written = self._waiting_written, asyncio.get_running_loop().create_future()
            for reply in batch:
                await self._write(reply, last=reply is batch[-1])
            self._bytes -= sum(len(reply.body) + _OVERHEAD for reply in batch)
            self._stalled = False
            written.set_result(None)

    async def _write(self, reply: _Reply, last: bool) -> None:
        address, body, properties = reply
        if len(body) > MAX_REPLY_BYTES:
            body = _too_large(properties, "the limit of 15 MiB")
        elif not await self._limit.allows(len(body)):
            body = _too_large(properties, f"RabbitMQ's `max_message_size` of {self._limit.bytes:,} bytes")
        if self._direct.is_new(address):
            await self._direct.send_first(address, body, properties)
        else:
            await self._channel.basic_publish(body, routing_key=address, properties=properties, wait=last)


def _too_large(properties: Basic.Properties, limit: str) -> bytes:
    message = f"the request was handled, but its reply would be over {limit}"
    return codec.encode(
        Error(code=Code.UNSUPPORTED, message=message), codec.encoding(properties.content_type)
    )
