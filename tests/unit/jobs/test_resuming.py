"""Jobs with several allocations, after a move or after the database has gone back in time."""

import math

import msgspec
import pytest

from broker.jobs import (
    allocations,
    cancels,
    control,
    endings,
    manifests,
    moves,
    outcomes,
    pieces,
    polls,
    replaying,
    restoring,
    resuming,
    retries,
    submissions,
)
from broker.jobs.evidence import Accepted, Deferred, RunLock, Unclear, WrapperRecord
from broker.jobs.manifests import Manifest
from broker.jobs.model import (
    BROKER,
    ENDED,
    IN_POOL,
    WITHDRAWN,
    Layout,
    Move,
    Numbering,
    Outcome,
    Policy,
    Share,
    Task,
)
from broker.jobs.phases import Phase
from broker.jobs.pools import intake
from broker.jobs.restoring import Folder
from broker.jobs.table import JobTable
from broker.messages.events import JobState, TaskState
from broker.messages.job import Changes
from broker.messages.retry import Retry
from broker.messages.states import Reason, State
from tests.support.records import PATHS, UID, accepted, queued, send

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


def test_a_native_id_that_only_the_journal_knows_is_followed():
    table, job = queued(policy=Policy(Retry()))
    polls.apply_records(table, [start := WrapperRecord(UID, "1", None, 1, 5.0)])
    retries.end_or_retry(table, job, job, Outcome(State.FAILED, reason=Reason.NODE_FAILURE))
    retries.release(table, job, job.allocations[1])
    allocations.adopt(table, job, send(table, job), "9")

    manifests, others = (
        [Manifest(uid=SECOND, number=2, attempt=2)],
        {SECOND: Folder({1: Unclear("timed out")})},
    )
    folder = Folder({1: Accepted("1")}, "1", [start], manifests=manifests, others=others)
    table, job = restored(table, folder, Layout(PATHS))
    assert [(one.native_id, one.phase) for one in job.open_allocations] == [("9", Phase.LIVE)]


def test_a_job_that_was_queued_fails_if_a_later_submission_is_refused():
    table, job = queued()
    endings.end(table, job, job, Outcome(State.REJECTED, message="no such queue"))
    assert (job.state, job.outcome.reason) == (State.FAILED, Reason.LAUNCH_FAILURE)


def test_a_job_whose_staging_was_retried_is_not_taken_for_requeued():
    table, job = accepted(policy=Policy(Retry(on=[Reason.STAGING])))
    table.set_phase(job, Phase.STAGING)
    table.move(job, job, State.STAGING)
    retries.end_or_retry(table, job, job, Outcome(State.FAILED, reason=Reason.STAGING))
    retries.release(table, job, job.allocations[0])
    allocations.adopt(table, job, send(table, job), "1")
    polls.apply_records(table, [start := WrapperRecord(UID, "1", None, 1, 5.0)])

    table, job = restored(table, Folder({1: Accepted("1")}, "1", [start]), Layout(PATHS))
    assert (job.state, job.attempt, table.changes.events) == (State.RUNNING, 2, [])


def array_whose_move_comes_too_late():
    """The broker has locked the second piece, but the answer was lost. Then the first piece starts."""
    table, job = array_with_a_deferred_second_piece()
    allocations.adopt(table, job, job.allocations[1], "2")
    moves.begin(table, job, Move(Changes(cluster="beta"), control=7))
    polls.apply_records(table, [WrapperRecord(UID, "1", 0, 1, 5.0)])
    return table, job


def unsent(table, job):
    return [task.index for task in allocations.unsent_tasks(table, job)]


def test_a_move_looks_at_the_locks_of_an_arrays_pieces_before_it_is_called_off():
    table, job = array_whose_move_comes_too_late()
    assert moves.locks_wanted(job) == {SECOND: None}
    moves.apply_locks(table, job, {SECOND: RunLock(BROKER)})
    moves.settle(table, job)
    assert (job.moving, unsent(table, job), pieces.has_more(table, job)) == (None, [2, 3], True)


