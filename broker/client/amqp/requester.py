"""Sends requests and matches their replies. Requests are idempotent, so an unconfirmed one is sent again."""

import asyncio
import logging
import secrets
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

import msgspec
from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic
from pamqp.common import FieldTable

from broker.amqp import codec
from broker.amqp.connection import FAULTS
from broker.amqp.topology import LANES
from broker.client.amqp.connection import Connection, Inbox
from broker.client.errors import NoAnswer
from broker.client.retrying import pauses
from broker.messages.replies import Reply

log = logging.getLogger(__name__)

_REPLIES = msgspec.json.Decoder(Reply)
_PERSISTENT = 2
# So many requests may be on their way to RabbitMQ at once.
_UNCONFIRMED = 256


class Requester:
    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._inbox: Inbox | None = None
        self._opening = asyncio.Lock()
        self._awaited: dict[str, asyncio.Future[Reply]] = {}
        self._turns = asyncio.Semaphore(_UNCONFIRMED)
        self._confirms = 0

    async def send(self, kind: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        correlation_id = secrets.token_hex(12)
        answer = self._awaited[correlation_id] = asyncio.get_running_loop().create_future()
        try:
            await self._until_answered(kind, body, correlation_id, dict(headers))
        finally:
            del self._awaited[correlation_id]
        reply: Reply = answer.result()
        return reply

    async def _take_turn(self) -> None:
        """Wait behind this client's other requests, for as long as RabbitMQ keeps taking them.

        A request's timeout begins only afterwards. Otherwise each of a large burst would be sent just before
        its time ran out, none would get its reply, and the callers' retries would keep it that way.
        """
        while True:
            confirms = self._confirms
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await self._turns.acquire()
                return
            if confirms == self._confirms:
                raise self._connection.unreachable(None)

    async def _until_answered(self, kind: str, body: bytes, correlation_id: str, headers: FieldTable) -> None:
        answer = self._awaited[correlation_id]
        stored, fault, pause = False, None, pauses()
        await self._take_turn()
        try:
            async with asyncio.timeout(self._timeout), AsyncExitStack() as turn:
                turn.callback(self._turns.release)
                while not answer.done():
                    try:
                        with self._connection.lasting_faults():
                            inbox = await self._publish(kind, body, correlation_id, headers)
                    except FAULTS as error:
                        fault = error
                        await asyncio.sleep(next(pause))
                        continue
                    stored, fault = True, None
                    self._confirms += 1
                    await turn.aclose()
                    # It is sent once more before the timeout, in case a worker lost its reply.
                    outcomes: list[asyncio.Future[Any]] = [answer, inbox.lost]
                    await asyncio.wait(
                        outcomes, timeout=self._timeout * 0.6, return_when=asyncio.FIRST_COMPLETED
                    )
        except TimeoutError:
            if answer.done():
                return
            if not stored:
                raise self._connection.unreachable(fault) from None
            message = (
                f"no worker answered in {self._timeout:g} s (namespace {self._connection.names.namespace!r})"
            )
            if kind in LANES["submit"] + LANES["control"]:
                message += (
                    f"; the {kind} request stays in RabbitMQ, for the next worker to carry out or refuse"
                )
            raise NoAnswer(message) from None

    async def _publish(self, kind: str, body: bytes, correlation_id: str, headers: FieldTable) -> Inbox:
        async with self._opening:
            inbox = self._inbox
            if inbox is None or inbox.lost.done() or inbox.channel.is_closed:
                self._inbox = None
                if inbox:
                    await inbox.close()
                # Workers send a refusal to a queue with this kind of name even if the login may not act for
                # the tenant, so such a caller gets an error and not a timeout.
                inbox = await self._connection.inbox("replies", self._on_reply)
                # The first goes alone. If RabbitMQ closed the channel over it (no exchange, no permission),
                # the publishes behind it would make RabbitMQ close the whole connection.
                try:
                    await self._publish_on(inbox, kind, body, correlation_id, headers)
                except BaseException:
                    await inbox.close()
                    raise
                self._inbox = inbox
                return inbox
        await self._publish_on(inbox, kind, body, correlation_id, headers)
        return inbox

    async def _publish_on(
        self, inbox: Inbox, kind: str, body: bytes, correlation_id: str, headers: FieldTable
    ) -> None:
        properties = Basic.Properties(
            content_type=codec.JSON,
            delivery_mode=_PERSISTENT,
            user_id=self._connection.login,
            reply_to=inbox.queue,
            correlation_id=correlation_id,
            headers=headers,
        )
        await inbox.channel.basic_publish(
            body,
            exchange=self._connection.names.requests,
            routing_key=f"{self._connection.tenant}.{kind}",
            properties=properties,
            mandatory=True,
        )

    def _on_reply(self, message: DeliveredMessage) -> None:
        answer = self._awaited.get(message.header.properties.correlation_id or "")
        if answer is None or answer.done():
            return
        try:
            answer.set_result(_REPLIES.decode(message.body))
        except (ValueError, RecursionError) as error:
            log.warning("ignored a reply that this version cannot read: %s", error)
