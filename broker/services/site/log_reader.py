"""Reading jobs' output for `logs` requests.

However many ask, they share one shell. Files that are slow to read, as on a file system that hangs, move to a
second shell, so that they do not hold up the others.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

import sqlalchemy as sa

from broker.database import jobs
from broker.database.wakeups import Wakeup
from broker.jobs import log_pieces
from broker.jobs.log_pieces import Span
from broker.jobs.model import Attempt, JobRecord, Progress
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
# A file that takes longer than this counts as slow.
_QUICK_TIMEOUT = 2
_MAX_SLOW_READS = 32

_File = tuple[str, int | None, str]
_Reads = dict[Wanted, list[asyncio.Future[Span | None]]]


class _Stuck(Exception):
    """The file could not be read in the time that its queue allows."""


def _file(wanted: Wanted) -> _File:
    return wanted.uid, wanted.index, wanted.stream


class _ReadQueue:
    """Equal reads are made once. A new read never joins a call that has begun, or it could miss lines."""

    def __init__(self) -> None:
        self._waiting: _Reads = {}
        self._wakeup = Wakeup()
        self.count = 0  # How many reads are waiting or in flight.

    async def read(self, wanted: Wanted) -> Span | None:
        future: asyncio.Future[Span | None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(wanted, []).append(future)
        self._wakeup.notify()
        self.count += 1
        try:
            return await future
        finally:
            self.count -= 1

    async def next_batch(self) -> _Reads:
        batch: _Reads = {}
        room = _CALL_BYTES
        while room > 0 and (self._waiting or not batch):
            if not self._waiting:
                await self._wakeup.wait(None)
                continue
            wanted = next(iter(self._waiting))
            if futures := [future for future in self._waiting.pop(wanted) if not future.done()]:
                batch[wanted] = futures
                room -= max(wanted.length, _FIRST_LOOK)
        return batch

    def put_back(self, reads: _Reads) -> None:
        """These go first in the next batch."""
        for wanted, futures in self._waiting.items():
            reads.setdefault(wanted, []).extend(futures)
        self._waiting = reads

    def fail_file(self, file: _File, error: Exception) -> None:
        for wanted in [wanted for wanted in self._waiting if _file(wanted) == file]:
            _fail(self._waiting.pop(wanted), error)


def _fail(futures: Iterable[asyncio.Future[Span | None]], error: Exception) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error)


class Reader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._quick, self._slow = _ReadQueue(), _ReadQueue()
        self._slow_files: set[_File] = set()

    async def answer(self, tenant: str, request: Logs) -> Log:
        context = self._context
        job, run = await context.database.query(_find, tenant, request)
        attempt = log_pieces.attempt_for(run, request.attempt)
        if attempt is None or attempt.cluster not in (None, context.site.cluster):
            return log_pieces.nothing(request.offset, end=False)  # A retry has begun elsewhere meanwhile.
        if request.lines:
            span = await self._last_lines(attempt, request, request.lines)
        else:
            span = await self._read(attempt, request, request.offset, request.max_bytes)
        ended = log_pieces.has_ended(run, attempt, request.attempt)
        if span:
            reply = log_pieces.piece(span, ended=ended)
        elif attempt.outcome and attempt is not run.latest and ended:
            reply = log_pieces.nothing(request.offset, end=True)
        else:
            grace = context.settings.grace_period
            reply = log_pieces.without_file(job, run, request.offset, time.time(), grace)
        reply.attempt = attempt.number
        return reply

    async def _last_lines(self, attempt: Attempt, request: Logs, lines: int) -> Span | None:
        tail = await self._read(attempt, request, None, _FIRST_LOOK)
        while tail:
            start = log_pieces.start_of_last(lines, tail.data)
            length = min(tail.offset, MAX_LOG_BYTES, 8 * len(tail.data), MAX_TAIL_BYTES - len(tail.data))
            if start is None and not length:
                start = tail.data.find(b"\n", 0, -1) + 1 if tail.offset else 0
            if start is not None:
                return Span(tail.offset + start, tail.data[start : start + request.max_bytes], tail.size)
            earlier = await self._read(attempt, request, tail.offset - length, length)
            if earlier is None or len(earlier.data) < length:
                raise Refusal(Code.UNAVAILABLE, "the file was cut short while it was being read")
            tail = Span(earlier.offset, earlier.data + tail.data, tail.size)
        return None

    async def _read(self, attempt: Attempt, request: Logs, offset: int | None, length: int) -> Span | None:
        if problem := self._context.health.problem("ssh"):
            raise SshError(problem)
        ending = attempt.log_ending if attempt.logs_renamed else ""
        wanted = Wanted(attempt.allocation, request.index, request.stream, offset, length, ending)
        if _file(wanted) not in self._slow_files:
            with suppress(_Stuck):
                return await self._quick.read(wanted)
            self._slow_files.add(_file(wanted))
        if self._slow.count < _MAX_SLOW_READS:
            with suppress(_Stuck):
                return await self._slow.read(wanted)
        raise Refusal(Code.UNAVAILABLE, "the log file is not answering; its file system may be hung")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._serve(self._quick, _QUICK_TIMEOUT))
            group.create_task(self._serve(self._slow, self._context.settings.query_timeout))

    async def _serve(self, queue: _ReadQueue, timeout: float) -> None:
        """The reads that gather during one call make up the next."""
        while True:
            batch = await queue.next_batch()
            first, began = next(iter(batch)), time.monotonic()
            try:
                spans = await remote.read(self._context.spool, list(batch), timeout)
            except SshError as error:
                self._context.report_error("read logs", error)
                _fail(chain.from_iterable(batch.values()), error)
                continue
            for wanted, span in spans.items():
                for future in batch.pop(wanted):
                    if not future.done():
                        future.set_result(span)
            queue.put_back(batch)
            if not spans:  # The first file had the whole time to itself, so it is the one that hangs.
                queue.fail_file(_file(first), _Stuck())
            elif time.monotonic() - began < _QUICK_TIMEOUT:
                self._slow_files.difference_update(map(_file, spans))


def _find(db: sa.Connection, tenant: str, request: Logs) -> tuple[JobRecord, Progress]:
    job = jobs.find(db, [(tenant, request.job_id)])[tenant, request.job_id]
    task = None if request.index is None else jobs.task(db, job.pk, request.index)
    return job, task or job
