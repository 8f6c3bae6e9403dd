"""One delivery: who sent it, whether they may, and what it asks."""

import hashlib
import time
from typing import Any

from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic

from broker import tracing
from broker.amqp import codec
from broker.amqp.connection import login, named_login
from broker.amqp.internals import FAULT_HEADER
from broker.amqp.topology import LANES, QUERY_LANES, Names
from broker.api.calls import INTERNAL_ERROR, Caller, Command, Unreadable, error
from broker.config import ALL_TENANTS, Config
from broker.consumers import reply_addresses
from broker.messages.replies import Error, Reply
from broker.messages.requests import Audited, Request, Submit
from broker.messages.states import Code, Refusal

# On a dead letter and on its replay, this header has the `user_id` of the original request.
USER_HEADER = "x-hpc-user"

_KINDS = {kind: lane for lane, kinds in LANES.items() for kind in kinds}


def short(text: str | None) -> str | None:
    """Cut text to the 255 bytes that an AMQP property holds.

    A property that was received may be longer by now, because bytes that were not UTF-8 have been replaced.
    """
    return text and text.encode()[:255].decode(errors="ignore")


def sender(properties: Basic.Properties, own_login: str | None) -> str | None:
    """Return the login that a request came from.

    A replayed dead letter names its first sender in a header, which is trusted only from the workers' own
    login.
    """
    headers = properties.headers or {}
    if USER_HEADER not in headers:
        return properties.user_id
    return str(headers[USER_HEADER]) or None if properties.user_id == own_login else None


class Delivery:
    def __init__(self, message: DeliveredMessage) -> None:
        self.message, self.received = message, time.monotonic()
        self.tag, self.properties = message.delivery_tag or 0, message.header.properties
        self.headers: dict[str, Any] = self.properties.headers or {}
        self.encoding = codec.encoding(self.properties.content_type)
        self.tenant, _, self.kind = (message.routing_key or "").partition(".")
        self.user = self.properties.user_id
        self.trusted = False  # The sender may act for the tenant.
        self.operator = False  # The sender is an operator, and not one of the tenant's own logins.
        self.reply_to: str | None = None
        self.request: Request | None = None
        self.reply: Reply | None = None
        self.dead = False  # It becomes a dead letter, unless the error reaches its sender.

    @property
    def lane(self) -> str | None:
        return _KINDS.get(self.kind)

    @property
    def traceparent(self) -> str | None:
        return tracing.from_headers(self.headers)

    @property
    def caller(self) -> Caller:
        return Caller(self.tenant, self.user, self.operator)

    def command(self) -> Command | None:
        """Return what the API is to record, or None for a query or an unauthorised sender.

        Even a refusal is an event, so recording it would let an outsider publish events to the tenant.
        """
        if not self.trusted or self.lane in QUERY_LANES:
            return None
        request: Submit | Audited | Unreadable
        if isinstance(self.request, Submit | Audited):
            request = self.request
        else:
            assert isinstance(self.reply, Error)
            request = Unreadable(self.kind, codec.named_job(self.message.body, self.encoding), self.reply)
        needs_key = isinstance(request, Audited) and request.request_id is None
        return Command(
            self.caller,
            request,
            size=len(self.message.body),
            traceparent=self.traceparent,
            correlation_id=short(self.properties.correlation_id),
            delivery_key=self._fingerprint() if needs_key else None,
            redelivered=bool(self.message.redelivered),
        )

    def _fingerprint(self) -> str:
        properties = self.properties
        named = repr((properties.message_id, properties.correlation_id, properties.timestamp)).encode()
        return hashlib.sha256(named + self.message.body).hexdigest()

    def set_reply(self, reply: Reply) -> None:
        """A request on which the broker failed is kept, so that an operator can replay it after a fix."""
        if reply is INTERNAL_ERROR:
            self.dead = True
            reply = Error(code=Code.UNAVAILABLE, message=f"{reply.message}; it is among the dead letters")
        self.reply = reply


class Authenticator:
    """Checks who sent a delivery and decodes it. If it is refused here, it gets a reply and no request."""

    def __init__(self, config: Config) -> None:
        self._config, self._names = config, Names(config.namespace)
        self._own_login = (named_login if config.tenants else login)(config.amqp_url)

    def open(self, delivery: Delivery) -> None:
        try:
            self._admit(delivery)
            delivery.request = self._read(delivery)
        except Refusal as refusal:
            delivery.reply = error(refusal)
            delivery.dead = True

    def _admit(self, delivery: Delivery) -> None:
        names, reply_to = self._names, short(delivery.properties.reply_to)
        delivery.user = sender(delivery.properties, self._own_login)
        tenant = self._config.tenant(delivery.tenant)
        member = tenant is not None and (not self._config.tenants or delivery.user in tenant.amqp_users)
        if not member and (tenant or delivery.tenant == ALL_TENANTS):
            listed = delivery.user in self._config.operators.amqp_users
            member = delivery.operator = listed or not self._config.has_roles
        if reply_to and (
            reply_addresses.allowed(self._config, reply_to, delivery.user)
            or reply_addresses.takes_refusal(self._config, reply_to, delivery.tenant)
        ):
            delivery.reply_to = reply_to
        if delivery.message.exchange != names.requests:
            raise Refusal(Code.FORBIDDEN, f"requests must be published to the exchange {names.requests}")
        if not member:
            raise Refusal(Code.FORBIDDEN, self._stranger(delivery))
        delivery.trusted = True
        if reply_to and not delivery.reply_to:
            own = f"a queue named {names.tenant_prefix(delivery.tenant)}*"
            raise Refusal(Code.FORBIDDEN, f"`reply_to`: use {own}, a server-named queue or direct reply-to")

    def _stranger(self, delivery: Delivery) -> str:
        key = f"routing key {delivery.message.routing_key!r}"
        if delivery.tenant == ALL_TENANTS and delivery.user:
            return f"{key}: `user_id` {delivery.user!r} is not among the `amqp_users` of [operators]"
        if not self._config.tenants:
            return f"{key}: there is only the tenant `default`, as in default.submit"
        if delivery.properties.user_id != self._own_login and USER_HEADER in delivery.headers:
            return f"{key}: only the workers' login can replay a request in another's name"
        if delivery.user is None:
            return f"{key}: set the `user_id` property to your RabbitMQ login"
        return f"{key}: `user_id` {delivery.user!r} is not among the `amqp_users` of such a tenant"

    def _read(self, delivery: Delivery) -> Request:
        if fault := delivery.headers.get(FAULT_HEADER):
            raise Refusal(Code.INVALID, f"AMQP properties that cannot be decoded: {str(fault)[:500]}")
        key = f"routing key {delivery.message.routing_key!r}"
        if delivery.lane is None:
            raise Refusal(Code.INVALID, f"{key}: it must be <tenant>.<type>, with one of {', '.join(_KINDS)}")
        request = codec.decode_request(delivery.message.body, delivery.encoding)
        if request.type != delivery.kind:
            raise Refusal(Code.INVALID, f"{key}: it does not match the request's `type`, {request.type}")
        return request
