"""Announcing the attempts that failed and were retried in the time that a restored database has lost.

Their events were stored, but had not been published yet, so the journal lacks them too.
"""

from collections import defaultdict
from collections.abc import Sequence

from broker.jobs import allocations, outcomes
from broker.jobs.evidence import WrapperRecord
from broker.jobs.model import JobRecord, Progress, index_of
from broker.jobs.restoring import UNKNOWN_FAILURE
from broker.jobs.table import JobTable
from broker.jobs.transitions import UNSENT_STATES
from broker.messages.states import State


def announce(
    table: JobTable, job: JobRecord, behind: Sequence[tuple[Progress, int]], records: Sequence[WrapperRecord]
) -> None:
    """Bring each run to `waiting` for its latest attempt, from the attempt that was last announced."""
    by_attempt = defaultdict(list)
    for record in sorted(records, key=lambda record: (record.start, record.exit is not None)):
        by_attempt[record.uid, record.index].append(record)
    every = job.allocations
    places = {one.uid: place for place, one in enumerate(every)}
    for run, announced in behind:
        attempts, latest, run.attempt = run.attempts, run.attempt, announced
        following = [*(one.number for one in attempts[1:]), latest]
        for count, (attempt, number) in enumerate(zip(attempts, following, strict=False), 1):
            place = places[attempt.allocation]
            if number > run.attempt and not every[place].left:
                # An event is made from the record, which must therefore be as it was at the time.
                run.attempts, job.allocations = attempts[:count], every[: place + 1]
                _announce_one(table, job, run, by_attempt[attempt.allocation, index_of(run)], number)
        run.attempts, job.allocations, run.attempt = attempts, every, latest
        if run.state is not State.WAITING:
            table.move(job, run, State.WAITING, UNKNOWN_FAILURE.message)


def _announce_one(
    table: JobTable, job: JobRecord, run: Progress, records: Sequence[WrapperRecord], following: int
) -> None:
    attempt, allocation = run.attempts[-1], job.allocations[-1]
    run.attempt, attempt.outcome, run.cause = max(run.attempt, attempt.number), None, None
    for one in (job, run):
        if one.state in UNSENT_STATES:
            table.move(job, one, allocations.first_state(allocation))
    if allocation.share:
        # A pool retries only what has started. Only a runner's log has the start time, so 0 stands in.
        records = [WrapperRecord(allocation.uid, "", index_of(run), 1, 0)]
    for record in records:
        outcomes.apply_record(table, job, run, record)
    exit = attempt.exit
    cause = outcomes.own_end(exit) if exit and exit.undisturbed and exit.code else UNKNOWN_FAILURE
    run.attempt, attempt.outcome, run.cause = following, cause, cause
    table.move(job, run, State.WAITING, cause.message)
