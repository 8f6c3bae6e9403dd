"""Opening a connection to RabbitMQ, and what can go wrong with one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import cast

import aio_pika
from aio_pika.abc import AbstractConnection
from aiormq import Channel
from aiormq.exceptions import (
    AMQPError,
    AuthenticationError,
    ChannelInvalidStateError,
    InvalidFrameError,
    ProbableAuthenticationError,
)
from yarl import URL

# What an operation raises when RabbitMQ or the way to it is gone. TimeoutError is an OSError.
FAULTS = (AMQPError, ChannelInvalidStateError, OSError)

# A silent peer is noticed after about three of these.
HEARTBEAT = 10
TIMEOUT = 15


def address(url: str) -> str:
    """The URL as it may be shown: no password, and no options."""
    return str(URL(url).with_password(None).with_query(None))


def login(url: str) -> str:
    return URL(url).user or "guest"


def vhost(url: str) -> str:
    return URL(url).path[1:] or "/"


def explain(url: str, error: BaseException) -> str:
    """A fault in an operator's words."""
    if isinstance(error, AuthenticationError | ProbableAuthenticationError):
        return f"{address(url)} refused the login"
    if isinstance(error, InvalidFrameError) and "OpenOk" in str(error):  # aiormq drops RabbitMQ's words
        return f"{address(url)} has no such virtual host, or keeps {login(url)!r} out of it"
    return f"{address(url)}: {str(error) or 'no answer'}"


@asynccontextmanager
async def connect(url: str, name: str) -> AsyncIterator[AbstractConnection]:
    """A plain connection. Whoever loses one starts afresh, since nothing in flight can be trusted."""
    target = URL(url)
    target = target.update_query({"heartbeat": HEARTBEAT, "name": name, **target.query})
    try:
        connection = await aio_pika.connect(target, timeout=TIMEOUT)
    except StopAsyncIteration:  # aiormq's word for a proxy that accepts and has no server behind it
        raise ConnectionError("the connection was closed before RabbitMQ answered") from None
    try:
        yield connection
    finally:
        with suppress(*FAULTS):
            async with asyncio.timeout(2):
                await connection.close()


async def open_channel(connection: AbstractConnection, *, confirms: bool = True) -> Channel:
    """aio-pika's inner channel. It is cheaper per message, and hands over even what aio-pika cannot wrap."""
    channel = await connection.channel(publisher_confirms=confirms)
    return cast(Channel, await channel.get_underlay_channel())


async def fail_on_close(channel: Channel) -> None:
    """Raise as soon as the channel is gone, or RabbitMQ has cancelled its consumer."""
    closing = channel.closing
    channel.on_consumer_cancel_callbacks.add(lambda _: closing.cancel())
    await asyncio.wait([closing])
    cause = None if closing.cancelled() else closing.exception()
    raise ConnectionError(f"RabbitMQ closed the channel: {cause or 'no cause given'}")
