"""The asynchronous client."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Self

import msgspec

from broker import config
from broker.amqp.topology import Names
from broker.client.calls import Calls, JobLike, Stream, several
from broker.client.connection import Connection
from broker.client.endings import Endings
from broker.client.events import EventStream
from broker.client.feed import Feed
from broker.client.requester import IN_FLIGHT, Requester
from broker.client.retrying import until_answered
from broker.client.selection import Selection
from broker.messages.fields import JobId, Name
from broker.messages.replies import Events, JobStatus, Log
from broker.messages.requests import History
from broker.messages.states import Code, Refusal, State


class Client(Calls):
    """A tenant's connection to the broker: `async with Client() as client`. Tasks may share it.

    `amqp_url` and `namespace` default to the configuration's. `timeout` is how many seconds a request may
    wait for its reply. `traceparent` is called for each request, to get the W3C trace context to send.
    """

    def __init__(
        self,
        amqp_url: str | None = None,
        tenant: str = config.DEFAULT_TENANT,
        namespace: str | None = None,
        *,
        timeout: float = 60,
        traceparent: Callable[[], str | None] | None = None,
    ) -> None:
        if amqp_url is None or namespace is None:
            settings = config.load()
            amqp_url, namespace = amqp_url or settings.amqp_url, namespace or settings.namespace
        self.tenant = _routing_word("tenant", tenant, Name)
        self.namespace = _routing_word("namespace", namespace, Name)
        self._timeout = timeout
        self._link = Connection(amqp_url, Names(namespace), tenant)
        self._endings = Endings(Feed(self._link, timeout), tenant, self.get)
        super().__init__(Requester(self._link, timeout), traceparent)

    async def __aenter__(self) -> Self:
        await self._link.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._link.close()
        await self._endings.close()

    async def submit_many(
        self,
        jobs: Mapping[str, JobLike] | Iterable[tuple[str, JobLike]],
        *,
        traceparent: str | None = None,
        on_result: Callable[[str, JobStatus | Refusal], None] | None = None,
    ) -> list[JobStatus | Refusal]:
        """Submit with hundreds in flight. Each job gets a status or a Refusal, in the order given.

        `on_result` is called with each result. A ClientError ends the call, which can be repeated as it is.
        """
        pending = enumerate(jobs.items() if isinstance(jobs, Mapping) else jobs)
        results: dict[int, JobStatus | Refusal] = {}

        async def sender() -> None:
            for position, (job_id, job) in pending:
                try:
                    results[position] = await self.submit(job_id, job, traceparent=traceparent)
                except Refusal as refusal:
                    results[position] = refusal.with_traceback(None)
                if on_result:
                    on_result(job_id, results[position])

        senders = [asyncio.create_task(sender()) for _ in range(IN_FLIGHT)]
        try:
            await asyncio.gather(*senders)
        finally:
            await _cancel_all(senders)
        return [results[position] for position in range(len(results))]

    async def wait(self, job_id: str, *, timeout: float | None = None) -> JobStatus:
        """The job once it has ended, however it did and however long ago. Outages are waited out."""
        async with asyncio.timeout(timeout):
            return await self._endings.wait(_routing_word("job_id", job_id, JobId))

    async def wait_many(self, job_ids: Iterable[str], *, timeout: float | None = None) -> list[JobStatus]:
        """The jobs once all have ended, in the order given."""
        wanted = several(job_ids)
        async with asyncio.timeout(timeout):
            ended = {status.job_id: status async for status in self.as_ended(wanted)}
        return [ended[job_id] for job_id in wanted]

    async def as_ended(self, job_ids: Iterable[str]) -> AsyncGenerator[JobStatus]:
        """Each of the jobs as it ends."""
        waits = [asyncio.create_task(self.wait(job_id)) for job_id in dict.fromkeys(several(job_ids))]
        ended: asyncio.Queue[asyncio.Task[JobStatus]] = asyncio.Queue()
        for wait in waits:
            wait.add_done_callback(ended.put_nowait)
        try:
            for _ in waits:
                yield (await ended.get()).result()
        finally:
            await _cancel_all(waits)

    def events(
        self,
        job_ids: Iterable[str] = (),
        *,
        states: Iterable[str] = (),
        cluster: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        tasks: bool = True,
        operators: bool = False,
    ) -> EventStream:
        """The tenant's events that match every filter given, each once, from now or from `since`.

        `tasks` includes the events of arrays' tasks, and `operators` those about clusters and nodes.
        """
        if since is not None and since.utcoffset() is None:
            raise Refusal(Code.INVALID, "`since` needs a time zone")
        try:
            chosen = frozenset(State(state) for state in several(states))
        except ValueError as error:
            raise Refusal(Code.INVALID, f"`states`: {error}") from None
        selection = Selection(
            tenant=self.tenant,
            job_ids=frozenset(_routing_word("job_id", job_id, JobId) for job_id in several(job_ids)),
            states=chosen,
            cluster=cluster and _routing_word("cluster", cluster, Name),
            labels=dict(labels or {}),
            tasks=tasks,
            operators=operators,
        )
        return EventStream(Feed(self._link, self._timeout), self._history_page, selection, since)

    async def follow(
        self,
        job_id: str,
        stream: Stream = "stdout",
        *,
        index: int | None = None,
        offset: int = 0,
        lines: int | None = None,
        interval: float = 1,
    ) -> AsyncGenerator[Log]:
        """The job's output piece by piece, to the end of the job. Outages are waited out."""
        read = partial(self.logs, job_id, stream, index=index)
        await self.get(job_id, index=index)  # This raises at once for a wrong id or a missing worker.
        piece = await until_answered(partial(read, offset=offset, lines=lines))
        while True:
            if piece.text:
                yield piece
            if piece.end:
                return
            if not piece.text or piece.next_offset >= piece.size:
                await asyncio.sleep(interval)
            piece = await until_answered(partial(read, offset=piece.next_offset))

    async def _history_page(self, request: History) -> Events:
        return await self._ask(
            Events, "history", job_id=request.job_id, since=request.since, cursor=request.cursor
        )


def _routing_word(field: str, value: str, kind: object) -> str:
    """Validate a value here because it goes into routing keys, where `.`, `*` and `#` have a meaning."""
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        longest = 128 if kind is JobId else 32
        rule = f"up to {longest} letters, digits, `_` and `-`, starting with a letter or digit"
        raise Refusal(Code.INVALID, f"`{field}` must be {rule}, but is {str(value)[:200]!r}") from None
    return value


async def _cancel_all(tasks: Iterable[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
