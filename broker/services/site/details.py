"""Reading what goes with an attempt's end: its result value, and the last lines of its standard error."""

from contextlib import suppress

from more_itertools import chunked

from broker.jobs import faults, polls, values
from broker.jobs.model import index_of
from broker.jobs.polls import Ending
from broker.messages.states import State
from broker.services.site.context import Context
from broker.spool import values as spool_values
from broker.ssh.login import SshError

_TAILS_PER_CALL = 500
_VALUES_PER_CALL = 200


async def fetch_values(context: Context, endings: list[Ending]) -> None:
    """A final event has its result value, so after an SshError these endings must wait."""
    for some in chunked(filter(values.wanted, endings), _VALUES_PER_CALL):
        starts = [(e.allocation.uid, index_of(e.run), e.attempt.start if e.attempt else 0) for e in some]
        found = await spool_values.read(context.spool, starts)
        for number, ending in enumerate(some):
            with faults.Judging(context.table, ending.job, ending.run):
                values.apply(ending, found.values.get(number), found.failures.get(number))


async def fetch_tails(context: Context, endings: list[Ending]) -> None:
    """Read the end of standard error for each job that fails. An array gets its first failed task's."""
    failed = {
        ending.job.pk: ending
        for ending in reversed(endings)
        if ending.outcome.state is State.FAILED and ending.started and not ending.job.stderr_tail
    }
    with suppress(SshError):  # A final state does not wait for them.
        for some in chunked(failed.values(), _TAILS_PER_CALL):
            tails = await context.spool.stderr_tails({e.allocation.uid: index_of(e.run) for e in some})
            for ending in some:
                polls.keep_stderr_tail(ending.job, tails.get(ending.allocation.uid, ""))
