"""Reading jobs' output for `logs` requests. However many ask, they take one shell between them."""

import asyncio
import time

import sqlalchemy as sa

from broker.database import jobs
from broker.database.wakeups import Wakeup
from broker.jobs import log_pieces
from broker.jobs.log_pieces import Span
from broker.jobs.model import JobRecord, Progress
from broker.messages.replies import Log
from broker.messages.requests import MAX_LOG_BYTES, Logs
from broker.messages.states import Code, Refusal
from broker.services.site.context import Context
from broker.spool import job_output as remote
from broker.spool.job_output import Wanted
from broker.ssh.login import SshError

# How far back from the end `lines` reaches.
MAX_TAIL_BYTES = 16 * 1024**2
# Polls and submissions share the connection, so one call may not keep it busy for long.
_CALL_BYTES = 8 * 1024**2
_FIRST_LOOK = 16 * 1024


class Reader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting: dict[Wanted, list[asyncio.Future[Span | None]]] = {}
        self._wakeup = Wakeup()

    async def answer(self, tenant: str, request: Logs) -> Log:
        context = self._context
        job, run = await context.database.read(_find, tenant, request)
        if request.lines:
            span = await self._last_lines(job, request, request.lines)
        else:
            span = await self._read(job, request, request.offset, request.max_bytes)
        if span is None:
            return log_pieces.without_file(
                job, run, request.offset, time.time(), context.settings.grace_period
            )
        return log_pieces.piece(span, ended=run.outcome is not None)

    async def _last_lines(self, job: JobRecord, request: Logs, lines: int) -> Span | None:
        tail = await self._read(job, request, None, _FIRST_LOOK)
        while tail:
            start = log_pieces.start_of_last(lines, tail.data)
            length = min(tail.offset, MAX_LOG_BYTES, 8 * len(tail.data), MAX_TAIL_BYTES - len(tail.data))
            if start is None and not length:
                start = tail.data.find(b"\n", 0, -1) + 1 if tail.offset else 0
            if start is not None:
                return Span(tail.offset + start, tail.data[start : start + request.max_bytes], tail.size)
            earlier = await self._read(job, request, tail.offset - length, length)
            if earlier is None or len(earlier.data) < length:
                raise Refusal(Code.UNAVAILABLE, "the file was cut short while it was being read")
            tail = Span(earlier.offset, earlier.data + tail.data, tail.size)
        return None

    async def _read(self, job: JobRecord, request: Logs, offset: int | None, length: int) -> Span | None:
        if problem := self._context.health.problem("ssh"):
            raise SshError(problem)
        future: asyncio.Future[Span | None] = asyncio.get_running_loop().create_future()
        wanted = Wanted(job.uid, request.index, request.stream, offset, length)
        self._waiting.setdefault(wanted, []).append(future)
        self._wakeup.notify()
        return await future

    async def run(self) -> None:
        """What gathers during one call makes up the next, and equal questions are asked once."""
        while True:
            if not (batch := self._next_batch()):
                await self._wakeup.wait(None)
                continue
            spans, failure = {}, None
            try:
                spans = await remote.read(self._context.spool, list(batch))
            except SshError as error:
                self._context.report_error("read logs", error)
                failure = str(error)
            for wanted, futures in batch.items():
                for future in futures:
                    if future.done():
                        continue
                    if failure:
                        future.set_exception(SshError(failure))
                    else:
                        future.set_result(spans.get(wanted))

    def _next_batch(self) -> dict[Wanted, list[asyncio.Future[Span | None]]]:
        batch, room = {}, _CALL_BYTES
        while self._waiting and room > 0:
            wanted = next(iter(self._waiting))
            if futures := [future for future in self._waiting.pop(wanted) if not future.done()]:
                batch[wanted] = futures
                room -= max(wanted.length, _FIRST_LOOK)
        return batch


def _find(db: sa.Connection, tenant: str, request: Logs) -> tuple[JobRecord, Progress]:
    job = jobs.find(db, [(tenant, request.job_id)])[tenant, request.job_id]
    task = None if request.index is None else jobs.task(db, job.pk, request.index)
    return job, task or job
