"""A relay whose connections can die without a word, at once or at chosen bytes."""

import asyncio
from collections import Counter
from contextvars import ContextVar
from types import SimpleNamespace

from sandbox.relay import Relay

_connection = ContextVar("connection")


class Wire(Relay):
    """A stranded connection passes nothing more, not even its closing. New connections work."""

    def __init__(self, target_port):
        super().__init__(target_port)
        self.tripped = False
        self._patterns = ()
        self._progress = Counter()
        self._open, self._stranded = set(), set()

    def strand(self):
        """As when a firewall forgets its connections, or a server's address moves to another machine."""
        self._stranded |= set(self._open)

    def strand_after(self, *patterns):
        """Strand the first connection on which the client sends these, in order, and set `tripped`.

        The server gets everything up to the last byte of the last pattern, and no answer comes back.
        """
        self.tripped, self._progress = False, Counter()
        self._patterns = patterns

    async def _link(self, client):
        _connection.set(connection := object())
        self._open.add(connection)
        try:
            await super()._link(client)
        finally:
            self._open.discard(connection)

    async def _deliver(self, flight, writer):
        outbound = writer.get_extra_info("peername")[1] == self.target_port

        async def get():
            due, item = await flight.get()
            if _connection.get() in self._stranded:
                await asyncio.Future()
            return due, self._scan(item) if outbound and isinstance(item, bytes) else item

        await super()._deliver(SimpleNamespace(get=get), writer)

    def _scan(self, data):
        connection, end = _connection.get(), 0
        while self._patterns:
            pattern = self._patterns[self._progress[connection]]
            if (start := data.find(pattern, end)) < 0:
                break
            end = start + len(pattern)
            self._progress[connection] += 1
            if self._progress[connection] == len(self._patterns):
                self._stranded.add(connection)
                self._patterns, self.tripped = (), True
                return data[:end]
        return data
