"""What goes back to RabbitMQ for a request: its reply, and its dead letter."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

import structlog
from aiormq import Channel
from aiormq.exceptions import DeliveryError
from pamqp.commands import Basic

from broker import metrics, tracing
from broker.amqp import codec
from broker.amqp.connection import FAULTS
from broker.amqp.topology import Names
from broker.consumers import dead_letters
from broker.consumers.delivery import USER_HEADER, Delivery, short
from broker.consumers.direct_replies import DirectReplies, is_direct
from broker.messages.replies import Error
from broker.messages.states import Code

log = structlog.get_logger()

# RabbitMQ 4 closes the channel over a message of 16 MiB.
MAX_REPLY_BYTES = 15 * 1024**2
_CONFIRM_TIMEOUT = 2
_TOO_LARGE = Error(code=Code.UNSUPPORTED, message="the reply would be over the limit of 15 MiB")


class Sender:
    def __init__(
        self,
        names: Names,
        replies: Channel,
        confirmed: Channel,
        direct: DirectReplies,
        login: str,
    ) -> None:
        self._login = login
        self._names, self._replies, self._confirmed, self._direct = names, replies, confirmed, direct

    async def finish(self, batch: Sequence[Delivery]) -> None:
        """After this the deliveries can be acknowledged."""
        dead = [delivery for delivery in batch if delivery.dead]
        told = {delivery for delivery in dead if _reply_can_replace_letter(delivery)}
        await asyncio.gather(*(self._tell_or_bury(one) if one in told else self._bury(one) for one in dead))
        # A reply can be asked for again. Holding a request back for it could repeat the fault for ever.
        with suppress(*FAULTS):
            answered = [delivery for delivery in batch if delivery.reply_to and delivery not in told]
            for delivery in answered:
                await self._reply(delivery, last=delivery is answered[-1])
        for delivery in batch:
            _report(delivery)

    async def _reply(self, delivery: Delivery, last: bool) -> None:
        body, properties = _encoded_reply(delivery)
        address = delivery.reply_to or ""
        if self._direct.is_new(address):
            await self._direct.send_first(address, body, properties)
        else:
            await self._replies.basic_publish(body, routing_key=address, properties=properties, wait=last)

    async def _tell_or_bury(self, delivery: Delivery) -> None:
        """A dead letter holds the job's secrets, so none is kept once the error is in the sender's queue."""
        body, properties = _encoded_reply(delivery)
        with suppress(DeliveryError, TimeoutError):  # the queue is full, or has lost its quorum
            outcome = await self._confirmed.basic_publish(
                body,
                routing_key=delivery.reply_to or "",
                properties=properties,
                mandatory=True,
                timeout=_CONFIRM_TIMEOUT,
            )
            if isinstance(outcome, Basic.Ack):
                return
        await self._bury(delivery)

    async def _bury(self, delivery: Delivery) -> None:
        assert isinstance(delivery.reply, Error)
        properties = dead_letters.dead_letter_properties(delivery, delivery.reply.message, self._login)
        await self._confirmed.basic_publish(
            delivery.message.body, exchange=self._names.dead, properties=properties
        )
        metrics.DEAD_LETTERED.inc()


def _reply_can_replace_letter(delivery: Delivery) -> bool:
    assert isinstance(delivery.reply, Error)
    return (
        delivery.reply_to is not None
        and not is_direct(delivery.reply_to)  # RabbitMQ does not tell whether such a reply arrived
        and delivery.reply.code != Code.UNAVAILABLE  # the broker's own fault is for the operator to see
        and USER_HEADER not in delivery.headers  # and so is a replay that failed
    )


def _encoded_reply(delivery: Delivery) -> tuple[bytes, Basic.Properties]:
    body = codec.encode(delivery.reply, delivery.encoding)
    if len(body) > MAX_REPLY_BYTES:
        body = codec.encode(_TOO_LARGE, delivery.encoding)
    return body, Basic.Properties(
        content_type=delivery.encoding,
        correlation_id=short(delivery.properties.correlation_id),
        delivery_mode=2,
    )


def _report(delivery: Delivery) -> None:
    kind, reply = delivery.kind if delivery.lane else "unknown", delivery.reply
    metrics.REQUESTS.labels(kind, reply.code if isinstance(reply, Error) else "ok").inc()
    seconds = time.monotonic() - delivery.received
    metrics.REQUEST_SECONDS.labels(kind).observe(seconds)
    job = getattr(delivery.request, "job_id", None)
    if delivery.trusted and (trace := delivery.traceparent):
        now, error = time.time(), reply.message if isinstance(reply, Error) else None
        tracing.record(f"request {kind}", trace, now - seconds, now, error, tenant=delivery.tenant, job=job)
    if isinstance(reply, Error) and (delivery.dead or delivery.lane != "query"):
        log.info(
            "request refused",
            tenant=delivery.tenant,
            job=job,
            type=kind,
            code=reply.code,
            cause=reply.message,
        )
