"""Making allocations, and linking each to its job in the scheduler once the native id is known."""

from collections.abc import Iterable

from broker.jobs.evidence import RunLock
from broker.jobs.model import BROKER, UID_LENGTH, Allocation, JobRecord, Progress, Task
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.jobs.transitions import UNSENT_STATES
from broker.messages.states import State


def uid_for(job_uid: str, number: int) -> str:
    """The uid of a job's allocation, counted from 1. The first has the job's own.

    The others count up from there, so that a restore can find their folders without the database.
    """
    if number == 1:
        return job_uid
    return f"{(int(job_uid, 16) + number - 1) % 16**UID_LENGTH:0{UID_LENGTH}x}"


def add(table: JobTable, job: JobRecord, indexes: Iterable[int] = ()) -> Allocation:
    """Give the job a new allocation, for these tasks or for all of it. The submitter then sends it."""
    allocation = Allocation(uid=uid_for(job.uid, len(job.allocations) + 1), indexes=tuple(sorted(indexes)))
    table.set_allocations(job, (*job.allocations, allocation))
    return allocation


def unsent_tasks(table: JobTable, job: JobRecord) -> list[Task]:
    """The unfinished tasks that no open allocation has, or is to have."""
    planned = {index for allocation in job.open_allocations for index in allocation.indexes}
    return [
        task
        for task in table.tasks.get(job.pk, {}).values()
        if task.outcome is None and task.index not in planned and (not task.latest or task.latest.outcome)
    ]


def add_tasks(table: JobTable, job: JobRecord, indexes: Iterable[int], state: State) -> None:
    """Give an array those of these tasks that it lacks. Their first state has no event."""
    tasks, counts = table.tasks.setdefault(job.pk, {}), dict(job.counts or {})
    now = table.clock()
    if new := {index: Task(index=index, state=state, time=now) for index in indexes if index not in tasks}:
        tasks |= new
        counts[state.value] = counts.get(state.value, 0) + len(new)
        table.touch_tasks(job, new.values())
    for index in tasks.keys() & job.dropped:
        tasks[index].cancelling = True
        table.touch(job, tasks[index])
        table.hand_off_cancel(job)
    job.counts, job.indexes, job.dropped = counts, (), ()


def first_state(allocation: Allocation) -> State:
    """The state in which the scheduler takes the allocation."""
    return State.HELD if allocation.sent_held else State.QUEUED


def taken_phase(allocation: Allocation) -> Phase:
    return Phase.POOLED if allocation.share else Phase.LIVE


def adopt(table: JobTable, job: JobRecord, allocation: Allocation, native_id: str) -> None:
    """Follow this job in the scheduler from now on. The first time, this begins the allocation's attempts."""
    known, allocation.native_id = allocation.native_id, native_id
    table.acted_on(allocation)
    table.touch(job)
    if known is not None:
        # Polls were about another copy of the job, so what they showed says nothing about this one.
        allocation.cancel_taken = False
        for run, attempt in table.live_attempts(job, allocation):
            attempt.gone_since, attempt.gone_polls, attempt.cancel_taken = None, 0, False
            table.touch(job, run)
        return
    runs: list[Progress] = [job]
    if allocation.numbering:
        add_tasks(table, job, job.indexes, first_state(allocation))
        tasks = table.tasks[job.pk]
        # After a restore, a piece may still list tasks that have ended without it.
        runs = [tasks[index] for index in allocation.indexes or tasks if not tasks[index].outcome]
        allocation.indexes = ()
    table.begin_attempts(job, runs, allocation)
    allocation.message = None
    table.set_allocation_phase(job, allocation, taken_phase(allocation))
    for run in (*runs, job):
        if run.state in UNSENT_STATES:
            table.move(job, run, first_state(allocation))
    if job.cancelling or any(run.cancelling for run in runs):
        table.hand_off_cancel(job)


def apply_lock(table: JobTable, job: JobRecord, allocation: Allocation, lock: RunLock) -> None:
    """Only the holder of the run lock can run the script, so that is the copy to follow."""
    if not allocation.open or lock.holder is None:
        return
    allocation.lock_holder = lock.holder
    table.touch(job)
    if lock.holder not in (BROKER, allocation.native_id):
        adopt(table, job, allocation, lock.holder)


def reset(table: JobTable, job: JobRecord, submissions: int = 0) -> None:
    """Prepare the job to start again on any cluster. None of its submissions may still make a job here.

    The allocations up to the last one that was used are kept, and marked as `left`. The rest give way to at
    most one new allocation, which counts on from their submissions, or from `submissions` if that is higher.
    The claims of earlier submissions stay in the spool, so their numbers cannot be used again if the job
    comes back.
    """
    used = [
        one.left or (one.phase is Phase.DONE and (one.native_id or one.lock_holder))
        for one in job.allocations
    ]
    cut = max((position + 1 for position, yes in enumerate(used) if yes), default=0)
    kept, unsent = job.allocations[:cut], job.allocations[cut:]
    for allocation in kept:
        if allocation.phase is not Phase.DONE:
            table.set_allocation_phase(job, allocation, Phase.DONE)
        allocation.left = True
    count = max([submissions, *(one.submissions for one in unsent)])
    uids = {one.uid for one in unsent}
    job.attempts = tuple(attempt for attempt in job.attempts if attempt.allocation not in uids)
    fresh = [Allocation(uid=uid_for(job.uid, len(kept) + 1), submissions=count)] if count else []
    table.set_allocations(job, [*kept, *fresh])
    job.placement = job.placed_queue = job.paths = job.workdir_root = job.stuck = None
    job.staged, job.indexes, job.slots = False, (), 1
    if job.policy:
        job.policy.unpooled = False
