"""The asynchronous client."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from datetime import datetime
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Self

import msgspec

from broker import config
from broker.client.calls import IN_FLIGHT, Calls, JobLike, Stream, TraceSource, several
from broker.client.downloads import Download
from broker.client.endings import Endings
from broker.client.events import EventStream
from broker.client.retrying import until_answered
from broker.client.transport import Transport
from broker.messages.events import JobState, StateFields, TaskState
from broker.messages.fields import NO_DOT_IN_ID, JobId, Name
from broker.messages.http import Identity
from broker.messages.replies import Events, Files, JobStatus, Log
from broker.messages.requests import MAX_FETCH_BYTES, MAX_LOG_BYTES, History
from broker.messages.selection import Selection
from broker.messages.states import Code, Refusal, State

# Up to this many jobs are asked for one by one, because a worker answers `get` ahead of `list`.
_FEW = 8


class Client(Calls):
    """A tenant's connection to the broker: `async with Client() as client`. Tasks may share it.

    `amqp_url` and `namespace` default to the configuration's. `timeout` is how many seconds a request may
    wait for its reply. `traceparent` and `tracestate` are called for each request, to get the W3C trace
    context to send.

    With `url` and `token`, it uses the HTTP API instead of RabbitMQ, and the token decides the tenant.
    """

    def __init__(
        self,
        amqp_url: str | None = None,
        tenant: str | None = None,
        namespace: str | None = None,
        *,
        url: str | None = None,
        token: str | Callable[[], str] | None = None,
        timeout: float = 60,
        traceparent: TraceSource | None = None,
        tracestate: TraceSource | None = None,
    ) -> None:
        self.tenant = config.DEFAULT_TENANT if tenant is None else tenant
        if tenant != config.ALL_TENANTS:
            _routing_word("tenant", self.tenant, Name)
        if url := http_url(amqp_url, url):
            self.namespace = namespace or ""  # The worker names it when the client connects.
            transport = _http_transport(url, token, tenant, timeout, self._identified)
        else:
            amqp_url, namespace = with_defaults(amqp_url, namespace)
            self.namespace = _routing_word("namespace", namespace, Name)
            transport = _transport(amqp_url, namespace, self.tenant, timeout)
        super().__init__(transport, traceparent, tracestate)
        self._endings = Endings(self._transport.feed(), self._get_many)

    def _identified(self, identity: Identity) -> None:
        self.tenant, self.namespace = identity.tenant, identity.namespace

    async def __aenter__(self) -> Self:
        await self._transport.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.close()
        await self._endings.close()

    async def submit_many(
        self,
        jobs: Mapping[str, JobLike] | Iterable[tuple[str, JobLike]],
        *,
        traceparent: str | None = None,
        tracestate: str | None = None,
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
                    results[position] = await self.submit(
                        job_id, job, traceparent=traceparent, tracestate=tracestate
                    )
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
        return (await self.wait_many([job_id], timeout=timeout))[0]

    async def wait_many(self, job_ids: Iterable[str], *, timeout: float | None = None) -> list[JobStatus]:
        """The jobs once all have ended, in the order given."""
        wanted = several(job_ids)
        async with asyncio.timeout(timeout), aclosing(self.as_ended(wanted)) as endings:
            ended = {status.job_id: status async for status in endings}
        return [ended[job_id] for job_id in wanted]

    def as_ended(self, job_ids: Iterable[str]) -> AsyncGenerator[JobStatus]:
        """Each of the jobs as it ends."""
        if self.tenant == config.ALL_TENANTS:
            raise Refusal(Code.INVALID, "two tenants may use the same job id, so waiting needs one tenant")
        return self._endings.as_ended(_routing_word("job_id", job_id, JobId) for job_id in several(job_ids))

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
            job_ids=frozenset(_routing_word("job_id", job_id, JobId) for job_id in several(job_ids)),
            states=chosen,
            cluster=cluster and _routing_word("cluster", cluster, Name),
            labels=dict(labels or {}),
            tasks=tasks,
            operators=operators,
        )
        return EventStream(
            self._transport.feed(), self._history_page, selection, since, self.tenant != config.ALL_TENANTS
        )

    async def follow(
        self,
        job_id: str,
        stream: Stream = "stdout",
        *,
        index: int | None = None,
        attempt: int | None = None,
        offset: int = 0,
        lines: int | None = None,
        interval: float = 1,
    ) -> AsyncGenerator[Log]:
        """The output piece by piece, to the end of the job or of one `attempt`. Outages are waited out."""
        read = partial(self.logs, job_id, stream, index=index, attempt=attempt, max_bytes=MAX_LOG_BYTES)
        await self.get(job_id, index=index)  # This raises at once for a wrong id or a missing worker.
        piece = await until_answered(partial(read, offset=offset, lines=lines))
        while True:
            if piece.text:
                yield piece
            if piece.end:
                return
            if not piece.text or piece.next_offset >= piece.size:
                await asyncio.sleep(interval)
            last, piece = piece, await until_answered(partial(read, offset=piece.next_offset))
            if attempt is None and piece.attempt > last.attempt:
                # A retry writes a new file. What is left of the earlier ones comes first.
                for number in range(last.attempt, piece.attempt):
                    start = last.next_offset if number == last.attempt else 0
                    async for rest in self.follow(job_id, stream, index=index, attempt=number, offset=start):
                        if rest.attempt == number:
                            yield rest
                piece = await until_answered(partial(read, attempt=piece.attempt))
                piece.end = False  # That told only of the attempt's end, and the job may go on.

    async def results(self, job_id: str) -> dict[int | None, StateFields]:
        """The final event of each finished task, with its `result`, by index. A plain job's key is None."""
        ends = [
            event
            for event in await self.history(job_id)
            if isinstance(event, JobState | TaskState) and event.state.final
        ]
        tasks = sorted((end for end in ends if isinstance(end, TaskState)), key=lambda end: end.index)
        by_index: dict[int | None, StateFields] = {end.index: end for end in tasks}
        return {None: ends[-1]} if ends and not tasks else by_index

    async def fetch(
        self, job_id: str, directory: str | PathLike[str], *, path: str | None = None
    ) -> list[Path]:
        """Download a finished job's outputs, or the file or folder at `path`. Returns the new files."""
        ask = partial(self._ask, Files, "fetch", job_id=job_id, path=path, max_bytes=MAX_FETCH_BYTES)
        with closing(Download(Path(directory))) as download:
            cursor = None
            while True:
                page = await ask(cursor=cursor)
                await asyncio.to_thread(download.add, page.pieces)
                if not (cursor := page.next_cursor):
                    return download.saved

    async def _get_many(self, job_ids: Sequence[str]) -> list[JobStatus]:
        """Return what `get` would for each job, with one `list` request for as many as possible."""
        listed = await self.list(job_ids=job_ids) if len(job_ids) > _FEW else []
        found = {job.job_id: job for job in listed if not _is_abridged(job)}
        # For a job that does not exist, `get` raises the refusal.
        gets = [asyncio.create_task(self.get(job_id)) for job_id in job_ids if job_id not in found]
        try:
            found.update((job.job_id, job) for job in await asyncio.gather(*gets))
        finally:
            await _cancel_all(gets)
        return [found[job_id] for job_id in job_ids]

    async def _history_page(self, request: History) -> Events:
        return await self._ask(
            Events, "history", job_id=request.job_id, since=request.since, cursor=request.cursor
        )