def test_a_piece_that_is_locked_after_its_move_was_called_off_is_sent_again():
    table, job = array_whose_move_comes_too_late()
    moves.settle(table, job)
    task, refused = table.tasks[job.pk][2], Outcome(State.FAILED, reason=Reason.LAUNCH_FAILURE)
    ending = polls.Ending(job, job.allocations[1], task, task.latest, refused, "2")
    polls.conclude(table, ending, RunLock(BROKER))
    assert (job.counts, unsent(table, job)) == ({"running": 1, "queued": 3}, [2, 3])


def test_a_restore_does_not_take_a_move_that_was_called_off_for_a_cancel():
    table, job = array_whose_move_comes_too_late()
    first = Manifest(uid=UID, number=1, indexes=(0, 1), numbering=Numbering())
    manifests = [first, msgspec.structs.replace(first, uid=SECOND, number=2, indexes=(2, 3))]
    others = {SECOND: Folder({1: Accepted("2")}, BROKER, WITHDRAWN)}
    table, job = restored(table, Folder({1: Accepted("1")}, "1", manifests=manifests, others=others), ARRAY)
    assert (job.cancelling, unsent(table, job)) == (False, [2, 3])


def test_a_task_that_was_cancelled_before_it_was_sent_is_still_cancelled_after_a_restore():
    table, job = accepted()
    cancels.request(table, job, [1], None)
    allocation = send(table, job, Numbering(), range(4))
    manifest = manifests.of(job, allocation, 1, None, submissions.dropped_tasks(table, job, allocation))

    table, job = restored(table, Folder({1: Accepted("1")}, manifests=[manifest]), ARRAY)
    assert [task.index for task in table.tasks[job.pk].values() if task.cancelling] == [1]


@pytest.mark.parametrize(
    ("locked_as", "cancelling", "phase"),
    [(None, True, Phase.LIVE), (ENDED, False, Phase.LIVE), (WITHDRAWN, False, Phase.READY)],
)
def test_only_a_lock_that_gives_no_other_reason_is_taken_for_a_cancel(locked_as, cancelling, phase):
    table, job = queued()
    table, job = restored(table, Folder({1: Accepted("1")}, BROKER, locked_as), Layout(PATHS))
    assert (job.cancelling, job.phase) == (cancelling, phase)


def test_a_job_may_have_moved_although_its_last_allocation_was_only_put_off():
    manifests, others = [Manifest(uid=SECOND, number=2)], {SECOND: Folder({1: Deferred("full")})}
    finding = Folder({1: Accepted("1")}, BROKER, WITHDRAWN, manifests=manifests, others=others).finding
    assert finding.stopped and finding.withdrawn


def test_a_start_in_a_pool_that_was_announced_without_a_native_id_is_not_taken_for_a_requeue():
    table, job = accepted()
    allocation = send(table, job)
    intake.set_share(allocation, Share("p", 1, 60), None)
    folder = Folder(manifests=[manifests.of(job, allocation, 1, None)])
    allocations.adopt(table, job, allocation, IN_POOL)
    start = WrapperRecord(UID, "", None, 1, 5)
    outcomes.apply_record(table, job, job, start)

    table, job = restored(table, folder, Layout(PATHS))
    outcomes.apply_record(table, job, job, start)
    assert (job.state, job.attempt, job.seq) == (State.RUNNING, 1, 3)


def test_a_job_that_was_released_and_has_ended_is_still_known_to_be_released():
    table, job = accepted(hold=True)
    allocations.adopt(table, job, send(table, job), "1")
    control.held(table, job, [], False)
    endings.end(table, job, job, cancels.CANCELLED)

    _, job = restored(table, Folder(submit_results={1: Accepted("1")}), Layout(PATHS, True))
    assert (job.state, job.hold) == (State.CANCELLED, False)
