"""Jobs with several allocations, after a move or after the database has gone back in time."""

import math

import msgspec

from broker.jobs import (
    allocations,
    cancels,
    moves,
    pieces,
    polls,
    replaying,
    restoring,
    resuming,
    submissions,
)
from broker.jobs.evidence import Accepted, Deferred, RunLock, Unclear, WrapperRecord
from broker.jobs.manifests import Manifest
from broker.jobs.model import BROKER, Layout, Move, Numbering, Task
from broker.jobs.phases import Phase
from broker.jobs.restoring import Folder
from broker.jobs.table import JobTable
from broker.messages.events import JobState, TaskState
from broker.messages.job import Changes
from broker.messages.states import State
from tests.support.records import PATHS, UID, accepted, send

SECOND = allocations.uid_for(UID, 2)
ARRAY = Layout(PATHS, False, Numbering(), range(4))


def move_to_beta(table, job):
    moves.begin(table, job, Move(Changes(cluster="beta"), control=7))
    moves.apply_locks(table, job, {UID: RunLock(BROKER)})
    moves.settle(table, job)
    table.set_phase(job, Phase.READY)


def restored(before, folder, layout):
    """Rebuild a job from its events and its folder alone."""
    events = [event for _, event in before.changes.events if isinstance(event, JobState | TaskState)]
    job, tasks, table = replaying.job_of_event(events[0], UID, False), {}, JobTable(lambda: 0.0)
    for event in events:
        run = job
        if isinstance(event, TaskState):
            run = tasks.setdefault(event.index, Task(index=event.index, state=event.state))
        replaying.replay(job, run, event, "s")
    planner = JobTable(lambda: 0.0)
    planner.add(job)
    restoring.current_findings(planner, job, {"s": folder.finding})
    restoring.return_to(planner, job, "s", job.cluster)
    resuming.resume(table, job, tasks or None, folder, layout, 60, journal_gap=False)
    return table, job


def array_with_a_deferred_second_piece():
    table, job = accepted()
    first = send(table, job, Numbering(), range(4))
    first.indexes = (0, 1)
    allocations.adopt(table, job, first, "1")
    submissions.apply_result(table, job, send(table, job, Numbering()), Deferred("full"), 60, first_send=True)
    return table, job


def test_a_job_that_moved_while_its_submission_was_unconfirmed_goes_on_running_after_a_restore():
    table, job = accepted()
    first = send(table, job)
    submissions.set_unconfirmed(table, job, first, 60)
    move_to_beta(table, job)
    allocations.adopt(table, job, send(table, job), "9")
    start = WrapperRecord(SECOND, "9", None, 1, 5.0)
    polls.apply_records(table, [start])

    others = {SECOND: Folder({1: Accepted("9")}, "9", [start])}
    folder = Folder(manifests=[Manifest(uid=SECOND, number=2, left=1)], others=others)
    table, job = restored(table, folder, Layout(PATHS))
    assert (job.state, job.attempt, table.changes.events) == (State.RUNNING, 1, [])
    assert [(one.allocation, one.start, one.outcome) for one in job.attempts] == [(SECOND, 1, None)]


def test_a_restore_does_not_send_a_piece_whose_tasks_were_cancelled():
    table, job = array_with_a_deferred_second_piece()
    cancels.request(table, job, None, None)
    cancels.end_unsent(table, job)
    assert job.counts == {"queued": 2, "cancelled": 2}

    first = Manifest(uid=UID, number=1, indexes=(0, 1), numbering=Numbering(), max_running=1)
    manifests = [first, msgspec.structs.replace(first, uid=SECOND, number=2, indexes=(2, 3))]
    folder = Folder({1: Accepted("1")}, manifests=manifests, others={SECOND: Folder({1: Deferred("full")})})
    table, job = restored(table, folder, ARRAY)
    assert [(one.uid, one.max_running) for one in job.open_allocations] == [(UID, 1)]


def test_an_array_that_has_moved_is_sent_without_its_cancelled_tasks():
    table, job = array_with_a_deferred_second_piece()
    table.tasks[job.pk][0].cancelling = True
    move_to_beta(table, job)
    cancels.end_unsent(table, job)

    allocation = submissions.next_allocation(table, job, "work")
    room = pieces.Room(tasks=math.inf, largest=math.inf, max_index=math.inf)
    assert pieces.cut(table, job, allocation, range(4), None, room)
    assert allocation.indexes == (1, 2, 3)


def test_an_array_that_was_found_by_its_tag_is_not_sent_again_after_a_restore():
    table, job = accepted()
    allocations.adopt(table, job, send(table, job, Numbering(), range(4)), "1")

    manifest = Manifest(uid=UID, number=1, submission=2, numbering=Numbering())
    folder = Folder({1: Deferred("full"), 2: Unclear("timed out")}, manifests=[manifest])
    table, job = restored(table, folder, ARRAY)
    allocations.adopt(table, job, job.allocations[0], "1")
    assert job.counts == {"queued": 4}
    assert not pieces.has_more(table, job)
