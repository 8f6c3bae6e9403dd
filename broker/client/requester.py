"""Sends requests and matches their replies. Requests are idempotent, so one in doubt is sent again."""

import asyncio
import logging
import os
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic
from pamqp.common import FieldTable

from broker.amqp import codec
from broker.amqp.connection import FAULTS
from broker.amqp.topology import LANES
from broker.client.connection import Connection, Inbox, pauses
from broker.client.errors import NoAnswer
from broker.messages.replies import Error, Reply
from broker.messages.requests import MAX_REQUEST_BYTES, Request
from broker.messages.states import Code, Refusal

log = logging.getLogger(__name__)

# Enough to keep the workers' batches full. The rest wait their turn, and their time limit starts then.
IN_FLIGHT = 512

_REPLIES = msgspec.json.Decoder(Reply)
_PERSISTENT = 2


class Requester:
    def __init__(self, link: Connection, timeout: float) -> None:
        self._link = link
        self._timeout = timeout
        self._inbox: Inbox | None = None
        self._opening = asyncio.Lock()
        self._awaited: dict[str, asyncio.Future[Reply]] = {}
        # Apart, so that a cancel never waits behind this client's own burst of submits.
        self._submits = asyncio.Semaphore(IN_FLIGHT)
        self._others = asyncio.Semaphore(IN_FLIGHT)

    async def send(self, request: Request | Mapping[str, Any], traceparent: str | None = None) -> Reply:
        kind, body = _encode(request)
        correlation_id = secrets.token_hex(12)
        async with self._submits if kind == "submit" else self._others:
            answer = self._awaited[correlation_id] = asyncio.get_running_loop().create_future()
            try:
                headers: FieldTable = {"traceparent": traceparent} if traceparent else {}
                await self._until_answered(kind, body, correlation_id, headers)
            finally:
                del self._awaited[correlation_id]
        reply: Reply = answer.result()
        if isinstance(reply, Error):
            raise Refusal(reply.code, reply.message)
        return reply

    async def _until_answered(self, kind: str, body: bytes, correlation_id: str, headers: FieldTable) -> None:
        answer = self._awaited[correlation_id]
        stored, fault, pause = False, None, pauses()
        try:
            async with asyncio.timeout(self._timeout):
                while not answer.done():
                    try:
                        with self._link.lasting_faults():
                            inbox = await self._publish(kind, body, correlation_id, headers)
                    except FAULTS as error:
                        fault = error
                        await asyncio.sleep(next(pause))
                        continue
                    stored, fault = True, None
                    # One more try before the limit, for a reply that went down with a worker's connection.
                    outcomes: list[asyncio.Future[Any]] = [answer, inbox.lost]
                    await asyncio.wait(
                        outcomes, timeout=self._timeout * 0.6, return_when=asyncio.FIRST_COMPLETED
                    )
        except TimeoutError:
            if answer.done():
                return
            if not stored:
                raise self._link.unreachable(fault) from None
            message = f"no worker answered in {self._timeout:g} s (namespace {self._link.names.namespace!r})"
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
                # Under this name, a worker can answer even a login that may not act for the tenant.
                inbox = await self._link.inbox("replies", self._on_reply)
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
            user_id=self._link.login,
            reply_to=inbox.queue,
            correlation_id=correlation_id,
            headers=headers,
        )
        await inbox.channel.basic_publish(
            body,
            exchange=self._link.names.requests,
            routing_key=f"{self._link.tenant}.{kind}",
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


def _encode(request: Request | Mapping[str, Any]) -> tuple[str, bytes]:
    try:
        fields = msgspec.to_builtins(request, enc_hook=_plain)
        kind = fields.get("type")
        if not isinstance(kind, str) or not kind.isidentifier() or len(kind) > 32:
            raise ValueError("it needs a `type`, such as `submit`")
        if kind in LANES["control"] and fields.get("request_id") is None:
            fields["request_id"] = secrets.token_hex(12)
        body = codec.encode(fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise Refusal(Code.INVALID, f"the request cannot be sent: {error}") from None
    # RabbitMQ would close the channel over a much larger one, under every other request in flight.
    if len(body) > MAX_REQUEST_BYTES:
        raise Refusal(Code.INVALID, "the request is over the limit of 12 MiB; put large inputs in a store")
    return kind, body


def _plain(value: object) -> object:
    if isinstance(value, Mapping):  # such as os.environ
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"JSON has no form for {type(value).__name__}")
