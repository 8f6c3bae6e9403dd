"""Passing on what the scheduler itself prints about a job, such as that it ran out of memory.

Under a plain submit those lines are in the job's standard error. Here the scheduler writes to a file in the
spool, so that a duplicate cannot touch the job's output, and the lines are copied over.
"""

from collections.abc import Iterator, Sequence

from more_itertools import chunked

from broker.jobs.model import JobRecord, Phase, Progress, Task
from broker.jobs.polls import Ending
from broker.messages.states import State
from broker.services.site.context import Context
from broker.ssh.login import SshError

_PER_CALL = 500

_Key = tuple[str, int | None]


def _key(job: JobRecord, run: Progress) -> _Key:
    return job.uid, run.index if isinstance(run, Task) else None


class SchedulerLogs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._requeues: dict[_Key, int] = {}  # as of the last copy, for the runs that have any

    async def copy(self, endings: Sequence[Ending]) -> None:
        """To be called after each poll, and before its endings are announced."""
        requeues = dict(self._requeued())
        wanted = [key for key, count in requeues.items() if self._requeues.get(key) != count]
        # The tasks of an array may share one log, so it is searched only for those that went wrong.
        wanted += [
            _key(ending.job, ending.run)
            for ending in endings
            if ending.run.start and (ending.run is ending.job or ending.outcome.state is not State.COMPLETED)
        ]
        try:
            for some in chunked(wanted, _PER_CALL):
                await self._context.spool.copy_logs(some)
        except SshError as error:  # a final state does not wait for them
            self._context.report_error("copy the scheduler's lines", error)
        else:
            self._requeues = requeues

    def _requeued(self) -> Iterator[tuple[_Key, int]]:
        table = self._context.table
        for job in table.in_phase[Phase.LIVE].values():
            if job.start or job.state is State.RUNNING:
                yield from ((_key(job, run), run.requeued) for run in table.runs(job) if run.requeued)
