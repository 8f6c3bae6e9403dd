"""Writing, reading and replaying dead letters.

Most are written by a worker. RabbitMQ adds those that expired or ran out of deliveries, and they still have
every header that their sender chose. So our headers are trusted only on a message that has the workers' own
`user_id`.
"""

import hashlib
import secrets
from datetime import UTC, datetime
from typing import Any

from aiormq.abc import DeliveredMessage
from msgspec import Struct
from pamqp.commands import Basic
from pamqp.common import FieldTable

from broker import tracing
from broker.consumers.delivery import USER_HEADER, Delivery, sender, short

CAUSE_HEADER = "x-hpc-cause"
EXCHANGE_HEADER = "x-hpc-exchange"
ROUTING_KEY_HEADER = "x-hpc-routing-key"

_DEATHS = {
    "expired": "it expired before a worker took it",
    "delivery_limit": "it was delivered too often without being acknowledged",
    "rejected": "a consumer rejected it",
}


class DeadLetter(Struct, kw_only=True):
    id: str
    time: datetime | None
    exchange: str | None  # The one that its sender published to.
    routing_key: str
    user: str | None
    bytes: int
    cause: str
    obstacle: str | None  # Why it cannot be replayed.


def dead_letter_properties(delivery: Delivery, cause: str, own_login: str | None) -> Basic.Properties:
    message = delivery.message
    return _stamped(
        _carried(delivery, own_login, delivery.user), cause, message.exchange, message.routing_key
    )


def dated(message: DeliveredMessage, letter: DeadLetter, own_login: str | None) -> Basic.Properties:
    """Return the properties for a copy that is dated now. It can be replayed only if the original can."""
    exchange = None if letter.obstacle else letter.exchange
    return _stamped(replay_properties(message, letter, own_login), letter.cause, exchange, letter.routing_key)


def _stamped(
    properties: Basic.Properties, cause: str, exchange: str | None, routing_key: str | None
) -> Basic.Properties:
    properties.message_id, properties.timestamp = secrets.token_hex(12), datetime.now(UTC)
    properties.headers = (properties.headers or {}) | {
        CAUSE_HEADER: cause[:2000],  # All the headers must fit into one frame.
        EXCHANGE_HEADER: exchange or "",
        ROUTING_KEY_HEADER: routing_key or "",
    }
    return properties


def replay_properties(
    message: DeliveredMessage, letter: DeadLetter, own_login: str | None
) -> Basic.Properties:
    """Properties with which a worker treats the request as coming from its original sender."""
    return _carried(Delivery(message), own_login, letter.user)


def _carried(delivery: Delivery, own_login: str | None, user: str | None) -> Basic.Properties:
    """Copy only the safe properties. Some others could not be sent, or would reroute or expire the copy."""
    original = delivery.properties
    headers: FieldTable = {USER_HEADER: user or ""}
    if delivery.traceparent:
        headers.update(tracing.to_headers(delivery.traceparent))
    return Basic.Properties(
        content_type=short(original.content_type),
        correlation_id=short(original.correlation_id),
        reply_to=short(original.reply_to),
        user_id=own_login,
        delivery_mode=2,
        headers=headers,
    )


def read(message: DeliveredMessage, own_login: str | None, requests_exchange: str) -> DeadLetter:
    properties = message.header.properties
    headers: dict[str, Any] = properties.headers or {}
    time, routing_key, exchange = properties.timestamp, message.routing_key or "", None
    obstacle = None
    match headers:
        case {"x-death": [{"reason": reason, "exchange": origin, "time": datetime() as time}, *_]}:
            cause, exchange = f"RabbitMQ: {_DEATHS.get(str(reason), reason)}", str(origin)
        case _ if CAUSE_HEADER in headers:
            cause, exchange = str(headers[CAUSE_HEADER]), str(headers.get(EXCHANGE_HEADER))
            routing_key = str(headers.get(ROUTING_KEY_HEADER))
            if properties.user_id != own_login:
                obstacle = f"it was put here by {properties.user_id!r}, and only that login can vouch for it"
        case _:
            cause = "it was published straight to the dead letters"
    if exchange != requests_exchange:
        obstacle = f"it was not sent to {requests_exchange}, and its sender may have no right to that"
    user = sender(properties, own_login)
    traits = (properties.message_id, properties.correlation_id, time, routing_key, user)
    return DeadLetter(
        id=hashlib.sha256(repr(traits).encode() + message.body).hexdigest()[:12],
        time=time,
        exchange=exchange,
        routing_key=short(routing_key) or "",
        user=user,
        bytes=len(message.body),
        cause=cause,
        obstacle=obstacle,
    )
