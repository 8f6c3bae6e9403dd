"""Applying a whole site's evidence to its allocations: wrapper records, and a poll of the scheduler."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

from more_itertools import consume
from msgspec import Struct

from broker.jobs import allocations, endings, faults, moves, outcomes, retries, submissions
from broker.jobs.evidence import RunLock, SchedulerRow, SchedulerState, WrapperRecord
from broker.jobs.model import (
    BROKER,
    ENDED,
    WITHDRAWN,
    Allocation,
    Attempt,
    JobRecord,
    Outcome,
    Owned,
    Progress,
    Task,
    index_of,
)
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.jobs.transitions import PENDING_STATES
from broker.messages.records import Record
from broker.messages.states import FINAL_STATES, State

# The rows of one poll, by the uid in their tag.
Rows = Mapping[str, Sequence[SchedulerRow]]
# The rows of one allocation, by the user's index. The key None is for a row that names no task.
_RowsByIndex = Mapping[int | None, SchedulerRow]


class Ending(Struct):
    """An outcome that still has to be checked against the run lock."""

    job: JobRecord
    allocation: Allocation
    run: Progress
    attempt: Attempt | None  # This is None for an allocation that the scheduler never took.
    outcome: Outcome
    native_id: str | None
    if_unstarted: bool = False  # The outcome holds only if the lock shows that the script never began.

    @property
    def started(self) -> bool:
        return bool(self.attempt and self.attempt.start)


class Findings(Struct):
    """What a poll has found that the poller must still act on."""

    endings: list[Ending] = []
    # The uids of allocations for which the scheduler has an unfinished job that we do not follow, such as a
    # duplicate.
    extras: set[str] = set()
    unsettled: bool = False  # Another poll should come soon.
    cancelling: bool = False  # That poll is to confirm a cancel.


def _open(table: JobTable, uid: str) -> Owned | None:
    """The allocation with this uid, if it has been submitted here and may still run."""
    owned = table.allocations.get(uid)
    if owned and owned[1].open and owned[1].submissions and owned[0].phase is not Phase.NEW:
        return owned
    return None


def apply_records(table: JobTable, records: Iterable[WrapperRecord]) -> bool:
    """Apply wrapper records all at once. Returns whether some script has newly ended."""
    ended: list[WrapperRecord] = []
    consume(record_steps(table, records, ended))
    return bool(ended)


def record_steps(
    table: JobTable, records: Iterable[WrapperRecord], ended: list[WrapperRecord]
) -> Iterator[None]:
    """Apply one record in each step. Those of scripts that have newly ended are added to `ended`."""
    for record in sorted(records, key=lambda record: (record.start, record.exit is not None)):
        yield
        if not (owned := _open(table, record.uid)) or owned[0].uid in table.unjudged:
            continue
        job, allocation = owned
        if allocation.lock_holder != record.native_id:
            # Only the holder of the run lock writes records.
            allocations.apply_lock(table, job, allocation, RunLock(record.native_id))
        run = job if record.index is None else table.tasks.get(job.pk, {}).get(record.index)
        if run and (attempt := run.latest) and attempt.allocation == allocation.uid:
            before = attempt.exit
            with faults.Judging(table, job, run):
                outcomes.apply_record(table, job, run, record)
            if attempt.exit is not None and attempt.exit != before:
                ended.append(record)


def any_started(table: JobTable) -> bool:
    """Whether some script has begun and its attempt has no outcome yet, even if it has exited."""
    # The state is checked first, because a long queue is mostly jobs in which nothing has begun.
    return any(
        attempt.start > attempt.requeued
        for job, allocation in table.allocations_in[Phase.LIVE].values()
        if job.state not in PENDING_STATES
        for _, attempt in table.live_attempts(job, allocation)
    )


def any_yet_to_end(table: JobTable) -> bool:
    """Whether some script that the scheduler has taken has left no exit record."""
    return any(
        attempt.exit is None
        for owned in table.allocations_in[Phase.LIVE].values()
        for _, attempt in table.live_attempts(*owned)
    )


def _by_index(allocation: Allocation, rows: Iterable[SchedulerRow]) -> dict[int | None, SchedulerRow]:
    found: dict[int | None, SchedulerRow] = {}
    for row in rows:
        if row.native_id != allocation.native_id:
            continue
        if allocation.numbering is None:
            found[None] = row
        else:
            found.update((allocation.numbering.index(native), row) for native in row.indexes or (None,))
    return found


def _row(found: _RowsByIndex, run: Progress) -> SchedulerRow | None:
    if not isinstance(run, Task):
        return found.get(None)
    # A row for an array as a whole shows that its tasks are still there, but not how each has ended.
    whole = found.get(None)
    applies = whole and (whole.state is SchedulerState.BUSY or whole.unless_started)
    return found.get(run.index) or (whole if applies else None)


def records_consistent_with_poll(
    table: JobTable, records: Iterable[WrapperRecord], queue: Rows
) -> list[WrapperRecord]:
    """Of records that were read after a poll, leave out those of scripts that the poll shows as pending.

    They started after the scheduler answered, and "started, then pending" would be read as a requeue.
    """
    found: dict[str, _RowsByIndex] = {}
    consistent = []
    for record in records:
        if record.uid not in found:
            owned, rows = table.allocations.get(record.uid), queue.get(record.uid, ())
            if owned is None or (rows and owned[1].native_id != record.native_id):
                continue
            found[record.uid] = _by_index(owned[1], rows)
        row = found[record.uid].get(record.index)
        if row is None or row.state not in (SchedulerState.QUEUED, SchedulerState.HELD):
            consistent.append(record)
    return consistent


def absent(table: JobTable, poll: int, rows: Rows) -> Generator[None, None, list[tuple[Owned, bool]]]:
    """Return the allocations to look up in accounting, each with whether an outcome depends on the answer."""
    wanted = [
        (owned, True) for uid, owned in table.allocations_in[Phase.UNCONFIRMED].items() if uid not in rows
    ]
    for job, allocation in list(table.allocations_in[Phase.LIVE].values()):
        yield
        if allocation.phase is not Phase.LIVE:
            continue
        found = _by_index(allocation, rows.get(allocation.uid, ()))
        if None in found and not job.counts:
            continue  # It is a single job, and is listed.
        gone = [attempt for run, attempt in table.live_attempts(job, allocation) if _row(found, run) is None]
        if gone and table.poll_is_current(poll, allocation):
            wanted.append(((job, allocation), not all(one.exit and one.exit.clean for one in gone)))
    return wanted


def apply_poll(
    table: JobTable, poll: int, began: float, queue: Rows, history: Rows | None, grace: float
) -> Findings:
    """Apply the rows of one poll, from the scheduler's queue and from its accounting, all at once.

    `history` is None if accounting could not be asked. Absence from the queue then proves little.
    """
    findings = Findings()
    consume(poll_steps(table, poll, began, queue, history, grace, findings))
    return findings


def poll_steps(
    table: JobTable,
    poll: int,
    began: float,
    queue: Rows,
    history: Rows | None,
    grace: float,
    findings: Findings,
) -> Iterator[None]:
    """Do the work of `apply_poll`, with a step for each job and task."""
    complete, history = history is not None, history or {}
    for uid in {**queue, **history}:
        yield
        followed = _followed_id(table, uid)
        if followed is None and (owned := _open(table, uid)):
            rows = queue.get(uid) or history[uid]
            # Slurm lists some jobs that it has refused as failed. Only the submission's result tells which.
            if owned[1].phase is not Phase.SENDING or not all(row.over for row in rows):
                allocations.adopt(table, *owned, rows[0].native_id)
                followed = _followed_id(table, uid)
            findings.unsettled = True
        for row in queue.get(uid, ()):
            if row.native_id != followed and not row.over:
                findings.extras.add(uid)
    for job, allocation in list(table.allocations_in[Phase.UNCONFIRMED].values()):
        if complete and (outcome := submissions.not_found(table, job, allocation, began)):
            findings.endings.append(Ending(job, allocation, job, None, outcome, None))
    for job, allocation in list(table.allocations_in[Phase.LIVE].values()):
        if _may_judge(table, poll, job, allocation):
            # The queue's rows come last, so that they win over those of accounting.
            uid = allocation.uid
            found = _by_index(allocation, (*history.get(uid, ()), *queue.get(uid, ())))
            for _ in _apply_rows(table, job, allocation, found, complete, grace, findings):
                yield
                if not _may_judge(table, poll, job, allocation):
                    findings.unsettled = True
                    break


def _may_judge(table: JobTable, poll: int, job: JobRecord, allocation: Allocation) -> bool:
    current = allocation.phase is Phase.LIVE and table.poll_is_current(poll, allocation)
    return current and job.uid not in table.unjudged


def _followed_id(table: JobTable, uid: str) -> str | None:
    owned = table.allocations.get(uid)
    return owned[1].native_id if owned and owned[1].open else None


def _apply_rows(
    table: JobTable,
    job: JobRecord,
    allocation: Allocation,
    found: _RowsByIndex,
    complete: bool,
    grace: float,
    findings: Findings,
) -> Iterator[None]:
    live, native_id = table.live_attempts(job, allocation), allocation.native_id
    for run, attempt in live:
        yield
        if attempt.outcome:
            continue
        row = _row(found, run)
        cancelling = job.cancelling or run.cancelling
        if row is None and not complete and not (attempt.exit and attempt.exit.undisturbed):
            continue
        outcome = None
        with faults.Judging(table, job, run):
            outcome = outcomes.apply_row(table, job, run, row, grace, cancel_taken=allocation.cancel_taken)
        if job.uid in table.unjudged:
            return
        if outcome:
            if_unstarted = row is not None and row.unless_started
            findings.endings.append(Ending(job, allocation, run, attempt, outcome, native_id, if_unstarted))
        elif run is job and (outcome := outcomes.never_started(attempt, row, cancelling)):
            findings.endings.append(Ending(job, allocation, run, attempt, outcome, native_id, True))
        else:
            findings.unsettled |= cancelling or attempt.exit is not None or attempt.gone_since is not None
            findings.cancelling |= cancelling
            if cancelling and row and not row.over and row.state is not SchedulerState.BUSY:
                table.hand_off_cancel(job, just_listed=True)  # It is still there, so cancel it again.
    record, queued = _shown_record(live) or allocation.record, None
    if job.counts:
        queued = next((one.record for run, one in live if run is not job and run.state is State.QUEUED), None)
    if (record, queued) != (allocation.record, allocation.queued_record):
        allocation.record, allocation.queued_record = record, queued
        table.touch(job)
    if job.counts and job.state in PENDING_STATES:
        # An array is held while all its unfinished tasks are. Once one has started, it stays `running`.
        held = job.counts.keys() - FINAL_STATES <= {State.HELD}
        table.move(job, job, State.HELD if held else State.QUEUED)


def _shown_record(live: Iterable[tuple[Progress, Attempt]]) -> Record | None:
    """An array shows the record of its first task that goes on, and of an ended one only if none does."""
    ended = None
    for _, attempt in live:
        if attempt.record and attempt.gone_since is None and not attempt.exit:
            return attempt.record
        ended = ended or attempt.record
    return ended


def locks_wanted(table: JobTable, findings: Findings) -> dict[str, str | None]:
    """For each run lock in question, who is to have it if it is free, or None to only look at it.

    Where the scheduler has several copies, the lock goes to the one that we follow. An allocation that is to
    end without having started is locked by the broker, unless other tasks in it have yet to run.
    """
    wanted = {uid: _followed_id(table, uid) for uid in sorted(findings.extras)}
    for ending in findings.endings:
        if not ending.started:
            ours = ENDED if ending.attempt else WITHDRAWN
            wanted[ending.allocation.uid] = ending.native_id if isinstance(ending.run, Task) else ours
    return wanted


def conclude(
    table: JobTable, ending: Ending, lock: RunLock | None, raiser: retries.Raiser | None = None
) -> None:
    """Apply the outcome, unless the run lock shows that it was about the wrong copy of the job."""
    job, allocation, run, attempt = ending.job, ending.allocation, ending.run, ending.attempt
    if not ending.started and lock is None:
        return
    if lock:
        allocations.apply_lock(table, job, allocation, lock)
    if not allocation.open or allocation.native_id != ending.native_id:
        return
    piece = isinstance(run, Task) and not allocation.share
    if (job.moving or piece) and allocation.lock_holder == BROKER and not job.cancelling:
        # A move's own lock is what stopped it. For a piece of an array, that move may have been called off.
        moves.give_up_allocation(table, job, allocation)
        return
    if attempt is None:
        endings.abandon(table, job, allocation, ending.outcome)
        return
    if attempt.outcome:
        return
    index = index_of(run)
    began = (
        lock and lock.holder != BROKER and (lock.started if index is None else index in lock.started_tasks)
    )
    if began and not attempt.start:
        # Its records have yet to show, but it ran, and a job that ran must have a `running` event.
        start = WrapperRecord(allocation.uid, ending.native_id or "", index, 1, table.clock())
        outcomes.apply_record(table, job, run, start)
        if ending.if_unstarted or ending.outcome.state is State.LOST:
            return
    retries.end_or_retry(table, job, run, ending.outcome, raiser)


def conclusion_steps(
    table: JobTable,
    found: Iterable[Ending],
    locks: Mapping[str, RunLock],
    raiser: retries.Raiser | None = None,
) -> Iterator[None]:
    for ending in found:
        yield
        if ending.job.uid not in table.unjudged:
            with faults.Judging(table, ending.job, ending.run):
                conclude(table, ending, locks.get(ending.allocation.uid), raiser)


def keep_stderr_tail(job: JobRecord, tail: str) -> None:
    """This needs no `touch`, because the job is stored with the ending for which the tail was read."""
    job.stderr_tail = tail or None


def finished_tasks(table: JobTable) -> Generator[None, None, list[tuple[str, int]]]:
    """The allocation's uid and the index of each finished task whose allocation is still live."""
    found, live = [], table.allocations_in[Phase.LIVE]
    for tasks in list(table.tasks.values()):
        for task in list(tasks.values()):
            if task.outcome and task.latest and task.latest.allocation in live:
                found.append((task.latest.allocation, task.index))
            yield
    return found


