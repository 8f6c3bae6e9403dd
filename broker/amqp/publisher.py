"""Publishing many small JSON messages, persistent and confirmed.

aiormq encodes field by field and makes a system call for each message, which was a third of a worker's time
in a burst. Here all that is published in one turn of the event loop is packed directly, and written at once.
"""

from collections.abc import Mapping
from contextlib import suppress
from struct import pack

from aiormq import Channel
from aiormq.abc import ChannelFrame
from aiormq.exceptions import ChannelInvalidStateError

from broker.amqp import codec

# From AMQP 0-9-1.
_METHOD, _HEADER, _BODY = 1, 2, 3
_BASIC, _PUBLISH = 60, 40
_CONTENT_TYPE, _HEADERS, _DELIVERY_MODE, _MESSAGE_ID = 0x8000, 0x2000, 0x1000, 0x0080
_PERSISTENT = b"\x02"


def _short(text: str) -> bytes:
    data = text.encode()
    return pack("B", len(data)) + data


def _long(data: bytes) -> bytes:
    return pack(">I", len(data)) + data


class Publisher:
    """It must be the only one to publish on its channel, which has confirms."""

    def __init__(self, channel: Channel, exchange: str) -> None:
        self._channel = channel
        self._method = pack(">HHH", _BASIC, _PUBLISH, 0) + _short(exchange)
        self._content_type = _short(codec.JSON)
        self._frames: list[bytes] = []

    async def publish(
        self, routing_key: str, message_id: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        """Returns on RabbitMQ's confirm, and raises DeliveryError on its refusal."""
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
        with suppress(ChannelInvalidStateError):  # closing has failed the confirms
            async with self._channel.lock:
                frames, self._frames = self._frames, []
                await self._channel.write_queue.put(ChannelFrame(b"".join(frames), should_close=False))
