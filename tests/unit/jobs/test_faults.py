"""An error in the broker's own code affects only the job that brought it about."""

import pytest

from broker.jobs import allocations, faults, outcomes, polls, views
from broker.jobs.evidence import Exit, RunLock, SchedulerRow, SchedulerState, WrapperRecord
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.messages.states import State
from tests.support.records import accepted, queued, send


def reporting(table):
    reported = []
    table.report_fault = lambda job, stage, error: reported.append((job.job_id, stage))
    return reported


def poll(table, *rows):
    faults.retry_due(table)
    findings = polls.apply_poll(table, table.begin_poll(), 0, polls.group(rows, ""), {}, grace=0)
    locks = {one.allocation.uid: RunLock(one.native_id) for one in findings.endings}
    list(polls.conclusion_steps(table, findings.endings, locks))


def test_a_job_that_cannot_be_planned_is_rejected_without_the_words_of_the_error():
    table, job = accepted()
    table.drop(job)
    job.phase = Phase.PLANNING
    table.add(job)
    reported = reporting(table)
    with faults.planning(table, job):
        raise OverflowError("a secret")
    assert (job.state, reported) == (State.REJECTED, [("j", "planning")])
    assert "OverflowError" in job.message
    assert "secret" not in job.message


def test_a_job_that_cannot_be_judged_keeps_its_state_while_others_end(monkeypatch):
    now = [0.0]
    table, bad = queued(lambda: now[0])
    about = {"tenant": "t", "accepted_at": 0, "site": "s", "state": State.ACCEPTED, "admitted": True}
    table.add(good := JobRecord(pk=1, uid="0" * 16, job_id="good", phase=Phase.READY, **about))
    allocations.adopt(table, good, send(table, good), "2")
    reported, real = reporting(table), outcomes.apply_record
    records = [WrapperRecord(job.uid, job.native_id, None, 1, 0, Exit(0, 0)) for job in (bad, good)]
    with monkeypatch.context() as patch:
        patch.setattr(outcomes, "apply_record", lambda *args: 1 / 0 if args[1] is bad else real(*args))
        for _ in range(5):  # These are enough polls to call a job lost.
            polls.apply_records(table, records)
            poll(table)
    assert (bad.state, good.state, reported) == (State.QUEUED, State.COMPLETED, [("j", "judging")])
    assert "ZeroDivisionError" in bad.message
    assert faults.is_unjudged(table, bad.uid)
    now[0] += faults.RETRY_AFTER
    faults.retry_due(table)
    assert bad.message is None
    polls.apply_records(table, records)
    poll(table)
    assert bad.state is State.COMPLETED


def test_a_change_that_is_half_made_is_not_carried_on_from(monkeypatch):
    table, job = queued()
    reporting(table)
    monkeypatch.setattr(views, "event", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        poll(table, SchedulerRow(native_id="1", tag=job.uid, state=SchedulerState.HELD))
    assert faults.is_unjudged(table, job.uid)


def test_a_job_carries_on_if_a_check_that_it_can_do_without_fails():
    table, job = accepted()
    reported = reporting(table)
    with faults.passed_over(table, job):
        raise OverflowError
    assert (job.state, reported) == (State.ACCEPTED, [("j", "planning")])
