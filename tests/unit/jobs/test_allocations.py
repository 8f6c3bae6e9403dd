"""Jobs with several allocations or attempts, driven through the rules as the services drive them."""

import sys

import msgspec
import pytest

from broker.database import jobs as job_rows
from broker.jobs import (
    allocations,
    cancels,
    closing,
    control,
    endings,
    moves,
    placing,
    polls,
    submissions,
    views,
)
from broker.jobs.evidence import (
    Accepted,
    Deferred,
    Exit,
    Rejected,
    RunLock,
    SchedulerRow,
    SchedulerState,
    Unclear,
    WrapperRecord,
)
from broker.jobs.model import BROKER, Numbering, Outcome, Task
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.jobs.transitions import IllegalTransition
from broker.messages.events import JobState, JobUsage
from broker.messages.job import Resources
from broker.messages.records import Record, Usage
from broker.messages.requests import Cancel, Hold
from broker.messages.states import State
from tests.support.records import UID, accepted, queued, send

INDEXES = range(10, 16)


def submit(table, job, result, offset=None, **request):
    """Send the next allocation. One of an array is numbered from 0, with `offset` as its first index."""
    assert submissions.sendable(job)
    array = () if offset is None else (Numbering(offset), INDEXES)
    allocation = send(table, job, *array, **request)
    assert submissions.apply_result(table, job, allocation, result, 60, first_send=True) is None
    return allocation


def in_pieces():
    """An array of six. The scheduler has 10 and 11 as job 1, and 12 and 13 as job 2. The rest is unsent."""
    table, job = accepted()
    allocations.add(table, job, [10, 11])
    allocations.add(table, job, [12, 13])
    return table, job, submit(table, job, Accepted("1"), 10), submit(table, job, Accepted("2"), 12)


def row(allocation, state, native_indexes=None, **fields):
    tag = allocation.uid
    return SchedulerRow(
        native_id=allocation.native_id, tag=tag, state=state, indexes=native_indexes, **fields
    )


def poll(table, *rows):
    queue = polls.group(rows, "")
    findings = polls.apply_poll(table, number := table.begin_poll(), 0, queue, {}, grace=120)
    for ending in findings.endings:
        polls.conclude(table, ending, RunLock(ending.native_id))
    polls.find_gone(table, number, queue)
    return findings


def run(table, allocation, codes):
    """The scripts run and exit, and the scheduler forgets them. `codes` are by index."""
    uid, native_id = allocation.uid, allocation.native_id
    records = [WrapperRecord(uid, native_id, index, 1, 0, Exit(code, 0)) for index, code in codes.items()]
    polls.apply_records(table, records)
    poll(table)


def states(table, job):
    return {index: task.state.value for index, task in table.tasks[job.pk].items()}


def announced(table):
    return [event.state.value for _, event in table.changes.events if isinstance(event, JobState)]


def reloaded(table, job):
    """What the next lease holder has."""
    tasks = msgspec.msgpack.decode(job_rows.encode(table.tasks[job.pk]), type=dict[int, Task])
    table, job = JobTable(table.clock), job_rows.decode(job.pk, job_rows.encode(job))
    table.add(job, tasks)
    return table, job


def test_the_first_allocation_has_the_jobs_uid_and_the_others_count_up_from_it():
    assert [allocations.uid_for(UID, number) for number in (1, 2)] == [UID, "0000000000000100"]
    assert allocations.uid_for("f" * 16, 2) == "0" * 16


def test_a_job_that_has_not_been_sent_has_no_allocation_and_is_small():
    table, job = accepted()
    assert (job.allocations, job.attempts, table.allocations) == ((), (), {})
    assert sys.getsizeof(job) < 400


def test_each_piece_is_followed_under_its_own_id_and_numbering():
    table, job, first, second = in_pieces()
    table, job = reloaded(table, job)
    polls.apply_records(table, [WrapperRecord(second.uid, "2", 13, 1, 0)])
    poll(
        table,
        row(first, SchedulerState.QUEUED, [0]),
        row(first, SchedulerState.HELD, [1]),
        row(second, SchedulerState.CANCELLED, [0]),
        row(second, SchedulerState.RUNNING, [1]),
    )

    assert list(states(table, job).values()) == ["queued", "held", "cancelled", "running", "queued", "queued"]
    shown = [views.status(job, task).native_id for task in table.tasks[job.pk].values()]
    assert shown == ["1", "1", "2", "2", None, None]


