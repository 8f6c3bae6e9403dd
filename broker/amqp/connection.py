"""Opening a connection to RabbitMQ, and what can go wrong with one."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import cast

import aio_pika
from aio_pika.abc import AbstractConnection
from aiormq import Channel, Connection
from aiormq.exceptions import (
    AMQPError,
    AuthenticationError,
    ChannelInvalidStateError,
    InvalidFrameError,
    ProbableAuthenticationError,
)
from yarl import URL

from broker.amqp import internals
from broker.config import ConfigError, amqp_nodes

# What an operation raises when RabbitMQ or the way to it is gone. TimeoutError is an OSError.
FAULTS = (AMQPError, ChannelInvalidStateError, OSError)

# In seconds. A peer that has gone silent is noticed after about three heartbeats.
HEARTBEAT = 10
TIMEOUT = 15
# How long a node may take to answer while there is another to try.
_FAILOVER_TIMEOUT = 3
_failed_at: dict[str, float] = {}  # When each node last failed to answer.

BLOCKED = "RabbitMQ takes no messages while it has a memory or disk alarm"


def address(url: str) -> str:
    """The URLs as they may be shown: no password, and no options."""
    return ", ".join(str(URL(node).with_password(None).with_query(None)) for node in amqp_nodes(url))


def login(url: str) -> str | None:
    """The login to put in `user_id`. It is None for a certificate login that the URL does not name."""
    first = URL(amqp_nodes(url)[0])
    return first.user or (None if first.query.get("auth", "").lower() == "external" else "guest")


def named_login(url: str) -> str:
    """Like `login`, but raises a ConfigError if there is none.

    It is for code that must tell the workers' own messages from those of tenants.
    """
    if (name := login(url)) is None:
        raise ConfigError(
            "amqp_url: name the certificate's RabbitMQ user, as in amqps://NAME@host/?auth=external"
        )
    return name


def vhost(url: str) -> str:
    return URL(amqp_nodes(url)[0]).path[1:] or "/"


def explain(url: str, error: BaseException) -> str:
    """Describe a connection error for an operator, without the password."""
    if isinstance(error, AuthenticationError | ProbableAuthenticationError):
        return f"{address(url)} refused the login"
    if isinstance(error, InvalidFrameError) and "OpenOk" in str(error):  # aiormq drops RabbitMQ's words.
        return f"{address(url)} has no such virtual host, or keeps {login(url)!r} out of it"
    return f"{address(url)}: {str(error) or 'no answer'}"


@asynccontextmanager
async def connect(url: str, name: str) -> AsyncIterator[AbstractConnection]:
    """A plain connection to the first node that answers.

    Whoever loses one starts afresh, since nothing in flight can be trusted.
    """
    connection = await _connect_to_any(amqp_nodes(url), name)
    try:
        with noticing_loss(connection):
            yield connection
    finally:
        with suppress(*FAULTS):
            async with asyncio.timeout(2):
                await connection.close()


@contextmanager
def noticing_loss(connection: AbstractConnection) -> Iterator[None]:
    """The libraries raise a bare RuntimeError when a channel is opened on a connection that has been lost."""
    try:
        yield
    except RuntimeError as error:
        lost = connection.transport is None or connection.transport.connection.is_closed
        if lost and type(error) is RuntimeError:
            raise ConnectionError("the connection to RabbitMQ was lost") from error
        raise


async def _connect_to_any(nodes: list[str], name: str) -> AbstractConnection:
    """Nodes that have failed are tried last, so that a dead one delays only the first connection."""
    *others, last = sorted(nodes, key=lambda node: _failed_at.get(node, 0))
    for node in others:
        try:
            return await _connect_to(node, name, _FAILOVER_TIMEOUT)
        except (AuthenticationError, ProbableAuthenticationError):
            raise  # The other nodes share their logins, and a dead one would hide this cause.
        except FAULTS:
            _failed_at[node] = time.monotonic()
    return await _connect_to(last, name, TIMEOUT)


async def _connect_to(node: str, name: str, timeout: float) -> AbstractConnection:
    target = URL(node)
    target = target.update_query({"heartbeat": HEARTBEAT, "name": name, **target.query})
    try:
        connection = await aio_pika.connect(target, timeout=timeout)
    except StopAsyncIteration:  # aiormq raises this for a proxy that accepts and has no server behind it.
        raise ConnectionError("the connection was closed before RabbitMQ answered") from None
    if connection.transport:
        internals.fail_calls_on_silence(cast(Connection, connection.transport.connection))
    return connection


async def open_channel(connection: AbstractConnection, *, confirms: bool = True) -> Channel:
    """aio-pika's inner channel. It is cheaper per message, and hands over even what aio-pika cannot wrap."""
    with noticing_loss(connection):
        channel = await connection.channel(publisher_confirms=confirms)
        return cast(Channel, await channel.get_underlay_channel())


async def is_blocked(connection: AbstractConnection) -> bool:
    """Whether RabbitMQ has said that it has stopped reading from this connection, which has published."""
    try:
        async with asyncio.timeout(0):
            if connection.transport:
                await connection.transport.connection.ready()
    except TimeoutError:
        return True
    return False


async def fail_on_close(channel: Channel) -> None:
    """Raise as soon as the channel is gone, or RabbitMQ has cancelled its consumer."""
    closing = channel.closing
    channel.on_consumer_cancel_callbacks.add(lambda _: closing.cancel())
    await asyncio.wait([closing])
    cause = None if closing.cancelled() else closing.exception()
    raise ConnectionError(f"RabbitMQ closed the channel: {str(cause or '') or 'no cause given'}")
