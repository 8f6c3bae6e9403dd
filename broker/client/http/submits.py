"""Sending the submits of concurrent tasks in batches, which costs far less than a call for each."""

import asyncio
from collections.abc import Mapping

import msgspec

from broker.client.http.connection import Connection
from broker.messages.http import Results
from broker.messages.replies import Error, Reply

# This is half the submits that a client has in flight, so one batch travels while another is recorded.
_BATCH = 256
_BATCH_BYTES = 512 * 1024
_RESULTS = msgspec.json.Decoder(Results)


class _Batch:
    def __init__(self) -> None:
        self.bodies: list[bytes] = []
        self.size = 0
        self.sending: asyncio.Task[Results | Error]


class Submits:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # A call has one trace context, so only submits with the same headers can share a batch.
        self._filling: dict[tuple[tuple[str, str], ...], _Batch] = {}

    async def send(self, body: bytes, headers: Mapping[str, str]) -> Reply:
        key = tuple(headers.items())
        batch = self._filling.get(key)
        if batch is None or len(batch.bodies) == _BATCH or batch.size + len(body) > _BATCH_BYTES:
            batch = self._filling[key] = _Batch()
            # The task starts once every task that is ready now has had its turn to add a submit.
            batch.sending = asyncio.create_task(self._post(key, batch))
            # If every sender has been cancelled, nobody else asks how the call ended, and asyncio would warn.
            batch.sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        position = len(batch.bodies)
        batch.bodies.append(body)
        batch.size += len(body)
        outcome = await asyncio.shield(batch.sending)
        return outcome if isinstance(outcome, Error) else outcome.results[position]

    async def _post(self, key: tuple[tuple[str, str], ...], batch: _Batch) -> Results | Error:
        if self._filling.get(key) is batch:
            del self._filling[key]
        return await self._connection.post(
            "jobs", b'{"jobs":[%b]}' % b",".join(batch.bodies), dict(key), _RESULTS
        )
