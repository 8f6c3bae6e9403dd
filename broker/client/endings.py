"""Waiting for jobs to end. All of a client's waits share one subscription."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import islice

from more_itertools import chunked

from broker.client.retrying import until_answered
from broker.client.selection import MAX_SELECTED_JOBS
from broker.client.transport import Feed, Gap
from broker.messages.events import JobState
from broker.messages.replies import JobStatus
from broker.messages.requests import MAX_PAGE
from broker.messages.selection import Selection
from broker.messages.states import FINAL_STATES

_ALL_ENDINGS = Selection(states=FINAL_STATES, tasks=False)


class _Wait:
    """One call's jobs that have yet to end, and those among them that an event says to ask about again."""

    def __init__(self, job_ids: Iterable[str]) -> None:
        self.unfinished = dict.fromkeys(job_ids)
        self.to_ask: dict[str, None] = {}
        self.wakeup = asyncio.Event()


class Endings:
    def __init__(self, feed: Feed, get_many: Callable[[Sequence[str]], Awaitable[list[JobStatus]]]) -> None:
        self._feed = feed
        self._get_many = get_many
        self._subscribed: set[str] = set()
        self._waits: dict[str, set[_Wait]] = {}
        self._listener: asyncio.Task[None] | None = None

    async def as_ended(self, job_ids: Iterable[str]) -> AsyncGenerator[JobStatus]:
        """Subscribe first and then ask, so that an end is either in a reply or still to be announced."""
        wait = _Wait(job_ids)
        everything = list(wait.unfinished)
        if not everything:
            return
        for job_id in everything:
            self._waits.setdefault(job_id, set()).add(wait)
        try:
            await self._feed.subscribe(self._selection(everything))
            if self._listener is None or self._listener.done():
                self._listener = asyncio.create_task(self._listen())
            listener = self._listener
            # The first questions are not retried, so that a missing worker is reported and not waited out.
            for some in chunked(everything, MAX_PAGE):
                for status in _newly_ended(wait, await self._get_many(some)):
                    yield status
            while wait.unfinished:
                if listener.done():
                    listener.result()
                if not wait.to_ask:
                    wait.wakeup.clear()
                    await wait.wakeup.wait()
                    continue
                page = list(islice(wait.to_ask, MAX_PAGE))
                for job_id in page:
                    del wait.to_ask[job_id]
                for status in _newly_ended(wait, await until_answered(partial(self._get_many, page))):
                    yield status
        finally:
            for job_id in everything:
                self._waits[job_id].remove(wait)
                if not self._waits[job_id]:
                    del self._waits[job_id]

    async def close(self) -> None:
        """Call this once the transport is closed, which ends the listener and so every wait."""
        await self._feed.close()
        if self._listener:
            await asyncio.gather(self._listener, return_exceptions=True)

    def _selection(self, job_ids: Collection[str]) -> Selection:
        if len(self._subscribed.union(job_ids)) > MAX_SELECTED_JOBS:
            return _ALL_ENDINGS
        self._subscribed.update(job_ids)
        return Selection(job_ids=frozenset(job_ids), states=_ALL_ENDINGS.states, tasks=False)

    async def _listen(self) -> None:
        try:
            while True:
                event = await self._feed.next()
                if isinstance(event, Gap):
                    self._ask_again(self._waits)
                elif isinstance(event, JobState) and event.state.final:
                    self._ask_again([event.job_id])
        finally:
            self._ask_again(self._waits)

    def _ask_again(self, job_ids: Iterable[str]) -> None:
        for job_id in job_ids:
            for wait in self._waits.get(job_id, ()):
                if job_id in wait.unfinished:
                    wait.to_ask[job_id] = None
                    wait.wakeup.set()


def _newly_ended(wait: _Wait, statuses: Iterable[JobStatus]) -> list[JobStatus]:
    ended = [status for status in statuses if status.state.final and status.job_id in wait.unfinished]
    for status in ended:
        del wait.unfinished[status.job_id]
        wait.to_ask.pop(status.job_id, None)
    return ended
