"""Calls to the worker that holds a site's lease, over a queue per site.

The queue is exclusive to the holder's connection, so it needs no cleaning up and nothing in it is stored on
disk for long. Its name includes the lease's epoch. A holder that has frozen may keep its queue for a while,
but callers read the epoch from the database, and so they reach its successor.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
import structlog
from aiormq import Channel
from aiormq.abc import DeliveredMessage
from msgspec import Struct
from pamqp.commands import Basic

from broker.amqp import connection
from broker.amqp.size_limit import SizeLimit
from broker.amqp.topology import Names
from broker.backoff import Backoff
from broker.config import Config
from broker.messages.replies import Error
from broker.messages.states import Code, Refusal

log = structlog.get_logger()

T = TypeVar("T", bound=Struct)
# Takes the tenant and the message, and returns the reply or raises a Refusal.
Handler = Callable[[str, Any], Awaitable[Struct]]
Handlers = Mapping[type[Struct], Handler]

TIMEOUT = 20
# While a caller waits, it checks this often whether the lease has changed hands.
_RECHECK = 2


class SiteQueues:
    """Both ends of these calls, for all sites, on one connection. Both need `run` to be running."""

    def __init__(self, config: Config, epoch_of: Callable[[str], Awaitable[int | None]]) -> None:
        self._config, self._names, self._epoch_of = config, Names(config.namespace), epoch_of
        self._login = connection.login(config.amqp_url)
        self._served: dict[str, Handlers] = {}  # The keys are the queues' names.
        self._served_changed = asyncio.Event()
        self._answering: dict[asyncio.Task[None], str] = {}
        self._awaited: dict[str, asyncio.Future[DeliveredMessage]] = {}
        self._channel: Channel | None = None
        self._reply_queue = ""

    def reconfigure(self, config: Config) -> None:
        self._config = config

    async def run(self) -> None:
        """Keep the connection and the queues until cancelled. Raises if the connection fails."""
        async with connection.connect(self._config.amqp_url, "hpc-broker sites") as amqp:
            channel = await connection.open_channel(amqp)
            self._reply_queue = self._names.worker_queue(secrets.token_hex(8))
            await _consume(channel, self._reply_queue, self._on_reply)
            consuming = await connection.open_channel(amqp, confirms=False)
            self._channel, self._limit = channel, SizeLimit(amqp)
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(connection.fail_on_close(channel))
                    group.create_task(connection.fail_on_close(consuming))
                    await self._consume_served(consuming)
            finally:
                self._channel = None

    async def _consume_served(self, channel: Channel) -> None:
        consumed: set[str] = set()
        while True:
            self._served_changed.clear()
            for queue in consumed - self._served.keys():
                await channel.basic_cancel(queue)  # RabbitMQ then deletes the queue.
                consumed.remove(queue)
            for queue in self._served.keys() - consumed:
                await _consume(channel, queue, partial(self._on_message, queue))
                consumed.add(queue)
            await self._served_changed.wait()

    async def ask(
        self, site: str, tenant: str, message: Struct, reply_type: type[T], timeout: float = TIMEOUT
    ) -> T:
        """Raises a Refusal if the holder refuses, or does not answer in time.

        The message waits for a site that has no holder, and is sent again if the lease changes hands.
        """
        correlation_id = secrets.token_hex(12)
        answer = self._awaited[correlation_id] = asyncio.get_running_loop().create_future()
        body, pauses = msgspec.msgpack.encode(message), Backoff(0.05, 1)
        sent: tuple[str, str] | None = None  # The queue that took it, and the one for its reply.
        try:
            async with asyncio.timeout(timeout):
                while not answer.done():
                    route = self._names.site_queue(site, await self._epoch_of(site) or 0), self._reply_queue
                    if route != sent:
                        properties = Basic.Properties(
                            message_type=type(message).__name__,
                            correlation_id=correlation_id,
                            reply_to=route[1],
                            user_id=self._login,
                            headers={"tenant": tenant, "timeout_ms": int(timeout * 1000)},
                        )
                        sent = route if await self._publish(route[0], body, properties) else None
                    await asyncio.wait([answer], timeout=_RECHECK if sent else pauses.next())
        except TimeoutError:
            cause = "" if sent else "; no worker that serves it can be reached"
            raise Refusal(Code.UNAVAILABLE, f"{site} did not answer within {timeout:g} s{cause}") from None
        finally:
            del self._awaited[correlation_id]
        reply = answer.result()
        if reply.header.properties.message_type == Error.__name__:
            error = msgspec.msgpack.decode(reply.body, type=Error)
            raise Refusal(error.code, error.message)
        return msgspec.msgpack.decode(reply.body, type=reply_type)

    async def _on_reply(self, reply: DeliveredMessage) -> None:
        answer = self._awaited.get(reply.header.properties.correlation_id or "")
        if answer and not answer.done():
            answer.set_result(reply)

    @contextmanager
    def serving(self, site: str, epoch: int, handlers: Handlers) -> Iterator[None]:
        """Answer the site's messages, each with the handler for its class. It outlasts RabbitMQ's outages."""
        queue = self._names.site_queue(site, epoch)
        self._served[queue] = handlers
        self._served_changed.set()
        try:
            yield
        finally:
            del self._served[queue]
            self._served_changed.set()
            for task, its_queue in self._answering.items():
                if its_queue == queue:
                    task.cancel()

    async def _on_message(self, queue: str, message: DeliveredMessage) -> None:
        if queue in self._served:
            task = asyncio.create_task(self._answer(self._served[queue], message))
            self._answering[task] = queue
            task.add_done_callback(self._answering.pop)

    async def _answer(self, handlers: Handlers, message: DeliveredMessage) -> None:
        asked = message.header.properties
        # The message names its tenant, so it must come from a worker even where permissions are lax.
        if self._config.tenants and asked.user_id != self._login:
            log.warning("ignored a site query that is not from the workers' login", user=asked.user_id)
            return
        reply: Struct
        try:
            reply = await _handle(handlers, message)
        except Refusal as refusal:
            reply = Error(code=refusal.code, message=refusal.message)
        except TimeoutError:
            return  # The caller has stopped waiting too.
        except Exception:
            log.exception("could not answer a site query", type=asked.message_type)
            reply = Error(code=Code.UNAVAILABLE, message="the broker failed on this request")
        try:
            await self._reply(asked, reply)
        except Refusal as too_large:
            await self._reply(asked, Error(code=too_large.code, message=too_large.message))

    async def _reply(self, asked: Basic.Properties, reply: Struct) -> None:
        properties = Basic.Properties(message_type=type(reply).__name__, correlation_id=asked.correlation_id)
        await self._publish(asked.reply_to or "", msgspec.msgpack.encode(reply), properties)

    async def _publish(self, queue: str, body: bytes, properties: Basic.Properties) -> bool:
        """Return whether the queue exists and has taken the message. Raises a Refusal if it is too large."""
        with suppress(*connection.FAULTS):
            if channel := self._channel:
                if not await self._limit.allows(len(body)):
                    limit = f"RabbitMQ's `max_message_size` of {self._limit.bytes:,} bytes"
                    raise Refusal(Code.UNSUPPORTED, f"a message to or from the site would be over {limit}")
                outcome = await channel.basic_publish(
                    body, routing_key=queue, properties=properties, mandatory=True, timeout=connection.TIMEOUT
                )
                return isinstance(outcome, Basic.Ack)
        return False


async def _handle(handlers: Handlers, message: DeliveredMessage) -> Struct:
    properties = message.header.properties
    headers: dict[str, Any] = properties.headers or {}
    for kind, handler in handlers.items():
        if kind.__name__ == properties.message_type:
            async with asyncio.timeout(headers["timeout_ms"] / 1000):
                return await handler(headers["tenant"], msgspec.msgpack.decode(message.body, type=kind))
    raise Refusal(Code.UNSUPPORTED, f"the site's worker does not know {properties.message_type} messages")


async def _consume(
    channel: Channel, queue: str, deliver: Callable[[DeliveredMessage], Coroutine[None, None, None]]
) -> None:
    await channel.queue_declare(queue, exclusive=True, auto_delete=True)
    await channel.basic_consume(queue, deliver, no_ack=True, consumer_tag=queue)
