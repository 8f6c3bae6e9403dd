"""Waiting for jobs to end. All of a client's waits share one subscription."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from broker.client.feed import Feed, Gap
from broker.client.retrying import until_answered
from broker.client.selection import MAX_JOB_BINDINGS
from broker.messages.events import JobState
from broker.messages.replies import JobStatus
from broker.messages.states import FINAL_STATES


class Endings:
    def __init__(self, feed: Feed, tenant: str, get: Callable[[str], Awaitable[JobStatus]]) -> None:
        self._feed = feed
        self._tenant = tenant
        self._get = get
        self._bound: set[str] = set()
        self._waiting: dict[str, set[asyncio.Event]] = {}
        self._listener: asyncio.Task[None] | None = None

    async def wait(self, job_id: str) -> JobStatus:
        """Subscribe first and then ask, so that an end is either in the reply or still to be announced."""
        wakeup = asyncio.Event()
        self._waiting.setdefault(job_id, set()).add(wakeup)
        try:
            await self._feed.bind(self._keys(job_id))
            if self._listener is None or self._listener.done():
                self._listener = asyncio.create_task(self._listen())
            listener = self._listener
            status = await self._get(job_id)
            while not status.state.final:
                if not listener.done():
                    await wakeup.wait()
                wakeup.clear()
                if listener.done():
                    listener.result()
                status = await until_answered(partial(self._get, job_id))
            return status
        finally:
            self._waiting[job_id].remove(wakeup)
            if not self._waiting[job_id]:
                del self._waiting[job_id]

    async def close(self) -> None:
        """Call this once the connection is closed, which ends the listener and so every wait."""
        await self._feed.close()
        if self._listener:
            await asyncio.gather(self._listener, return_exceptions=True)

    def _keys(self, job_id: str) -> list[str]:
        if len(self._bound) < MAX_JOB_BINDINGS:
            self._bound.add(job_id)
        if job_id in self._bound:
            return [f"{self._tenant}.job.*.*.{job_id}"]
        return [f"{self._tenant}.job.{state}.*.*" for state in FINAL_STATES]

    async def _listen(self) -> None:
        try:
            while True:
                event = await self._feed.next()
                if isinstance(event, Gap):
                    self._wake(*self._waiting)
                elif isinstance(event, JobState) and event.state.final:
                    self._wake(event.job_id)
        finally:
            self._wake(*self._waiting)

    def _wake(self, *job_ids: str) -> None:
        for job_id in job_ids:
            for wakeup in self._waiting.get(job_id, ()):
                wakeup.set()
