"""Sending an array in pieces, when a site's limits do not let it go whole. Each piece is an allocation.

A scheduler throttles each piece by itself, so the array's `max_running` is shared out among its pieces. The
tasks of a piece may change only while no submission of it can have made a job.
"""

from collections.abc import Sequence

from msgspec import Struct

from broker.jobs import endings
from broker.jobs.model import BROKER, Allocation, JobRecord
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.states import FINAL_STATES


class Room(Struct, frozen=True, kw_only=True):
    """What a site allows of the next piece. Where there is no limit, the value is infinite."""

    tasks: float  # How many more tasks fit at present.
    largest: float  # How many would fit in one piece if the site had no other job.
    max_index: float


def size(table: JobTable, allocation: Allocation) -> int:
    """How many tasks of an open allocation have yet to end. An ordinary job counts as one."""
    if allocation.phase in (Phase.LIVE, Phase.POOLED):
        return table.live_tasks(allocation) or 1
    job = table.allocations[allocation.uid][0]
    return len(allocation.indexes or (job.indexes if allocation.numbering else ())) or 1


def in_scheduler(table: JobTable, job: JobRecord) -> int:
    """How many of the job's tasks the scheduler has, or may have."""
    return sum(size(table, one) for one in job.open_allocations if one.may_exist and not one.share)


def unfinished(job: JobRecord) -> int:
    return sum(count for state, count in (job.counts or {}).items() if state not in FINAL_STATES)


def has_more(table: JobTable, job: JobRecord) -> bool:
    """Whether an array that the scheduler has in part is due to get another piece."""
    if not job.counts or job.cancelling or job.moving or job.phase is not Phase.LIVE:
        return False
    allocations = job.open_allocations
    if any(one.phase in (Phase.SENDING, Phase.UNCONFIRMED) for one in allocations):
        return False
    return unfinished(job) > sum(size(table, one) for one in allocations)


def free_share(table: JobTable, job: JobRecord, throttle: int) -> int:
    """How much of the throttle is left if every piece in the scheduler runs as many tasks as it can."""
    sent = (one for one in job.open_allocations if one.may_exist)
    return throttle - sum(min(one.max_running or throttle, size(table, one)) for one in sent)


def cut(
    table: JobTable,
    job: JobRecord,
    allocation: Allocation,
    whole: Sequence[int],
    throttle: int | None,
    room: Room,
) -> bool:
    """Cut an allocation that no scheduler can have yet down to `room`. Returns False if none of it fits.

    `whole` has the indexes of the whole array.
    """
    wanted = allocation.indexes or whole
    if tasks := table.tasks.get(job.pk):
        # After a move, an allocation may stand for the whole array although some tasks have ended.
        wanted = [i for i in wanted if not tasks[i].outcome] or wanted
        # The tasks of a piece share their resources and the number of their attempt, which retries change.
        first = tasks[wanted[0]]
        wanted = [i for i in wanted if (tasks[i].attempt, tasks[i].raised) == (first.attempt, first.raised)]
    most = min(room.tasks, room.largest)
    share = free_share(table, job, throttle) if throttle else None
    if throttle and share is not None and (share < throttle or len(wanted) > most):
        # A piece holds several tasks for each that it may run at once, so that it keeps running without a new
        # submission. Pieces get smaller towards the end of the array. Otherwise the last piece would be left
        # to work through many tasks with only its own share of the throttle.
        most = min(most, share * max(1, min(room.largest // throttle, len(wanted) // (2 * throttle))))
    if most < 1:
        return False
    if len(wanted) > most:
        wanted = _first(table, job, wanted, int(most))
    renumbered = wanted[-1] > room.max_index
    all_of_it = len(wanted) == len(whole) and not job.counts and not renumbered
    allocation.indexes, allocation.renumbered = () if all_of_it else tuple(wanted), renumbered
    allocation.max_running = None if all_of_it else share
    table.touch(job)
    return True


def _first(table: JobTable, job: JobRecord, wanted: Sequence[int], count: int) -> Sequence[int]:
    """Tasks that have been cancelled take no room in a piece. The canceller ends those that are left out."""
    tasks = table.tasks.get(job.pk, {})
    cancelled = {index for index in wanted if tasks[index].cancelling} if tasks else set(job.dropped)
    if not cancelled:
        return wanted[:count]
    table.hand_off_cancel(job)
    return [index for index in wanted if index not in cancelled][:count] or wanted[:count]


def put_back(table: JobTable, job: JobRecord, allocation: Allocation) -> None:
    """Drop an allocation that was made just now and has to wait, so that its tasks can still be cancelled."""
    table.set_allocations(job, [one for one in job.allocations if one is not allocation])


def withdraw(table: JobTable, job: JobRecord, allocation: Allocation) -> None:
    """Close a piece that is too large, but that an unconfirmed submission keeps from being cut smaller.

    That is safe once the broker has its run lock. Its tasks then go in new pieces.
    """
    if allocation.phase is Phase.READY and allocation.lock_holder == BROKER:
        endings.close_allocation(table, job, allocation)


def set_slots(table: JobTable, job: JobRecord, slots: int) -> None:
    """Set how many jobs an array counts as. It always keeps one slot, so that it can send its next piece."""
    if (slots := max(1, slots)) != job.slots:
        job.slots = slots
        table.touch(job)
