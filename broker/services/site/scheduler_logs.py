"""Passing on what the scheduler itself prints about a job, such as that it ran out of memory.

Under a plain submit those lines are in the job's standard error. Here the scheduler writes to a file in the
spool, so that a duplicate cannot touch the job's output, and the lines are copied over.
"""

from collections.abc import Iterator, Sequence

from more_itertools import chunked

from broker.jobs.model import index_of
from broker.jobs.phases import Phase
from broker.jobs.polls import Ending
from broker.messages.states import State
from broker.services.site.context import Context
from broker.ssh.login import SshError

_PER_CALL = 500

_Key = tuple[str, int | None]


class SchedulerLogs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._requeues: dict[_Key, int] = {}  # How often each had been requeued at the last copy.

    async def copy(self, endings: Sequence[Ending]) -> None:
        """To be called after each poll, and before its endings are announced."""
        requeues = dict(self._requeued())
        wanted = [key for key, count in requeues.items() if self._requeues.get(key) != count]
        # The tasks of an array may share one log, so it is searched only for those that went wrong.
        wanted += [
            (ending.allocation.uid, index_of(ending.run))
            for ending in endings
            if ending.started and (ending.run is ending.job or ending.outcome.state is not State.COMPLETED)
        ]
        try:
            for some in chunked(wanted, _PER_CALL):
                await self._context.spool.copy_logs(some)
        except SshError as error:  # A final state does not wait for these lines.
            self._context.report_error("copy the scheduler's lines", error)
        else:
            self._requeues = requeues

    def _requeued(self) -> Iterator[tuple[_Key, int]]:
        table = self._context.table
        for uid, (job, allocation) in table.allocations_in[Phase.LIVE].items():
            if job.state is State.RUNNING or job.started:
                for run, attempt in table.live_attempts(job, allocation):
                    if attempt.requeued:
                        yield (uid, index_of(run)), attempt.requeued
