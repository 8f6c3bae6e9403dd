"""The client's one connection to RabbitMQ, opened again whenever it is needed and found gone."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress

from aio_pika.abc import AbstractConnection
from aiormq.abc import AbstractChannel, DeliveredMessage
from aiormq.exceptions import (
    AuthenticationError,
    ChannelAccessRefused,
    ChannelNotFoundEntity,
    ChannelPreconditionFailed,
    InvalidFrameError,
    ProbableAuthenticationError,
    PublishError,
)
from yarl import URL

from broker.amqp import connection
from broker.amqp.connection import FAULTS
from broker.amqp.topology import Names
from broker.client.errors import ClientError, NoWorker, Unreachable
from broker.config import ConfigError, amqp_nodes
from broker.messages.states import Code, Refusal

_URL_FORM = (
    "amqp_url: must look like amqp://user:password@host:5672/vhost, "
    "with any `/`, `?`, `#` or `@` inside a part percent-encoded"
)


class Inbox:
    """A channel that consumes a private queue. Both go when the connection does."""

    def __init__(self, channel: AbstractChannel, queue: str) -> None:
        self.channel = channel
        self.queue = queue
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def lose(self, *_: object) -> None:
        if not self.lost.done():
            self.lost.set_result(None)

    async def close(self) -> None:
        self.lose()
        with suppress(*FAULTS):
            async with asyncio.timeout(2):
                await self.channel.close()


class Connection:
    def __init__(self, url: str, names: Names, tenant: str) -> None:
        self.names = names
        self.tenant = tenant
        try:
            self.login = connection.login(url)
            self.address = connection.address(url)
        except ValueError:
            raise ConfigError(_URL_FORM) from None
        # An unescaped `/` or `#` in a password moves the rest of it to where it would be shown.
        for parts in map(URL, amqp_nodes(url)):
            if parts.scheme not in ("amqp", "amqps") or "@" in parts.raw_path + parts.raw_fragment:
                raise ConfigError(_URL_FORM)
        self._url = url
        self._connection: AbstractConnection | None = None
        self._resources = AsyncExitStack()
        self._lock = asyncio.Lock()
        self._open = False
        self._found_namespace = False

    async def open(self) -> None:
        """Connect, and raise Unreachable without trying again."""
        self._open = True
        try:
            await self._connected()
        except FAULTS as error:
            self._open = False
            raise self.unreachable(error) from None

    async def close(self) -> None:
        self._open = False
        await self._resources.aclose()

    async def inbox(
        self, purpose: str, deliver: Callable[[DeliveredMessage], None], prefetch: int | None = None
    ) -> Inbox:
        """Declare a private queue and consume it. With `prefetch`, deliveries must be acknowledged."""
        outer = await (await self._connected()).channel(on_return_raises=True)
        channel = await outer.get_underlay_channel()
        inbox = Inbox(channel, f"{self.names.tenant_prefix(self.tenant)}{purpose}.{secrets.token_hex(12)}")
        channel.closing.add_done_callback(lambda closed: inbox.lose(closed.cancelled() or closed.exception()))
        channel.on_consumer_cancel_callbacks.add(inbox.lose)  # Someone has deleted the queue.

        async def on_message(message: DeliveredMessage) -> None:
            deliver(message)

        try:
            await channel.queue_declare(inbox.queue, exclusive=True, auto_delete=True)
            if prefetch:
                await channel.basic_qos(prefetch_count=prefetch)
            await channel.basic_consume(inbox.queue, on_message, no_ack=not prefetch)
        except BaseException:
            await inbox.close()
            raise
        return inbox

    @contextmanager
    def lasting_faults(self) -> Iterator[None]:
        """Turn the faults that a retry would not cure into errors that say what is wrong."""
        try:
            yield
            self._found_namespace = True
        except (ChannelNotFoundEntity, PublishError):
            if self._found_namespace:
                raise  # RabbitMQ has lost its queues, and the workers will declare them again.
            raise NoWorker(
                f"no worker has run in namespace {self.names.namespace!r} at {self.address}; "
                "start `hpc-broker worker`, or check `namespace` and `amqp_url`"
            ) from None
        except (ChannelAccessRefused, ChannelPreconditionFailed) as error:
            raise Refusal(
                Code.FORBIDDEN,
                f"RabbitMQ does not let {self.login!r} do this as tenant {self.tenant!r}: {error.args[-1]}",
            ) from None

    def unreachable(self, error: BaseException | None) -> Unreachable:
        if isinstance(error, AuthenticationError | ProbableAuthenticationError):
            return Unreachable(f"RabbitMQ at {self.address} refused the login; check `amqp_url`")
        if isinstance(error, InvalidFrameError) and "OpenOk" in str(error):  # aiormq drops RabbitMQ's words.
            return Unreachable(
                f"RabbitMQ at {self.address} has no such virtual host, or keeps {self.login!r} out of it"
            )
        cause = str(error or "") or "it does not answer"
        return Unreachable(f"cannot reach RabbitMQ at {self.address}: {cause}")

    async def _connected(self) -> AbstractConnection:
        async with self._lock:
            if not self._open:
                raise ClientError("the client is not open; use it inside `async with Client() as client`")
            current = self._connection
            if current is None or current.transport is None or current.transport.connection.is_closed:
                await self._resources.aclose()
                current = self._connection = await self._resources.enter_async_context(
                    connection.connect(self._url, f"hpc-broker client ({self.tenant})")
                )
            return current