def test_a_record_from_another_piece_says_nothing_about_a_task():
    table, job, first, _ = in_pieces()
    polls.apply_records(table, [WrapperRecord(first.uid, "1", index, 1, 0) for index in (12, 14)])

    assert set(states(table, job).values()) == {"queued"}


def test_pieces_close_one_by_one_and_the_array_ends_once_with_its_last_task():
    table, job, first, second = in_pieces()
    run(table, first, {10: 0, 11: 0})
    assert (first.phase, second.phase, job.phase) == (Phase.CLOSING, Phase.LIVE, Phase.LIVE)
    assert not submissions.sendable(job)

    run(table, second, {12: 0, 13: 3})
    assert (job.state, job.phase) == (State.RUNNING, Phase.READY)
    third = submit(table, job, Accepted("3"), 14)
    assert [task.index for task, _ in table.live_attempts(job, third)] == [14, 15]
    run(table, third, {14: 0, 15: 0})

    assert announced(table) == ["accepted", "queued", "running", "failed"]
    assert job.counts == {"completed": 5, "failed": 1}
    assert {one.phase for one in job.allocations} == {job.phase} == {Phase.CLOSING}


def test_only_one_piece_is_sent_until_the_scheduler_has_taken_some_of_the_job():
    table, job = accepted()
    allocations.add(table, job, [10, 11])
    allocations.add(table, job, [12, 13])
    first = submit(table, job, Unclear("no answer"), 10)
    assert (job.phase, submissions.sendable(job)) == (Phase.UNCONFIRMED, False)

    poll(table, SchedulerRow(native_id="1", tag=first.uid, state=SchedulerState.QUEUED, indexes=[0, 1]))
    assert (job.phase, submissions.sendable(job)) == (Phase.LIVE, True)


def test_a_piece_that_is_deferred_or_refused_leaves_the_others_alone():
    table, job, first, second = in_pieces()
    allocations.add(table, job, [14, 15])
    third = submit(table, job, Deferred("too many jobs"), 14)
    assert (job.state, job.phase, third.phase) == (State.QUEUED, Phase.LIVE, Phase.READY)

    assert submit(table, job, Rejected("no such queue"), 14) is third
    assert (third.submissions, third.open, first.open, second.open) == (2, False, True, True)
    assert job.counts == {"queued": 4, "failed": 2}
    assert table.tasks[job.pk][14].outcome.reason == "launch_failure"


def test_a_cancel_reaches_every_piece_and_ends_what_is_unsent():
    table, job, first, second = in_pieces()
    polls.apply_records(table, [WrapperRecord(first.uid, "1", 10, 1, 0)])
    control.apply(table, job, Cancel(job_id="j"))
    assert job.counts == {"running": 1, "queued": 3, "cancelled": 2}
    assert cancels.locks_wanted([(job, first), (job, second)]) == {second.uid: BROKER}

    allocations.apply_lock(table, job, second, RunLock(BROKER))
    for allocation in (first, second):
        assert cancels.targets(table, job, allocation) == [(None, None)]
        cancels.taken(table, job, allocation, None, allocation.native_id)
        cancels.end_if_unstarted(table, job, allocation, 60)
    assert (first.open, second.open, job.state) == (True, False, State.RUNNING)

    poll(table)
    assert (job.state, job.counts) == (State.CANCELLED, {"cancelled": 6})


def test_a_cancel_of_single_tasks_goes_to_the_piece_that_has_each():
    table, job, first, second = in_pieces()
    planned = allocations.add(table, job, [14])
    control.apply(table, job, Cancel(job_id="j", indexes=[13, 14, 15]))
    cancels.end_unsent(table, job)

    assert cancels.targets(table, job, first) == []
    assert cancels.targets(table, job, second) == [(1, table.tasks[job.pk][13])]
    assert submissions.dropped_tasks(table, job, planned) == [14]
    assert states(table, job)[15] == "cancelled"


@pytest.mark.parametrize("sent_again", [False, True])
def test_the_answer_to_a_cancel_is_dropped_if_a_move_has_taken_the_task_back_meanwhile(sent_again):
    table, job, _, second = in_pieces()
    control.apply(table, job, Cancel(job_id="j", indexes=[13]))
    ((_, task),) = cancels.targets(table, job, second)
    moves.give_up_allocation(table, job, second)
    if sent_again:
        allocations.add(table, job, [12, 13])
        submit(table, job, Accepted("3"), 12)

    assert not cancels.taken(table, job, second, task, "2")
    assert [attempt.cancel_taken for attempt in task.attempts] == [False] * sent_again


