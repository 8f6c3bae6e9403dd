"""A method for each type of request. All of them go through `request`."""

import asyncio
import builtins
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, TypeVar

from broker.client.encoding import encode
from broker.client.errors import ClientError
from broker.client.events import known_events
from broker.client.transport import Transport
from broker.messages.events import Event
from broker.messages.inventory import ClusterInfo
from broker.messages.job import Changes, Job
from broker.messages.operations import AuditEntry, TenantInfo
from broker.messages.replies import (
    Audit,
    BulkResult,
    Clusters,
    Error,
    Events,
    Explanation,
    JobCount,
    Jobs,
    JobStatus,
    Log,
    Nodes,
    PoolUsage,
    Reply,
    Tenants,
    UsageReport,
    UsageRow,
)
from broker.messages.requests import MAX_PAGE, Action, Filter, Request
from broker.messages.states import Refusal

R = TypeVar("R")
JobLike = Job | Mapping[str, Any]
FilterLike = Filter | Mapping[str, Any]
Stream = Literal["stdout", "stderr"]
TraceSource = Callable[[], str | None]

# This many requests keep the workers' batches full. Others wait their turn, and their timeout starts then.
IN_FLIGHT = 512


def several(values: Iterable[str]) -> list[str]:
    """Return the values as a list. A lone string is one value, and not a sequence of letters."""
    return [values] if isinstance(values, str) else list(values)