def http_url(amqp_url: str | None, url: str | None) -> str | None:
    """The URL of the HTTP API, if that is the way to the workers."""
    if amqp_url and url:
        raise Refusal(Code.INVALID, "give `amqp_url` or `url`, not both")
    if amqp_url:
        return amqp_url if amqp_url.startswith(("http://", "https://")) else None
    return url or os.environ.get("HPC_BROKER_URL")


def with_defaults(amqp_url: str | None, namespace: str | None) -> tuple[str, str]:
    """Take what is not given from the configuration."""
    if amqp_url is None or namespace is None:
        settings = config.load()
        return amqp_url or settings.amqp_url, namespace or settings.namespace
    return amqp_url, namespace


def _transport(amqp_url: str, namespace: str, tenant: str, timeout: float) -> Transport:
    # Each transport's libraries are slow to load, so only the one in use is imported.
    from broker.client.amqp import AmqpTransport

    return AmqpTransport(amqp_url, namespace, tenant, timeout)


def _http_transport(
    url: str,
    token: str | Callable[[], str] | None,
    tenant: str | None,
    timeout: float,
    on_identity: Callable[[Identity], None],
) -> Transport:
    from broker.client.http import HttpTransport

    if not (token := token or os.environ.get("HPC_BROKER_TOKEN")):
        raise Refusal(Code.INVALID, "the HTTP API needs a token; set HPC_BROKER_TOKEN")
    return HttpTransport(url, token, tenant, timeout, on_identity)


def _is_abridged(listed: JobStatus) -> bool:
    """Whether `get` has more to say than `list`, which names only the first of a job's output files."""
    return bool(listed.outputs and listed.outputs.count > len(listed.outputs.files))


def _routing_word(field: str, value: str, kind: object) -> str:
    """Validate a value here because it goes into routing keys, where `.`, `*` and `#` have a meaning."""
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        longest = 128 if kind is JobId else 32
        rule = f"up to {longest} letters, digits, `_` and `-`, starting with a letter or digit"
        hint = f". {NO_DOT_IN_ID}" if kind is JobId and "." in str(value) else ""
        raise Refusal(Code.INVALID, f"`{field}` must be {rule}, but is {str(value)[:200]!r}{hint}") from None
    return value


async def _cancel_all(tasks: Iterable[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