def test_an_array_that_goes_on_never_shows_the_record_of_a_task_that_has_ended():
    table, job, first, second = in_pieces()
    over = {"exit_code": 0, "record": Record(queue="q", native_state="DONE", ended_at=views.moment(1))}

    def end(allocation, native, *others):
        index = allocation.numbering.index(native)
        polls.apply_records(
            table, [WrapperRecord(allocation.uid, allocation.native_id, index, 1, 0, Exit(0, 0))]
        )
        poll(table, row(allocation, SchedulerState.ENDED, [native], **over), *others)
        record = views.status(job).record
        return record.queue, record.native_state, record.ended_at

    def going(allocation, *indexes):
        return row(allocation, SchedulerState.QUEUED, indexes, record=Record(queue="q", native_state="PD"))

    assert end(second, 0, going(first, 0, 1), going(second, 1)) == ("q", "PD", None)
    assert end(second, 1, going(first, 0, 1)) == ("q", "PD", None)
    assert end(first, 0, going(first, 1)) == ("q", "PD", None)
    assert end(first, 1) == ("q", None, None)
    assert job.counts == {"completed": 4, "queued": 2}


def test_a_hold_waits_for_a_piece_in_flight_and_then_covers_later_pieces():
    table, job, first, second = in_pieces()
    allocations.add(table, job, [14])
    third = send(table, job, Numbering(14), INDEXES)
    assert control.apply(table, job, Hold(job_id="j")) is control.Next.WAIT

    allocations.adopt(table, job, third, "3")
    assert control.apply(table, job, Hold(job_id="j")) is control.Next.ACT
    control.held(table, job, [first, second, third], True)
    allocations.add(table, job, [15])
    assert submit(table, job, Accepted("4"), 15).sent_held
    assert (job.state, job.counts) == (State.HELD, {"held": 6})


def test_a_second_attempt_keeps_the_first_and_ignores_its_late_records():
    table, job = accepted()
    first = submit(table, job, Accepted("1"), resources=Resources(memory="1G"))
    polls.apply_records(table, [WrapperRecord(first.uid, "1", None, 1, 0)])
    endings.end_attempt(table, job, job, Outcome(State.FAILED, reason="out_of_memory"))
    table.move(job, job, State.QUEUED)
    second = submit(table, job, Accepted("2"), resources=Resources(memory="2G"))
    polls.apply_records(table, [WrapperRecord(first.uid, "1", None, 2, 0, Exit(9, 0))])
    assert (job.state, job.native_id) == (State.QUEUED, "2")

    run(table, second, {None: 0})
    for allocation, seconds in ((first, 10), (second, 5)):
        assert not job.measured
        closing.apply_usage(table, job, allocation, {None: Usage(elapsed_seconds=seconds)}.get)
        closing.announce_usage(table, job)

    assert [(one.allocation, one.resources.memory, one.outcome.state) for one in job.attempts] == [
        (UID, "1G", State.FAILED),
        (allocations.uid_for(UID, 2), "2G", State.COMPLETED),
    ]
    (used,) = (event.usage for _, event in table.changes.events if isinstance(event, JobUsage))
    assert used.elapsed_seconds == 15


def test_two_attempts_never_overlap():
    table, job = queued()
    with pytest.raises(AssertionError, match="overlap"):
        table.begin_attempts(job, [job], allocations.add(table, job))


def test_a_withdrawn_job_never_reuses_the_number_of_a_submission():
    table, job = accepted(placement="it had room")
    submit(table, job, Deferred("down", down=True))
    placing.withdraw(table, job, "it is down")

    assert [(one.uid, one.submissions, one.record) for one in job.allocations] == [(UID, 1, None)]


def test_a_step_that_is_not_in_the_table_of_phases_is_refused():
    table, job = queued()
    with pytest.raises(IllegalTransition):
        table.hand_over(job, "elsewhere")
    with pytest.raises(IllegalTransition):
        table.set_allocation_phase(job, job.allocations[0], Phase.READY)
    assert job.phase is job.allocations[0].phase is Phase.LIVE


@pytest.mark.parametrize(("result", "state"), [(Rejected("no"), "rejected"), (Accepted("7"), "failed")])
def test_a_failed_job_in_the_listing_waits_for_the_result_of_its_submission(result, state):
    table, job = accepted()
    allocation = send(table, job)
    failed = SchedulerRow(
        native_id="7", tag=allocation.uid, state=SchedulerState.ENDED, exit_code=1, direct=True
    )
    poll(table, failed)
    assert job.state is State.ACCEPTED
    submissions.apply_result(table, job, allocation, result, 60, first_send=True)
    poll(table, failed)
    assert job.state == state