class Calls:
    """Fields are sent as given. The worker validates them, because its version decides what is valid."""

    def __init__(
        self, transport: Transport, traceparent: TraceSource | None, tracestate: TraceSource | None
    ) -> None:
        self._transport = transport
        self._traceparent, self._tracestate = traceparent, tracestate
        # They are counted apart, so that a cancel never waits behind this client's own burst of submits.
        self._submits, self._others = asyncio.Semaphore(IN_FLIGHT), asyncio.Semaphore(IN_FLIGHT)

    async def request(
        self,
        request: Request | Mapping[str, Any],
        *,
        traceparent: str | None = None,
        tracestate: str | None = None,
    ) -> Reply:
        """Send any request. An `error` reply raises Refusal, and no reply raises a ClientError."""
        if traceparent is None and self._traceparent:
            traceparent = self._traceparent()
            tracestate = tracestate or (self._tracestate() if self._tracestate else None)
        trace = {"traceparent": traceparent, "tracestate": traceparent and tracestate}
        kind, body = encode(request)
        async with self._submits if kind == "submit" else self._others:
            reply = await self._transport.request(kind, body, {k: v for k, v in trace.items() if v})
        if isinstance(reply, Error):
            raise Refusal(reply.code, reply.message)
        return reply

    async def submit(
        self, job_id: str, job: JobLike, *, traceparent: str | None = None, tracestate: str | None = None
    ) -> JobStatus:
        """Have a job run once. The same job under the same id again returns the one that exists."""
        reply = await self.request(
            {"type": "submit", "job_id": job_id, "job": job}, traceparent=traceparent, tracestate=tracestate
        )
        return _expect(JobStatus, reply)

    async def get(self, job_id: str, *, index: int | None = None, request: bool = False) -> JobStatus:
        """A job, or one task of an array, as it stands now. `request` adds the job as it was submitted."""
        return await self._ask(JobStatus, "get", job_id=job_id, index=index, request=request or None)

    async def list(
        self,
        *,
        states: Iterable[str] = (),
        cluster: str | None = None,
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        native_id: str | None = None,
        job_ids: Iterable[str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        ended_since: datetime | None = None,
        ended_until: datetime | None = None,
        limit: int | None = None,
    ) -> builtins.list[JobStatus]:
        """The tenant's jobs, newest first: all that match, or the first `limit`.

        `since` and `until` go by acceptance. With `ended_since` or `ended_until`, the latest to end is first.
        """
        filters = {
            "states": several(states),
            "cluster": cluster,
            "labels": labels,
            "name": name,
            "native_id": native_id,
            "job_ids": None if job_ids is None else several(job_ids),
            "since": since,
            "until": until,
            "ended_since": ended_since,
            "ended_until": ended_until,
        }
        jobs: builtins.list[JobStatus] = []
        cursor = None
        while True:
            size = MAX_PAGE if limit is None else min(MAX_PAGE, limit - len(jobs))
            page = await self._ask(Jobs, "list", limit=size, cursor=cursor, **filters)
            jobs += page.jobs
            if not (cursor := page.next_cursor) or len(jobs) == limit:
                return jobs

    async def history(
        self, job_id: str | None = None, *, since: datetime | None = None
    ) -> builtins.list[Event]:
        """Past events, oldest first: one job's changes of state, or all the tenant's events."""
        events: builtins.list[Event] = []
        cursor = None
        while True:
            page = await self._ask(Events, "history", job_id=job_id, since=since, cursor=cursor)
            events += known_events(page)
            if not (cursor := page.next_cursor):
                return events

    async def cancel(
        self,
        job_id: str,
        *,
        indexes: Iterable[int] | None = None,
        if_seq: int | None = None,
        request_id: str | None = None,
    ) -> JobStatus:
        """End a job, or some tasks of an array. Like every control, it returns once it is recorded."""
        chosen = None if indexes is None else [*indexes]
        return await self._ask(
            JobStatus, "cancel", job_id=job_id, indexes=chosen, if_seq=if_seq, request_id=request_id
        )

    async def cancel_labelled(self, labels: Mapping[str, str], *, request_id: str | None = None) -> Jobs:
        """End every unfinished job that has all these labels. `matched` says how many there are."""
        return await self._ask(Jobs, "cancel", labels=labels, request_id=request_id)

    async def hold(
        self, job_id: str, *, if_seq: int | None = None, request_id: str | None = None
    ) -> JobStatus:
        """Keep a job from starting."""
        return await self._ask(JobStatus, "hold", job_id=job_id, if_seq=if_seq, request_id=request_id)

    async def release(
        self, job_id: str, *, if_seq: int | None = None, request_id: str | None = None
    ) -> JobStatus:
        """Let a held job start."""
        return await self._ask(JobStatus, "release", job_id=job_id, if_seq=if_seq, request_id=request_id)

    async def signal(
        self, job_id: str, signal: str | int, *, if_seq: int | None = None, request_id: str | None = None
    ) -> JobStatus:
        """Send a signal, such as `"USR1"` or `signal.SIGUSR1`, to the running script."""
        name = getattr(signal, "name", str(signal))  # Signal numbers differ between systems.
        return await self._ask(
            JobStatus, "signal", job_id=job_id, signal=name, if_seq=if_seq, request_id=request_id
        )

    async def update(
        self,
        job_id: str,
        changes: Changes | Mapping[str, Any],
        *,
        if_seq: int | None = None,
        request_id: str | None = None,
    ) -> JobStatus:
        """Change a job's cluster, queue, QOS or resources. A `job.updated` or `refused` event follows."""
        return await self._ask(
            JobStatus, "update", job_id=job_id, changes=changes, if_seq=if_seq, request_id=request_id
        )

    async def rerun(
        self,
        job_id: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        changes: Changes | Mapping[str, Any] | None = None,
        force: bool = False,
        request_id: str | None = None,
    ) -> Jobs:
        """Make anew a job that did not complete, or all such with these labels, and their descendants."""
        return await self._ask(
            Jobs, "rerun", job_id=job_id, labels=labels, changes=changes, force=force, request_id=request_id
        )

    async def count(self, filter: FilterLike, *, action: Action | None = None) -> JobCount:
        """How many jobs pass these filters of `list`, or how many of them `bulk` would act on."""
        return await self._ask(JobCount, "count", filter=filter, action=action)

    async def bulk(
        self,
        action: Action,
        filter: FilterLike,
        *,
        changes: Changes | Mapping[str, Any] | None = None,
        on_piece: Callable[[BulkResult], None] | None = None,
    ) -> BulkResult:
        """Cancel, hold, release or rerun every job that passes these filters of `list`.

        It takes up to 1,000 jobs at a time, and calls `on_piece` after each piece. If it raises, the earlier
        pieces have been recorded, and the call can be repeated.
        """
        total, cursor = BulkResult(done=0, skipped=0), None
        while True:
            piece = await self._ask(
                BulkResult, "bulk", action=action, filter=filter, changes=changes, cursor=cursor
            )
            total.done, total.skipped = total.done + piece.done, total.skipped + piece.skipped
            total.refusals += piece.refusals
            if on_piece:
                on_piece(piece)
            if not (cursor := piece.next_cursor):
                return total

    async def drain(self, cluster: str, reason: str | None = None, *, move: bool = False) -> None:
        """For operators: stop submitting to a cluster. `move` sends the jobs that can go elsewhere away."""
        await self._ask(Clusters, "drain", cluster=cluster, reason=reason, move=move)

    async def pause(self, tenant: str, reason: str | None = None) -> None:
        """For operators: stop submitting a tenant's jobs."""
        await self._ask(Tenants, "pause", tenant=tenant, reason=reason)

    async def resume(self, cluster: str | None = None, *, tenant: str | None = None) -> None:
        """For operators: undo the drain of a cluster, or the pause of a tenant."""
        await self._ask(Clusters if cluster else Tenants, "resume", cluster=cluster, tenant=tenant)

    async def tenants(self) -> builtins.list[TenantInfo]:
        """The tenant's budget, pause and unfinished jobs. An operator may ask for every tenant's."""
        return (await self._ask(Tenants, "tenants")).tenants

    async def audit(
        self,
        *,
        user: str | None = None,
        request: str | None = None,
        job_id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
    ) -> builtins.list[AuditEntry]:
        """For operators: who has sent which control requests, newest first. All, or the first `limit`."""
        filters = {"user": user, "request": request, "job_id": job_id, "since": since, "until": until}
        entries: builtins.list[AuditEntry] = []
        cursor = None
        while True:
            size = MAX_PAGE if limit is None else min(MAX_PAGE, limit - len(entries))
            page = await self._ask(Audit, "audit", limit=size, cursor=cursor, **filters)
            entries += page.entries
            if not (cursor := page.next_cursor) or len(entries) == limit:
                return entries

    async def usage(
        self,
        group_by: Iterable[str] = (),
        *,
        cluster: str | None = None,
        account: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> builtins.list[UsageRow]:
        """What finished jobs consumed, by any of `tenant`, `cluster`, `account`, `day` and `label:<key>`."""
        filters = {"cluster": cluster, "account": account, "labels": labels, "since": since, "until": until}
        return (await self._ask(UsageReport, "usage", group_by=several(group_by), **filters)).rows

    async def pool_usage(
        self,
        *,
        cluster: str | None = None,
        account: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> builtins.list[PoolUsage]:
        """What the finished allocations of pools held, and how much of that no job used."""
        filters = {"cluster": cluster, "account": account, "since": since, "until": until}
        return (await self._ask(UsageReport, "usage", **filters)).pools

    async def clusters(self) -> builtins.list[ClusterInfo]:
        """The clusters that the tenant may use, with their health, load and queues."""
        return (await self._ask(Clusters, "clusters")).clusters

    async def nodes(self, cluster: str) -> Nodes:
        """A cluster's nodes, and the age of the listing."""
        return await self._ask(Nodes, "nodes", cluster=cluster)

    async def explain(self, job: str | JobLike, *, confirm: bool = False) -> Explanation:
        """Given a job, where it could start. Given the id of a submitted one, why it waits."""
        subject = {"job_id" if isinstance(job, str) else "job": job}
        return await self._ask(Explanation, "explain", confirm=confirm, **subject)

    async def logs(
        self,
        job_id: str,
        stream: Stream = "stdout",
        *,
        index: int | None = None,
        attempt: int | None = None,
        offset: int = 0,
        lines: int | None = None,
        max_bytes: int | None = None,
    ) -> Log:
        """One piece of a job's output, from a byte `offset` or the last `lines`."""
        where = {"index": index, "attempt": attempt, "offset": offset, "lines": lines, "max_bytes": max_bytes}
        return await self._ask(Log, "logs", job_id=job_id, stream=stream, **where)

    async def _ask(self, expected: type[R], kind: str, **fields: object) -> R:
        given = {name: value for name, value in fields.items() if value is not None}
        return _expect(expected, await self.request({"type": kind, **given}))


def _expect(expected: type[R], reply: Reply) -> R:
    if not isinstance(reply, expected):
        raise ClientError(f"expected {expected.__name__} in reply, but got {type(reply).__name__}")
    return reply
