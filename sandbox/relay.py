"""A TCP relay on loopback that can be slow, silent, cut or closed."""

import asyncio
import contextlib
import socket
import struct
import threading
from collections.abc import Coroutine
from typing import Self
from urllib.parse import urlsplit

from sandbox import ports

_CHUNK = 256 * 1024
# When this many chunks are in flight in one direction, the sender waits, as on a real network.
_WINDOW = 4096


def _reset(writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):  # The socket may already be closed.
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.transport.abort()


class Relay:
    """Runs in a thread of its own, so it serves both blocking and asyncio callers.

    `delay` is in seconds, applies in each direction, and may be changed at any time.
    """

    def __init__(self, target_port: int, delay: float = 0.0) -> None:
        self.target_port = target_port
        self.delay = delay
        self.port = ports.reserve()
        self.connections = 0
        """How many have been accepted so far."""
        self._thread: threading.Thread | None = None
        self._listener: socket.socket | None = None
        self._links: set[asyncio.Task[None]] = set()

    def through(self, url: str) -> str:
        """The same URL with the relay's port."""
        parts = urlsplit(url)
        return parts._replace(netloc=f"{parts.netloc.rpartition(':')[0]}:{self.port}").geturl()

    def start(self) -> Self:
        if self._thread is None:
            self._loop = asyncio.SelectorEventLoop()
            self._flowing = asyncio.Event()
            self._flowing.set()
            self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            self._thread.start()
            self.accept()
        return self

    def stop(self) -> None:
        if self._thread is not None:
            self.refuse()
            self.cut()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._thread = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def cut(self) -> None:
        """Reset every open connection, losing what is in flight. New ones still work."""
        self._call(self._cut())

    def freeze(self) -> None:
        """Go silent: connections stay open and new ones are taken, but nothing passes."""
        self._call(self._set_flowing(False))

    def thaw(self) -> None:
        """Deliver what was held back, and carry on."""
        self._call(self._set_flowing(True))

    def refuse(self) -> None:
        """Close the port. Open connections go on."""
        self._call(self._close_port())

    def accept(self) -> None:
        self._call(self._open_port())

    def _call(self, step: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(step, self._loop).result()

    async def _set_flowing(self, flowing: bool) -> None:
        if flowing:
            self._flowing.set()
        else:
            self._flowing.clear()

    async def _open_port(self) -> None:
        if self._listener is None:
            self._listener = socket.create_server((ports.HOST, self.port))
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._take, self._listener)

    async def _close_port(self) -> None:
        if self._listener is not None:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    async def _cut(self) -> None:
        await asyncio.sleep(0)  # A task that has not started would not close its socket.
        links = list(self._links)
        for link in links:
            link.cancel()
        await asyncio.gather(*links, return_exceptions=True)
        await asyncio.sleep(0)  # Transports close their sockets on the next loop iteration.

    def _take(self, listener: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            client, _ = listener.accept()
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.connections += 1
            link = self._loop.create_task(self._link(client))
            self._links.add(link)
            link.add_done_callback(self._links.discard)

    async def _link(self, client: socket.socket) -> None:
        near_reader, near = await asyncio.open_connection(sock=client, limit=_CHUNK)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_reset, near)
            try:
                far_reader, far = await asyncio.open_connection(ports.HOST, self.target_port, limit=_CHUNK)
                on_failure.callback(_reset, far)
                async with asyncio.TaskGroup() as tasks:
                    for reader, writer in ((near_reader, far), (far_reader, near)):
                        flight: asyncio.Queue[tuple[float, bytes | OSError]]
                        flight = asyncio.Queue(_WINDOW)
                        tasks.create_task(self._receive(reader, flight))
                        tasks.create_task(self._deliver(flight, writer))
                for writer in (near, far):
                    writer.close()
                    await writer.wait_closed()
            except* OSError:
                await self._flowing.wait()  # A frozen connection does not report failures either.

    async def _receive(
        self, reader: asyncio.StreamReader, flight: asyncio.Queue[tuple[float, bytes | OSError]]
    ) -> None:
        while True:
            await self._flowing.wait()
            item: bytes | OSError
            try:
                item = await reader.read(_CHUNK)
            except OSError as error:
                item = error  # The error is delivered after the data that came before it.
            await flight.put((self._loop.time() + self.delay, item))
            if not item or isinstance(item, OSError):
                return

    async def _deliver(
        self, flight: asyncio.Queue[tuple[float, bytes | OSError]], writer: asyncio.StreamWriter
    ) -> None:
        while True:
            due, item = await flight.get()
            await asyncio.sleep(due - self._loop.time())
            await self._flowing.wait()
            if isinstance(item, OSError):
                raise item
            if not item:
                writer.write_eof()
                return
            writer.write(item)
            await writer.drain()
