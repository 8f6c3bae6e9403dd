"""Publishing a batch of events. A job's event is sent only once the one before it is confirmed."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec
import structlog
from aio_pika.abc import AbstractConnection
from aiormq import Channel
from aiormq.exceptions import DeliveryError

from broker import tracing
from broker.amqp import journal
from broker.amqp.internals import Publisher
from broker.amqp.size_limit import SizeLimit
from broker.amqp.topology import Names
from broker.database.outbox import Outgoing
from broker.jobs import views

log = structlog.get_logger()

# The header of an event that was cut down to fit RabbitMQ's `max_message_size`.
SHORTENED = "hpc-shortened"


class Confirms:
    """What RabbitMQ said to a batch, by the events' ids."""

    def __init__(self, skip_refused: bool) -> None:
        self.skip_refused = skip_refused
        self.sent: list[int] = []
        self.refused: list[int] = []
        self.skipped = 0  # How many refused events were given up on, and counted as sent.


class EventPublisher:
    """One connection, which publishes one batch at a time."""

    def __init__(self, amqp: AbstractConnection, channel: Channel, names: Names) -> None:
        self.amqp, self._names = amqp, names
        self._publisher, self._limit = Publisher(channel, names.events), SizeLimit(amqp)

    async def publish(self, events: Iterable[Outgoing], confirms: Confirms) -> None:
        streams = defaultdict(list)
        for event in events:
            streams[event.stream].append(event)
        await asyncio.gather(*(self._stream(stream, confirms) for stream in streams.values()))

    async def _stream(self, events: list[Outgoing], confirms: Confirms) -> None:
        """Publish one stream, such as one job's events, in order.

        Different tasks of an array are published concurrently, but none overtakes an event of the array
        itself.
        """
        for of_tasks, run in groupby(events, key=lambda event: event.task is not None):
            if of_tasks:
                tasks = defaultdict(list)
                for event in run:
                    tasks[event.task].append(event)
                sent = all(await asyncio.gather(*(self._in_order(one, confirms) for one in tasks.values())))
            else:
                sent = await self._in_order(run, confirms)
            if not sent:
                return

    async def _in_order(self, events: Iterable[Outgoing], confirms: Confirms) -> bool:
        for event in events:
            body, headers = event.body, self._headers(event)
            if not await self._limit.allows(len(body)):
                body, headers[SHORTENED] = await self._shortened(event), "true"
            try:
                await self._publisher.publish(event.routing_key, event.key, headers, body)
            except DeliveryError:
                if not confirms.skip_refused:
                    confirms.refused.append(event.id)
                    return False
                confirms.skipped += 1
            confirms.sent.append(event.id)
        return True

    async def _shortened(self, event: Outgoing) -> bytes:
        log.warning(
            "an event was shortened to fit RabbitMQ's max_message_size",
            routing_key=event.routing_key,
            bytes=len(event.body),
            limit=self._limit.bytes,
        )
        for fields in _ever_shorter(msgspec.json.decode(event.body)):
            if await self._limit.allows(len(body := msgspec.json.encode(fields))):
                break
        return body

    def _headers(self, event: Outgoing) -> dict[str, str]:
        tenant = event.routing_key.partition(".")[0]
        headers = {
            "ce-specversion": "1.0",
            "ce-id": event.key,
            "ce-source": f"/{self._names.namespace}/{tenant}",
            "ce-type": event.type,
            "ce-time": views.moment(event.time).isoformat().replace("+00:00", "Z"),
        }
        if event.subject:
            headers["ce-subject"] = event.subject
        if event.request:
            headers[journal.REQUEST] = event.request
        if event.traceparent:
            for name, value in tracing.to_headers(event.traceparent).items():
                headers[name] = headers[f"ce-{name}"] = value
        return headers


def _ever_shorter(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield ever shorter forms of an event. Each still fits its schema, and the last is under 4 KiB."""
    if fields.get("outputs"):
        fields["outputs"] |= {"files": [], "unmatched": [], "missing": [], "skipped": []}
    if fields.get("usage"):
        fields["usage"].pop("steps", None)
    for section in (fields, fields.get("outputs") or {}):
        for name in ("message", "placement", "cause", "warning", "note", "error", "reason", "result_error"):
            if section.get(name):
                section[name] = section[name].encode()[:200].decode(errors="ignore")
    yield fields
    if "labels" in fields:
        yield fields | {"labels": {}}
    if fields.pop("result", None) is not None:
        fields["result_error"] = "it is too large for RabbitMQ's `max_message_size`; `history` has it"
        yield fields
        yield fields | {"labels": {}}
