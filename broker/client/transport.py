"""What the client needs from a way of reaching the workers. The rest of the client is the same for each."""

from collections.abc import Mapping
from typing import Protocol

from broker.messages.events import Event
from broker.messages.replies import Reply
from broker.messages.selection import Selection


class Gap:
    """Events may have been missed. The subscription is in place again, so `history` can fill the gap."""


class Feed(Protocol):
    """Live events. It may repeat events and bring more than was asked for, since the client filters them."""

    async def subscribe(self, selection: Selection) -> None:
        """Add to the subscription. Once this returns, each later event that matches arrives, or a Gap does.

        Raises a ClientError or a Refusal if that cannot be arranged within the client's timeout.
        """

    async def next(self) -> Event | Gap:
        """Wait through an outage of any length. Raises a ClientError once the transport is closed."""

    async def close(self) -> None: ...


class Transport(Protocol):
    async def open(self) -> None:
        """Raise Unreachable at once if it fails. A first failure is more often a wrong URL than an outage."""

    async def close(self) -> None: ...

    async def request(self, kind: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        """Send the JSON of a request of this `type`, and return its reply, which may be an `error`.

        `headers` has the trace context, if any. Requests are idempotent, so send one again after a lost
        connection. Raise a ClientError if there is no reply within the client's timeout. Many tasks call
        this at once.
        """

    def feed(self) -> Feed:
        """Return a new feed that has no subscription yet."""