def restart_grace(table: JobTable) -> None:
    """While the spool is down a missing record says nothing, so that time does not count against a job."""
    for job, allocation in table.allocations_in[Phase.LIVE].values():
        for run, attempt in table.live_attempts(job, allocation):
            if attempt.gone_since is not None:
                attempt.gone_since, attempt.gone_polls = None, 0
                table.touch(job, run)


def find_gone(table: JobTable, poll: int, queue: Rows) -> None:
    """Tell the finalizer of the closed allocations of which the scheduler has nothing unfinished."""
    for uid, (job, allocation) in table.allocations_in[Phase.CLOSING].items():
        if any(not row.over for row in queue.get(uid, ())):
            allocation.gone = False
        elif table.poll_is_current(poll, allocation):
            allocation.gone = True
            table.hand_off(job, allocation)


def barred(queue: Rows, locks: Mapping[str, RunLock]) -> list[str]:
    """The unfinished native jobs that may not run: their allocation is over, or another has its lock."""
    found = (
        row.native_id
        for uid, lock in locks.items()
        for row in queue.get(uid, ())
        if row.tag and not row.over and (lock.closed or lock.holder not in (None, row.native_id))
    )
    return list(dict.fromkeys(found))


def group(rows: Iterable[SchedulerRow], prefix: str) -> Rows:
    """The rows that carry one of a site's tags, by uid."""
    grouped = defaultdict(list)
    for row in rows:
        if row.tag and row.tag.startswith(prefix):
            grouped[row.tag.removeprefix(prefix)].append(row)
    return dict(grouped)
