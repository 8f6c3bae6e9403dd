"""Which rows of a queue are a job's, when ids repeat and tags go missing."""

import asyncio
from datetime import UTC, datetime

import pytest

from broker import steps
from broker.executors.interface import AccountingQuery
from broker.executors.owners import Owners
from broker.jobs import identity, outcomes, replaying, views
from broker.jobs.evidence import Exit, SchedulerRow, SchedulerState, WrapperRecord
from broker.messages.records import Record
from broker.messages.states import State
from tests.support.records import queued

SENT, GRACE = 10_000, 120


def at(seconds):
    return None if seconds is None else datetime.fromtimestamp(SENT + seconds, UTC)


def row(tag=None, submitted=None, started=None, restarts=0, native_id="7"):
    record = Record(submitted_at=at(submitted), started_at=at(started), restarts=restarts)
    return SchedulerRow(native_id=native_id, tag=tag, state=SchedulerState.RUNNING, record=record)


def whose(*rows, now=1000, record=None, started_at=None, exit=None):
    """Job `a` has the id 7, and its submit command returned one second after it was sent."""
    table, job = queued(lambda: SENT, "7", uid="a")
    (allocation,), (attempt,) = job.allocations, job.attempts
    allocation.record, attempt.started_at, attempt.exit = record, started_at, exit
    matcher = identity.RowMatcher(table, "h-")
    matcher.submit_times = {one.uid: SENT + 1 for one in matcher.submit_times_wanted(rows)}
    queue = asyncio.run(steps.run(matcher.attribute(rows, SENT + now, GRACE)))
    if identity.shown(allocation, queue):
        return "ours"
    assert all((row.state, row.record) == (SchedulerState.BUSY, None) for row in queue.get("a", ()))
    return "unsure" if "a" in queue else "other"


SEEN = {"record": Record(submitted_at=at(0))}
STARTED = {"started_at": SENT + 500}
STOPPED = SEEN | STARTED | {"exit": Exit(143, SENT + 700, told_to_stop=True)}


@pytest.mark.parametrize(
    ("listed", "known", "expected"),
    [
        (row("h-a", submitted=900), {}, "ours"),
        (row("h-b", submitted=0), {}, "other"),
        (row("x-a", submitted=0), {}, "other"),
        (row(submitted=1), {}, "ours"),
        (row(submitted=4), {}, "other"),
        (row(submitted=-500), {}, "other"),
        (row(submitted=0), SEEN, "ours"),
        (row(submitted=1), SEEN, "other"),
        # The scheduler's clock is a minute ahead.
        (row(submitted=60, started=560), STARTED, "ours"),
        (row(submitted=60, started=61), {"started_at": SENT + 2}, "unsure"),
        # Grid Engine gives only the start of a running job.
        (row(started=499), STARTED, "ours"),
        (row(started=950), SEEN, "unsure"),
        (row(started=600), SEEN | STARTED, "other"),
        # Slurm gives a requeued job a new submit time.
        (row(submitted=703, restarts=1), STOPPED, "ours"),
        (row(submitted=703, restarts=1), SEEN | STARTED, "unsure"),
        (row(submitted=690), STOPPED, "other"),
        # Rows that could not be read.
        (SchedulerRow(native_id="7", tag=None, state=SchedulerState.BUSY), SEEN, "unsure"),
        (row("h-a", native_id=""), {}, "unsure"),
    ],
)
def test_a_row_belongs_to_a_job_by_its_tag_or_else_by_its_times(listed, known, expected):
    assert whose(listed, **known) == expected


def test_one_task_vouches_for_its_whole_array():
    assert whose(row(submitted=900), row("h-a")) == "ours"
    assert whose(row(started=900), row(submitted=0)) == "ours"
    assert whose(row(submitted=0), row("h-b")) == "other"


def test_accounting_needs_more_than_an_id():
    owners = Owners(
        [
            AccountingQuery("a", "7", 0, "", (SENT, SENT + 3)),
            AccountingQuery("b", "8", 0),
            AccountingQuery("c", None, 0),
        ]
    )
    assert [owners.tag("7", tag, at(1)) for tag in ("a", "b", "c", "z", None)] == ["a", None, "c", None, "a"]
    assert [owners.tag("7", None, at(seconds)) for seconds in (-1, 4, None)] == [None] * 3
    assert owners.tag("8", None, at(1)) is None


def test_a_start_that_was_announced_late_does_not_make_a_stranger_ours_after_a_restore():
    table, job = queued(lambda: SENT + 600, "7", uid="a")
    table.move(job, job, State.RUNNING)
    replaying.replay(job, job, views.event(job, job), "s")
    assert whose(row(submitted=300), started_at=job.latest.started_at) == "other"
    outcomes.apply_record(table, job, job, WrapperRecord("a", "7", None, 1, SENT + 5))
    assert (job.latest.start, job.latest.started_at) == (1, SENT + 5)


@pytest.mark.parametrize(("ahead", "expected"), [(0, []), (60, [SchedulerState.BUSY])])
def test_another_job_shows_whether_the_schedulers_clock_explains_a_late_submit_time(ahead, expected):
    """No poll saw job `a` before the scheduler lost it, and its id went to a job that started soon after."""
    table, job = queued(lambda: SENT, "7", uid="a")
    job.latest.started_at = SENT + 2
    table.add(queued(lambda: SENT, "8", uid="b", pk=1)[1])
    matcher = identity.RowMatcher(table, "h-")
    asyncio.run(steps.run(matcher.attribute([row("h-b", submitted=ahead, native_id="8")], SENT + 1, GRACE)))
    matcher.submit_times = {"a": SENT + 1}
    queue = asyncio.run(steps.run(matcher.attribute([row(submitted=60, started=61)], SENT + 100, GRACE)))
    assert [one.state for one in queue.get("a", ())] == expected
