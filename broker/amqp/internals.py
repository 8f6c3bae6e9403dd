"""Everything that relies on the internals of aiormq or pamqp. Check it before raising their upper bounds."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from struct import pack, unpack_from
from typing import Any

from aiormq import Channel, Connection
from aiormq.abc import ChannelFrame, DeliveredMessage, ExceptionType, TimeoutType
from aiormq.exceptions import ChannelInvalidStateError
from pamqp import commands, decode
from pamqp.header import ContentHeader

from broker.amqp import codec

# The header under which a consumer finds which properties could not be decoded.
FAULT_HEADER = "x-hpc-undecodable"

# From AMQP 0-9-1.
_METHOD, _HEADER, _BODY = 1, 2, 3
_BASIC, _PUBLISH = 60, 40
_CONTENT_TYPE, _HEADERS, _DELIVERY_MODE, _MESSAGE_ID = 0x8000, 0x2000, 0x1000, 0x0080
_PERSISTENT = b"\x02"
# A consuming channel reads ahead by this many frames. Each has up to 128 KiB, so this bounds their memory.
_BUFFERED_FRAMES = 100


def _short(text: str) -> bytes:
    data = text.encode()
    return pack("B", len(data)) + data


def _long(data: bytes) -> bytes:
    return pack(">I", len(data)) + data


class Publisher:
    """Publishes many small JSON messages, persistent and confirmed, on a channel that nothing else uses.

    aiormq encodes field by field and makes a system call for each message. This packs the frames directly
    and writes all those of one turn of the event loop at once, which takes about a third of the CPU time.
    """

    def __init__(self, channel: Channel, exchange: str) -> None:
        self._channel = channel
        self._method = pack(">HHH", _BASIC, _PUBLISH, 0) + _short(exchange)
        self._content_type = _short(codec.JSON)
        self._frames: list[bytes] = []

    async def publish(
        self, routing_key: str, message_id: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        """Return when RabbitMQ confirms the message. Raises DeliveryError if it refuses."""
        channel = self._channel
        if channel.is_closed:
            raise ChannelInvalidStateError("the channel is closed")
        table = b"".join([_short(name) + b"S" + _long(value.encode()) for name, value in headers.items()])
        header = pack(">HHQH", _BASIC, 0, len(body), _CONTENT_TYPE | _HEADERS | _DELIVERY_MODE | _MESSAGE_ID)
        most = channel.max_content_size
        frames = [
            (_METHOD, self._method + _short(routing_key) + b"\0"),
            (_HEADER, header + self._content_type + _long(table) + _PERSISTENT + _short(message_id)),
            *((_BODY, body[start : start + most]) for start in range(0, len(body), most)),
        ]
        if not self._frames:
            channel.create_task(self._write())
        self._frames += [pack(">BH", kind, channel.number) + _long(data) + b"\xce" for kind, data in frames]
        channel.delivery_tag += 1
        channel.confirmations[channel.delivery_tag] = confirmed = channel.create_future()
        await confirmed

    async def _write(self) -> None:
        with suppress(ChannelInvalidStateError):  # Closing the channel has failed the confirms already.
            async with self._channel.lock:
                frames, self._frames = self._frames, []
                await self._channel.write_queue.put(ChannelFrame(b"".join(frames), should_close=False))


async def consume(
    channel: Channel, queue: str, deliver: Callable[[DeliveredMessage], None], allowed: asyncio.Event
) -> None:
    """Call `deliver` directly for each message on this channel, since aiormq would start a task for each.

    While `allowed` is clear no further message is read, which pauses the channel's whole connection. RabbitMQ
    limits unacknowledged deliveries by their number alone, so this is how to limit their bytes.
    """

    async def on_deliver(frame: commands.Basic.Deliver) -> None:
        await allowed.wait()
        header = await channel._get_frame()
        assert isinstance(header, ContentHeader)
        deliver(await channel._read_content(frame, header))

    async def unused(_: DeliveredMessage) -> None:
        raise AssertionError("aiormq no longer passes deliveries to `_on_deliver_frame`")

    # With aiormq's buffer of 10 frames, the event loop would take a turn for every third message.
    channel.frames._maxsize = _BUFFERED_FRAMES  # type: ignore[attr-defined]
    channel._on_deliver_frame = on_deliver  # type: ignore[method-assign]
    await channel.basic_consume(queue, unused)


def fail_calls_on_silence(connection: Connection) -> None:
    """Make the calls in flight raise ConnectionError when aiormq gives up on this connection's heartbeats.

    aiormq gives up by cancelling its reader, and passes that CancelledError on to every caller. A service
    would then end as if it had been told to, with nothing in the log and nothing to start it again.
    """
    close = connection.close

    async def close_with_cause(
        exc: ExceptionType | None = asyncio.CancelledError, timeout: TimeoutType = None
    ) -> None:
        # An orderly close passes the class, and only the cancelled reader passes an instance.
        if isinstance(exc, asyncio.CancelledError):
            exc = ConnectionError("the connection to RabbitMQ has gone silent")
        await close(exc, timeout)

    connection.close = close_with_cause  # type: ignore[method-assign]


@functools.cache
def tolerate_undecodable_properties() -> None:
    """Keep a message with undecodable properties from closing the connection that receives it.

    pamqp decodes properties while it reads the socket, so an error there would close the connection before
    any consumer runs, and again at each redelivery. This patches pamqp for the whole process. Only the
    broker's own programs may call it, and never the client library.
    """

    def short_string(value: bytes) -> tuple[int, str]:
        end = value[0] + 1
        return end, value[1:end].decode(errors="replace")

    @functools.lru_cache(64)
    def present(flags: int) -> list[tuple[str, str]]:
        known = commands.Basic.Properties
        return [(name, known.amqp_type(name)) for name in known.__slots__ if flags & known.flags[name]]

    def unmarshal_deliver(self: commands.Basic.Deliver, data: bytes) -> None:
        """pamqp's general loop over the fields takes three times as long."""
        at, self.consumer_tag = short_string(data)
        self.delivery_tag, self.redelivered = unpack_from(">Q?", data, at)
        used, self.exchange = short_string(rest := data[at + 9 :])
        _, self.routing_key = short_string(rest[used:])

    def unmarshal(self: commands.Basic.Properties, flags: int, data: bytes) -> None:
        faults = []
        for name, kind in present(flags):
            try:
                used, value = decode.by_type(data, kind)
                setattr(self, name, value)
            except Exception as error:
                # Step over it, so that `reply_to` and `user_id` are still read.
                faults.append(f"`{name}` ({type(error).__name__})")
                used = 4 + int.from_bytes(data[:4]) if kind == "table" else 8
            data = data[used:]
        if self.delivery_mode not in (None, 1, 2):
            faults.append(f"`delivery_mode` ({self.delivery_mode})")
            self.delivery_mode = 2
        if faults:
            self.headers = {**(self.headers or {}), FAULT_HEADER: ", ".join(faults)}

    methods: dict[str, Any] = decode.METHODS
    methods["shortstr"] = short_string
    commands.Basic.Deliver.unmarshal = unmarshal_deliver  # type: ignore[method-assign, assignment]
    commands.Basic.Properties.unmarshal = unmarshal  # type: ignore[method-assign, assignment]
