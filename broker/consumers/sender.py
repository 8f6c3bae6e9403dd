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
from broker.consumers.delivery import USER_HEADER, Envelope, short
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

    async def finish(self, batch: Sequence[Envelope]) -> None:
        """After this the deliveries can be acknowledged."""
        dead = [envelope for envelope in batch if envelope.dead]
        told = {envelope for envelope in dead if _reply_can_replace_letter(envelope)}
        await asyncio.gather(*(self._tell_or_bury(one) if one in told else self._bury(one) for one in dead))
        # A reply can be asked for again. Holding a request back for it could repeat the fault for ever.
        with suppress(*FAULTS):
            answered = [envelope for envelope in batch if envelope.reply_to and envelope not in told]
            for envelope in answered:
                await self._reply(envelope, last=envelope is answered[-1])
        for envelope in batch:
            _report(envelope)

    async def _reply(self, envelope: Envelope, last: bool) -> None:
        body, properties = _encoded_reply(envelope)
        address = envelope.reply_to or ""
        if self._direct.untried(address):
            await self._direct.try_out(address, body, properties)
        else:
            await self._replies.basic_publish(body, routing_key=address, properties=properties, wait=last)

    async def _tell_or_bury(self, envelope: Envelope) -> None:
        """A dead letter holds the job's secrets, so none is kept once the error is in the sender's queue."""
        body, properties = _encoded_reply(envelope)
        with suppress(DeliveryError, TimeoutError):  # the queue is full, or has lost its quorum
            outcome = await self._confirmed.basic_publish(
                body,
                routing_key=envelope.reply_to or "",
                properties=properties,
                mandatory=True,
                timeout=_CONFIRM_TIMEOUT,
            )
            if isinstance(outcome, Basic.Ack):
                return
        await self._bury(envelope)

    async def _bury(self, envelope: Envelope) -> None:
        assert isinstance(envelope.reply, Error)
        properties = dead_letters.burial(envelope, envelope.reply.message, self._login)
        await self._confirmed.basic_publish(
            envelope.message.body, exchange=self._names.dead, properties=properties
        )
        metrics.DEAD_LETTERED.inc()


def _reply_can_replace_letter(envelope: Envelope) -> bool:
    assert isinstance(envelope.reply, Error)
    return (
        envelope.reply_to is not None
        and not is_direct(envelope.reply_to)  # RabbitMQ does not tell whether such a reply arrived
        and envelope.reply.code != Code.UNAVAILABLE  # the broker's own fault is for the operator to see
        and USER_HEADER not in envelope.headers  # and so is a replay that failed
    )


def _encoded_reply(envelope: Envelope) -> tuple[bytes, Basic.Properties]:
    body = codec.encode(envelope.reply, envelope.encoding)
    if len(body) > MAX_REPLY_BYTES:
        body = codec.encode(_TOO_LARGE, envelope.encoding)
    return body, Basic.Properties(
        content_type=envelope.encoding,
        correlation_id=short(envelope.properties.correlation_id),
        delivery_mode=2,
    )


def _report(envelope: Envelope) -> None:
    kind, reply = envelope.kind if envelope.lane else "unknown", envelope.reply
    metrics.REQUESTS.labels(kind, reply.code if isinstance(reply, Error) else "ok").inc()
    seconds = time.monotonic() - envelope.received
    metrics.REQUEST_SECONDS.labels(kind).observe(seconds)
    job = getattr(envelope.request, "job_id", None)
    if envelope.trusted and (trace := envelope.traceparent):
        now, error = time.time(), reply.message if isinstance(reply, Error) else None
        tracing.record(f"request {kind}", trace, now - seconds, now, error, tenant=envelope.tenant, job=job)
    if isinstance(reply, Error) and (envelope.dead or envelope.lane != "query"):
        log.info(
            "request refused",
            tenant=envelope.tenant,
            job=job,
            type=kind,
            code=reply.code,
            cause=reply.message,
        )
