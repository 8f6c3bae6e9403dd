"""Turning a request, given as a struct or a mapping, into the JSON that every transport sends."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from broker.messages.fields import to_builtins
from broker.messages.requests import AUDITED_TYPES, MAX_REQUEST_BYTES, TOO_LARGE, Request
from broker.messages.states import Code, Refusal


def encode(request: Request | Mapping[str, Any]) -> tuple[str, bytes]:
    """Return the request's `type` and its body. A control gets a `request_id`, so that it can be repeated."""
    try:
        fields = to_builtins(request)
        kind = fields.get("type")
        if not isinstance(kind, str) or not kind.isidentifier() or len(kind) > 32:
            raise ValueError("it needs a `type`, such as `submit`")
        if kind in AUDITED_TYPES and fields.get("request_id") is None:
            fields["request_id"] = secrets.token_hex(12)
        body = msgspec.json.encode(fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise Refusal(Code.INVALID, f"the request cannot be sent: {error}") from None
    # A much larger request would make RabbitMQ close the channel, which would fail every other request in
    # flight.
    if len(body) > MAX_REQUEST_BYTES:
        raise Refusal(Code.INVALID, TOO_LARGE)
    return kind, body
